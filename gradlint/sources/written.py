"""The files that notebooks make with `%%writefile`. Each is seen only from its own notebook."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gradlint.core.finding import Span
from gradlint.sources.disk import Disk
from gradlint.sources.documents import Chunk

HOSTED_FOLDER = re.compile(r"^/(?:content|kaggle/working)/")  # where Colab and Kaggle start a kernel


class WrittenFiles:
    """The files that a project's notebooks make with `%%writefile`.

    A written file goes by a path that no real file has: `book.ipynb/CELL/train.py`.
    """

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.chunks: dict[Path, Chunk] = {}
        self._places: dict[Path, Path] = {}  # where each would be on disk
        self._newest: dict[tuple[Path, Path], Path] = {}  # by notebook and place

    def add(self, notebook: Path, chunk: Chunk, folder: str) -> Path:
        assert chunk.writes
        place = _normal(notebook.parent / folder / chunk.writes.name, notebook)
        path = notebook / str(chunk.cell) / (place.name or "unnamed")
        self.chunks[path], self._places[path] = chunk, place
        if not (chunk.writes.appends and self._disk.is_file(place)):
            self._newest[notebook, place] = path
        return path

    def at(self, place: Path, seen_from: Path) -> Path | None:
        """The file that was last written to a place by this notebook, or by the one that wrote this file."""
        notebook = self.home(seen_from)
        return self._newest.get((notebook, _normal(place, notebook))) if self._newest else None

    def holds(self, folder: Path, seen_from: Path) -> bool:
        home = self.home(seen_from)
        return any(notebook == home and folder in place.parents for notebook, place in self._newest)

    def place(self, path: Path) -> Path:
        return self._places.get(path, path)

    def home(self, path: Path) -> Path:
        """The real file that holds this one's text."""
        return path.parent.parent if path in self.chunks else path

    def span_of(self, path: Path) -> Span:
        return self.chunks[path].span_of(1) if path in self.chunks else Span(str(path))

    def scripts_of(self, notebooks: Iterable[Path]) -> list[Path]:
        homes = set(notebooks)
        return [path for path in self.chunks if path.suffix == ".py" and self.home(path) in homes]


def _normal(place: Path, notebook: Path) -> Path:
    if place.is_relative_to(notebook.parent):
        return Path(os.path.normpath(place))
    return Path(os.path.normpath(notebook.parent / HOSTED_FOLDER.sub("", place.as_posix())))
