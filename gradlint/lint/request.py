"""What the linter is asked to check."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from gradlint.core.settings import Settings
from gradlint.sources.configuration import Configuration


@dataclass(frozen=True)
class Request:
    paths: list[Path] = field(default_factory=list)
    cells: dict[int, str] = field(default_factory=dict)  # a live kernel's cells, in the order to run them
    # For a program about to be traced, whose imported modules are checked with it:
    command: list[str] | None = None  # its arguments, and what its launcher has exported as such
    configuration: Configuration = field(default_factory=Configuration)
    overlay: dict[Path, bytes] = field(default_factory=dict)  # stands in for these files' content
    jobs: int | None = None  # the most worker processes; by default one a core

    @property
    def is_program(self) -> bool:
        return bool(self.cells) or self.command is not None

    @cached_property
    def roots(self) -> dict[Path, Path]:
        """Each named path, made absolute, and its project's root. No path means the current folder."""
        here = self.configuration.folder
        paths = [Path(os.path.abspath(here / path)) for path in self.paths] or [here]
        return {path: self.configuration.root_of(path) for path in paths}

    @cached_property
    def _known_roots(self) -> set[Path]:
        return set(self.roots.values())

    def settings(self, file: Path | None = None) -> Settings:
        """Those that hold for a file or folder. One outside all named projects has those of the first."""
        folders = [file, *file.parents] if file else []
        inside = next((n for n, folder in enumerate(folders) if folder in self._known_roots), None)
        if inside is None:
            return self.configuration.settings(next(iter(self.roots.values())))
        nested = filter(self.configuration.has_settings, folders[:inside])
        return self.configuration.settings(next(nested, folders[inside]))
