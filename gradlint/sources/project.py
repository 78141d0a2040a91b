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
        self.disk = Disk({} if overlay is None else overlay)
        self.walked: set[Path] = set()  # the folders and .gitignore files that `files` rests on
        self.forget_written()

    def forget_written(self) -> None:
        """And with them, what each import was found to mean."""
        self.written = WrittenFiles(self.disk)
        self._modules: dict[object, Path | None] = {}
        self._import_folders: dict[object, list[Path]] = {}
        self._places: dict[object, tuple[Path | None, Path | None]] = {}

    @cached_property
    def files(self) -> list[Path]:
        return list(walk(self.root, self.settings, self.walked.add))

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
        key = name, level, importer, script
        if key not in self._modules:
            starts = self._starts(level, importer, script)
            seen_from = importer if importer in self.written.chunks else script or importer
            found = [
                self._module_in(start, name, seen_from if self.written.chunks else None) for start in starts
            ]
            files, folders = (file for file, _ in found), (folder for _, folder in found)
            nearby = next(filter(None, (*files, *folders)), None)
            self._modules[key] = nearby if nearby or level else self._module_elsewhere(name)
        return self._modules[key]

    def _module_elsewhere(self, name: str) -> Path | None:
        """The only one of this name in a package that is installed, or is put on `sys.path`."""
        starts = self._package_homes.get(name.partition(".")[0], ())
        found = [file for start in starts if (file := self._module_in(start, name, None)[0])]
        return found[0] if len(found) == 1 else None

    @cached_property
    def _package_homes(self) -> dict[str, list[Path]]:
        """By name, where each folder of code lies that is not inside a package."""
        code = [file for file in self.files if file.suffix == ".py"]
        packages = {file.parent for file in code if file.name == "__init__.py"} - {self.root}
        folders = {above for each in {file.parent for file in code} for above in (each, *each.parents)}
        found: dict[str, list[Path]] = {}
        for folder in folders - {self.root, *self.root.parents}:
            if packages.isdisjoint(folder.parents):
                found.setdefault(folder.name, []).append(folder.parent)
        return found

    def _starts(self, level: int, importer: Path, script: Path | None) -> list[Path]:
        key = level, importer, script
        if key not in self._import_folders:
            if level:
                found = list(self.written.place(importer).parents[level - 1 : level])
            else:
                beside_script = [self.written.place(script).parent] if script else []
                found = [*beside_script, *self.folders_above(importer), self.root / "src"]
            self._import_folders[key] = found
        return self._import_folders[key]

    def _module_in(self, start: Path, name: str, seen_from: Path | None) -> tuple[Path | None, Path | None]:
        """Its file and its folder. Who asks matters only where notebooks write files."""
        key = str(start), name, seen_from
        if key not in self._places:
            place, asker = start.joinpath(*name.split(".")), seen_from or start
            file = self._first_file((place / "__init__.py", Path(f"{place}.py")), asker)
            is_folder = self.disk.is_folder(place) or self.written.holds(place, asker)
            self._places[key] = file, place if is_folder else None
        return self._places[key]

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
