"""Where each project begins, and which settings hold in it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradlint.core import data
from gradlint.core.settings import BASELINE, Settings
from gradlint.sources.discovery import SETTINGS_NAMES

WEAK_MARKS = ("pyproject.toml", BASELINE)


@dataclass
class Configuration:
    flags: Mapping[str, object] = field(default_factory=dict)  # by the keys of a settings file
    file: Path | None = None  # takes the place of the projects' own
    isolated: bool = False  # no settings file is read
    folder: Path = field(default_factory=Path.cwd)  # where the paths of `flags` and `file` start
    _tables: dict[Path, tuple[Path, dict[str, Any]] | None] = field(default_factory=dict)
    _settings: dict[Path, Settings] = field(default_factory=dict)

    def afresh(self) -> Configuration:
        """One that has read no file yet."""
        return Configuration(self.flags, self.file, self.isolated, self.folder)

    def root_of(self, path: Path) -> Path:
        """The nearest settings file or git root; else pyproject.toml or baseline; else the named folder."""
        folder = path if os.path.isdir(path) else path.parent
        upwards = [folder, *folder.parents]
        marked = (each for each in upwards if self.has_settings(each) or os.path.exists(each / ".git"))
        weakly = (each for each in upwards if any(os.path.isfile(each / name) for name in WEAK_MARKS))
        return next(marked, None) or next(weakly, folder)

    def has_settings(self, folder: Path) -> bool:
        return self._table_in(folder) is not None

    def settings(self, root: Path) -> Settings:
        if root not in self._settings:
            settings = Settings(root)
            if self.file:
                settings = settings.updated(_table(self.file) or {}, self.folder, self.file)
            elif found := self._table_in(root):
                settings = settings.updated(found[1], root, found[0])
            self._settings[root] = settings.updated(self.flags, self.folder)
        return self._settings[root]

    def _table_in(self, folder: Path) -> tuple[Path, dict[str, Any]] | None:
        if folder not in self._tables:
            files = [] if self.file or self.isolated else [folder / name for name in SETTINGS_NAMES]
            tables = (
                (file, table) for file in filter(_is_ours, files) if (table := _table(file)) is not None
            )
            self._tables[folder] = next(tables, None)
        return self._tables[folder]


def _is_ours(file: Path) -> bool:
    """A pyproject.toml that never says "gradlint" is not parsed, so a fault in it is none of our business."""
    with suppress(OSError):
        if file.is_file():
            return file.name != "pyproject.toml" or b"gradlint" in file.read_bytes().replace(b"\0", b"")
    return False


def _table(file: Path) -> dict[str, Any] | None:
    whole = data.toml(file)
    tools = whole.get("tool")
    table = tools.get("gradlint") if isinstance(tools, dict) else None
    if not isinstance(table, dict | None):
        raise data.BadFile(f"{file}: `tool.gradlint` must be a table")
    if file.name == "pyproject.toml":
        return table
    return whole if table is None else {key: whole[key] for key in whole if key != "tool"} | table
