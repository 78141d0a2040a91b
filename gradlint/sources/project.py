"""A project's files, and which one an import or a path means."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from gradlint.core.settings import Settings
from gradlint.sources.discovery import is_config, walk
from gradlint.sources.disk import Disk
from gradlint.sources.written import WrittenFiles


class Project:
    def __init__(self, settings: Settings, overlay: Mapping[Path, bytes] | None = None) -> None:
        self.settings, self.root = settings, settings.root
        self.disk = Disk(overlay or {})
        self.written = WrittenFiles(self.disk)
        self._modules: dict[tuple[object, ...], Path | None] = {}

    @cached_property
    def files(self) -> list[Path]:
        return list(walk(self.root, self.settings))

    @cached_property
    def file_set(self) -> frozenset[Path]:
        return frozenset(self.files)

    @cached_property
    def configs(self) -> dict[Path, list[Path]]:
        """By folder."""
        found: dict[Path, list[Path]] = {}
        for path in filter(is_config, self.files):
            found.setdefault(path.parent, []).append(path)
        return found

    def files_at(self, path: Path) -> list[Path]:
        """A named file, or the project's files below a named folder. To name one is to want it checked."""
        if self.settings.force_exclude and self.settings.excludes(path):
            return []
        if not os.path.isdir(path):
            return [path]
        inside = os.path.join(path, "")
        return [file for file in self.files if str(file).startswith(inside)] or [*walk(path, self.settings)]

    def folders_above(self, file: Path) -> list[Path]:
        """Where a path or an import in this file may start: its folder, and those up to the root."""
        file = self.written.place(file)
        inside = len(file.parts) - len(self.root.parts) if file.is_relative_to(self.root) else 0
        return list(file.parents[: max(inside, 1)])

    def find_module(self, name: str, level: int, importer: Path, script: Path | None = None) -> Path | None:
        """The file, or the folder of a namespace package, that an import names."""
        place = importer if self.written.chunks else os.path.dirname(importer)  # siblings see the same
        key = name, level, place, script if self.written.chunks else script and os.path.dirname(script)
        if key not in self._modules:
            self._modules[key] = self._find_module(name, level, importer, script)
        return self._modules[key]

    def _find_module(self, name: str, level: int, importer: Path, script: Path | None) -> Path | None:
        if level:
            starts = list(self.written.place(importer).parents[level - 1 : level])
        else:
            beside_script = [self.written.place(script).parent] if script else []
            starts = [*beside_script, *self.folders_above(importer), self.root / "src"]
        if name and not self.written.chunks:  # most names are a library's, and fail on their first part
            first = name.partition(".")[0]
            starts = [each for each in starts if self._has_module(os.path.join(each, first))]
        places = [start.joinpath(*name.split(".")) for start in starts]
        files = (file for place in places for file in (place / "__init__.py", Path(f"{place}.py")))
        seen_from = importer if importer in self.written.chunks else script or importer
        folders = (
            place for place in places if self.disk.is_folder(place) or self.written.holds(place, seen_from)
        )
        return self._first_file(files, seen_from) or next(folders, None)

    def _has_module(self, stem: str) -> bool:
        return self.disk.is_folder(stem) or self.disk.is_file(f"{stem}.py") or bool(self.disk.overlay)

    def find_file(self, name: str, mentioned_in: Path, folder: str = "") -> Path | None:
        """The file that a relative path means, from any folder that the program may be started in."""
        places = (start / folder / name for start in self.folders_above(mentioned_in))
        found = self._first_file(places, mentioned_in)
        return found and Path(os.path.abspath(found))

    def _first_file(self, places: Iterable[Path], seen_from: Path) -> Path | None:
        for place in places:
            if written := self.written.at(place, seen_from):
                return written
            if self.disk.is_file(place):
                return place
        return None
