"""Which releases of its libraries a project asks for. Where it does not say, the newest is assumed."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

from gradlint.core.finding import Span
from gradlint.sources.project import Project
from gradlint.sources.reading import Unreadable

FILES = ("requirements*.txt", "pyproject.toml", "setup.py", "setup.cfg", "environment.y*ml")
INSTALLERS = ("*.sh", "Dockerfile")  # only their lines that install count
NO_INSTALL = re.compile(
    r"^(?![ \t]*(?:[!%]|RUN |(?:uv |python3? -m )?pip3? |conda ).*\binstall\b).*", re.MULTILINE
)
PIN = re.compile(
    r"(?<![\w-])([A-Za-z][\w-]*)(?:\[[\w, -]*\])?\s*(?:>=?\s*[\d.]+\s*,\s*)?(==|~=|<=|<|=)\s*(\d+(?:\.\d+)*)"
)
Pinned = dict[str, tuple[str, Span]]  # a library's newest allowed release, and where that is said


class Pins:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.reads_installed = False  # only for a traced run, so that the hook and the command agree
        self.by_notebook: dict[Path, Pinned] = {}
        self._by_folder: dict[Path, Pinned] = {}

    def read_cell(self, path: Path, cell: int | None, text: str) -> None:
        self.by_notebook.setdefault(path, {}).update(_pinned(path, cell, NO_INSTALL.sub("", text)))

    def within(self, library: str, versions: str, script: Path | None) -> tuple[Span, ...] | None:
        """If the project's release of the library is among these versions, the places that say so."""
        from packaging.specifiers import SpecifierSet

        stated, places = self._stated(library, script)
        release = (self.reads_installed and _installed(library)) or stated
        if not (release and SpecifierSet(versions).contains(release, prereleases=True)):
            return None
        return places if stated and stated in SpecifierSet(versions) else ()

    def _stated(self, library: str, script: Path | None) -> tuple[str | None, tuple[Span, ...]]:
        """The release that the settings give, or else the newest that the nearest pin allows."""
        settings = self.project.settings
        if release := dict(settings.library_versions).get(library):
            place = settings.places.get("library-versions")
            return release, (place,) if place else ()
        if script:
            in_folders = map(self._in_folder, self.project.folders_above(script))
            for pinned in (self.by_notebook.get(script, {}), *in_folders):
                if library in pinned:
                    return pinned[library][0], (pinned[library][1],)
        return None, ()

    def _in_folder(self, folder: Path) -> Pinned:
        if folder not in self._by_folder:
            self._by_folder[folder] = self._read_folder(folder)
        return self._by_folder[folder]

    def _read_folder(self, folder: Path) -> Pinned:
        found: Pinned = {}
        disk = self.project.disk
        for pattern in (*FILES, *INSTALLERS):
            for path in (folder / name for name in disk.names(folder, pattern)):
                with suppress(Unreadable):
                    content = disk.read(path)
                    # `pip freeze >` in PowerShell writes UTF-16, and pip reads that.
                    text = content.decode(json.detect_encoding(content), "replace")
                    stated = text if pattern in FILES else NO_INSTALL.sub("", text)
                    found = _pinned(path, None, stated) | found
        return found


@cache
def _installed(library: str) -> str | None:
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name=library)), None)


def _pinned(path: Path, cell: int | None, text: str) -> Pinned:
    return {
        name.lower().replace("-", "_"): (_newest(operator, version), Span.of_line(str(path), cell, row, line))
        for row, line in enumerate(text.splitlines(), 1)
        for name, operator, version in PIN.findall(line.partition("#")[0])
    }


def _newest(operator: str, version: str) -> str:
    if operator != "<":
        return version
    *first, last = re.sub(r"(\.0+)+$", "", version).split(".")
    return ".".join([*first, str(max(int(last) - 1, 0)), "999"])
