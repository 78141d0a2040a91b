"""A file's outline, from the cache if its text is the same, and a finding for each unreadable part."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from gradlint.analysis.driver.source import SourceFile
from gradlint.core.catalog import rule
from gradlint.core.finding import Finding
from gradlint.lint.cache import Cache
from gradlint.sources import documents
from gradlint.sources.documents import Chunk
from gradlint.sources.project import Project
from gradlint.sources.reading import Unreadable, refusal
from gradlint.syntax import nesting, outline, pieces
from gradlint.syntax.outline import Outline, Refusal

ENCODE = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reader:
    def __init__(self, project: Project, cache: Cache, announce: Callable[[Path | None], None]) -> None:
        self._project, self._cache = project, cache
        self._announce = announce  # is told the file that a parser is about to see, and None afterwards
        self.given: dict[Path, list[Chunk]] = {}
        self.problems: dict[Path, list[Finding]] = {}
        self.lethal: dict[Path, str] = {}

    def chunks(self, path: Path) -> list[Chunk]:
        """Raises `Unreadable`."""
        project = self._project
        if path in self.given:
            return self.given[path]
        if path in project.written.chunks:
            return [project.written.chunks[path]]
        return documents.chunks(path, project.disk.read(path), project.settings.cell_magics)

    def source(self, path: Path) -> SourceFile:
        problems = self.problems[path] = []
        try:
            if path in self.lethal:
                raise Unreadable(self.lethal[path])
            is_written = path in self._project.written.chunks
            own = [chunk for chunk in self.chunks(path) if is_written or not chunk.writes]
        except Unreadable as cause:
            problems.append(refusal(path, cause))
            return SourceFile(path, [])
        parts = []
        for chunk, found in zip(own, self._outlines(path, own), strict=True):
            if isinstance(found, Outline):
                parts.append((chunk, found))
            else:
                code, (row, why) = "GL003" if chunk.cell else "GL002", found
                problems.append(rule(code).finding("syntax", chunk.span_of(row), cause=why))
        return SourceFile(path, parts)

    def _outlines(self, path: Path, chunks: list[Chunk]) -> list[Outline | tuple[int, str]]:
        slot, texts = f"outline {path}", [chunk.python for chunk in chunks]
        if rows := texts and self._cache.get(slot, *texts):
            stored = map(json.loads, rows)
            return [
                (first, last) if isinstance(first, int) else outline.restored(first, last)
                for first, last in stored
            ]
        with nullcontext() if path in self.given else self._announcing(path):
            found = list(map(_outline, chunks))
        if texts and self._cache.is_on:
            self._cache.put(slot, [ENCODE(each) for each in found], *texts)
        return found

    @contextmanager
    def _announcing(self, path: Path) -> Iterator[None]:
        """If the process dies on any other than the task's own file, that one is to blame."""
        self._announce(path)
        yield
        self._announce(None)


def _outline(chunk: Chunk) -> Outline | tuple[int, str]:
    """Or the row and the cause of a refusal."""
    if row := nesting.too_deep_at(chunk.python):
        return row, nesting.TOO_DEEP
    try:
        return outline.outline(chunk.python) or pieces.outline_by_libcst(chunk)
    except Refusal as refused:
        return refused.row, str(refused)
