"""The files of one run, each parsed at most once, and a finding for each that cannot be."""

from __future__ import annotations

from pathlib import Path

from gradlint.core.catalog import rule
from gradlint.core.finding import Finding, Span
from gradlint.sources import documents
from gradlint.sources.launch import Launches
from gradlint.syntax import tree
from gradlint.syntax.parse import Parsed, Unparseable


class Files:
    def __init__(self, launches: Launches) -> None:
        self.launches = launches
        self.parsed: dict[Path, tree.File] = {}
        self.problems: list[Finding] = []

    def load(self, path: Path) -> tree.File:
        if path not in self.parsed:
            try:
                project = self.launches.project
                self.add(path, documents.chunks(path, project.read(path), project.magics))
            except documents.Unreadable as cause:
                self.add(path, [])
                self.problems.append(unreadable(path, str(cause)))
        return self.parsed[path]

    def add(self, path: Path, chunks: list[documents.Chunk]) -> None:
        file = self.parsed[path] = tree.File()
        for chunk in chunks:
            if chunk.cell:
                self.launches.read_cell(chunk, path)
            try:
                parsed = Parsed(chunk)
            except Unparseable as error:
                code = "GL003" if chunk.cell else "GL002"
                self.problems.append(rule(code).finding("syntax", error.span, cause=error))
            else:
                file.cells.append((chunk.cell, parsed.body))
                file.words |= parsed.words


def unreadable(path: Path, cause: str) -> Finding:
    return rule("GL001").finding("unreadable", Span(str(path)), cause=cause)
