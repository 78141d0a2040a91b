"""A project's files, and which one an import or a path means."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from gradlint.sources.discovery import is_code, is_config, walk
from gradlint.sources.reading import read_bytes

IMPORT = re.compile(rb"\bimport\s*\([^)]*\)|\bfrom\s+[\w.]+(?=\s+import\b)|\bimport\s[\w., \t]+")


class Project:
    def __init__(
        self, root: Path, magics: Iterable[str] = (), overlay: Mapping[Path, bytes] | None = None
    ) -> None:
        self.root = root
        self.magics = tuple(magics)  # further cell magics whose body is Python
        self.overlay = dict(overlay or {})  # by absolute path: bytes that stand in for a file

    def read(self, path: Path) -> bytes:
        """Every script, notebook, launch file and configuration is read here. Raises `Unreadable`."""
        return self.overlay[path] if path in self.overlay else read_bytes(path)

    def is_file(self, path: Path) -> bool:
        return Path(os.path.abspath(path)) in self.overlay or os.path.isfile(path)

    @cached_property
    def files(self) -> list[Path]:
        return list(walk(self.root))

    def files_at(self, path: Path) -> list[Path]:
        """A named file, ignored or not; or the project's files below a named folder."""
        if not path.is_dir():
            return [path]
        return [file for file in self.files if file.is_relative_to(path)] or list(walk(path))

    def folders_above(self, file: Path) -> list[Path]:
        """Where a path or an import in this file may start: its folder, and those up to the root."""
        return [file.parent, *(above for above in file.parents[1:] if above.is_relative_to(self.root))]

    def find_module(self, name: str, level: int, importer: Path, script: Path | None = None) -> Path | None:
        """The file, or the folder of a namespace package, that an import names."""
        if level:
            starts = list(importer.parents[level - 1 : level])
        else:
            beside_script = [script.parent] if script else []
            starts = [*beside_script, *self.folders_above(importer), self.root / "src"]
        places = [start.joinpath(*name.split(".")) for start in starts]
        files = (file for place in places for file in (place / "__init__.py", Path(f"{place}.py")))
        return next(filter(self.is_file, files), None) or next(filter(os.path.isdir, places), None)

    def find_file(self, name: str, mentioned_in: Path, folder: str = "") -> Path | None:
        """The file that a relative path means, from any folder that the program may be started in."""
        places = (start / folder / name for start in self.folders_above(mentioned_in))
        return next((Path(os.path.abspath(place)) for place in places if self.is_file(place)), None)

    def dependants(self, files: Iterable[Path]) -> set[Path]:
        """Code that may import these files, however indirectly, or that names one that is a config.

        Only the text is searched, so the answer errs on the side of too many.
        """
        found = set(files)
        configs = [os.fsencode(path.name) for path in found if is_config(path)]
        imported: dict[Path, set[bytes]] = {}
        for path in self.files:
            if is_code(path) and path not in found and os.path.isfile(path) and os.access(path, os.R_OK):
                text = path.read_bytes()
                imported[path] = set(re.findall(rb"\w+", b" ".join(IMPORT.findall(text))))
                if any(name in text for name in configs):
                    found.add(path)
        newest = set(found)
        while newest:
            names = {os.fsencode(_module_name(path)) for path in newest if path.suffix == ".py"}
            newest = {path for path, words in imported.items() if words & names} - found
            found |= newest
        return set(filter(is_code, found))


def _module_name(path: Path) -> str:
    return path.parent.name if path.stem == "__init__" else path.stem
