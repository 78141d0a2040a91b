"""The files of one run, each parsed at most once, and a finding for each that cannot be."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gradlint.core.catalog import rule
from gradlint.core.finding import Finding, Severity, Span
from gradlint.lint.cache import Cache
from gradlint.lint.workers import Died, Workers
from gradlint.sources import documents
from gradlint.sources.documents import Chunk
from gradlint.sources.launch import Launches
from gradlint.sources.reading import Placeholder, Unreadable, is_notebook
from gradlint.syntax import packing, tree
from gradlint.syntax.places import Places

Reader = Callable[[], list[Chunk]]


class Files:
    def __init__(self, launches: Launches, workers: Workers, cache: Cache) -> None:
        self.launches, self._workers, self._cache = launches, workers, cache
        self._chunks: dict[Path, Reader] = {}
        self.problems: list[Finding] = []
        self.has_lost_a_worker = False
        self._trees: dict[Path, tree.File] = {}
        self._pending: dict[Path, Callable[[], None]] = {}

    def open(self, path: Path, is_urgent: bool = False) -> None:
        """Read a file, and have it parsed meanwhile."""
        project = self.launches.project
        if path in self._chunks or path in project.written.chunks:
            return
        try:
            content = project.disk.read(path)
            read = partial(documents.chunks, path, content, project.settings.cell_magics)
            self.add(path, read(), is_urgent, None if is_notebook(path) else read)
        except Unreadable as cause:
            self.add(path, [])
            self.problems.append(refused(path, cause))

    def add(
        self, path: Path, chunks: list[Chunk], is_urgent: bool = False, read: Reader | None = None
    ) -> None:
        """A script is kept as its bytes, since text takes up to four times the room."""
        self._chunks[path] = read or chunks.copy
        if joined := documents.with_appends_joined(chunks):
            homes = self.launches.read_chunks(path, joined)
            packed = self._ask("parse", str(path), [chunk.python for chunk in joined], is_urgent)
            self._pending[path] = partial(self._unpack, path, read or joined.copy, homes, packed)

    def chunks(self, path: Path) -> list[Chunk]:
        return self._chunks[path]()

    def load(self, path: Path) -> tree.File:
        if path not in self._trees:
            self.open(path, is_urgent=True)
            self._pending.pop(self.launches.project.written.home(path), lambda: None)()
        return self._trees.setdefault(path, tree.File())

    def _unpack(self, path: Path, read: Reader, homes: list[Path], packed: Callable[[], list[str]]) -> None:
        try:
            answers = packed()
        except Died as how:
            self.problems.append(unreadable(path, f"the parser's process died on it ({how})"))
            return
        for number, (chunk, home, answer) in enumerate(zip(read(), homes, answers, strict=True)):
            file = self._trees.setdefault(home, tree.File())
            if answer.startswith("{"):
                row, cause = json.loads(answer).values()
                code = "GL003" if chunk.cell else "GL002"
                self.problems.append(rule(code).finding("syntax", chunk.span_of(row), cause=cause))
            else:
                body, words = packing.unpack(answer, Places(partial(_nth, read, number), self._positions))
                file.cells.append((None if chunk.writes else chunk.cell, body))
                file.words |= words

    def _positions(self, chunk: Chunk) -> str | None:
        try:
            return self._ask("positions", f"{chunk.filename} {chunk.cell}", [chunk.python], True)()[0]
        except Died as how:
            cause = f"the parser's process died ({how}), so its findings are placed at the top"
            self.problems.append(rule("GL004").finding("failure", chunk.span_of(1), cause=cause))
            return None

    def _ask(self, task: str, name: str, texts: list[str], is_urgent: bool) -> Callable[[], list[str]]:
        """What gives the parser's answers, waiting for them if it must."""
        slot = f"{task} {name}"
        if cached := self._cache.get(slot, *texts):
            return lambda: cached
        job = self._workers.submit(task, texts, is_urgent)

        def answers() -> list[str]:
            try:
                found = job.result()
            except Died:
                self.has_lost_a_worker = True
                raise
            self._cache.put(slot, found, *texts)
            return found

        return answers


def _nth(read: Reader, number: int) -> Chunk:
    return read()[number]


def refused(path: Path, cause: Unreadable) -> Finding:
    if isinstance(cause, Placeholder):
        return rule("GL001").finding("placeholder", Span(str(path)), Severity.NOTE, cause=cause)
    return unreadable(path, str(cause))


def unreadable(path: Path, cause: str) -> Finding:
    return rule("GL001").finding("unreadable", Span(str(path)), cause=cause)
