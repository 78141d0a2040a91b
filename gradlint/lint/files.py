"""The files of one run, each parsed at most once, and a finding for each that cannot be."""

from __future__ import annotations

from pathlib import Path

from gradlint.core.catalog import rule
from gradlint.core.finding import Finding, Severity, Span
from gradlint.sources import documents
from gradlint.sources.launch import Launches
from gradlint.sources.reading import Placeholder, Unreadable
from gradlint.syntax import tree
from gradlint.syntax.parse import Parsed, Unparseable


class Files:
    def __init__(self, launches: Launches) -> None:
        self.launches = launches
        self.parsed: dict[Path, tree.File] = {}
        self.chunks: dict[Path, list[documents.Chunk]] = {}
        self.problems: list[Finding] = []

    def load(self, path: Path) -> tree.File:
        if path not in self.parsed:
            try:
                project = self.launches.project
                self.add(path, documents.chunks(path, project.read(path), project.magics))
            except Unreadable as cause:
                self.add(path, [])
                self.problems.append(refused(path, cause))
        return self.parsed[path]

    def add(self, path: Path, chunks: list[documents.Chunk]) -> None:
        self.parsed[path] = tree.File()
        self.chunks[path] = chunks
        chunks = documents.with_appends_joined(chunks)
        homes = self.launches.read_chunks(path, chunks)
        for chunk, home in zip(chunks, homes, strict=True):
            file = self.parsed.setdefault(home, tree.File())
            try:
                parsed = Parsed(chunk)
            except Unparseable as error:
                code = "GL003" if chunk.cell else "GL002"
                self.problems.append(rule(code).finding("syntax", error.span, cause=error))
            else:
                file.cells.append((None if chunk.writes else chunk.cell, parsed.body))
                file.words |= parsed.words


def refused(path: Path, cause: Unreadable) -> Finding:
    if isinstance(cause, Placeholder):
        return rule("GL001").finding("placeholder", Span(str(path)), Severity.NOTE, cause=cause)
    return unreadable(path, str(cause))


def unreadable(path: Path, cause: str) -> Finding:
    return rule("GL001").finding("unreadable", Span(str(path)), cause=cause)
