"""Parsing a chunk, and finding a node's position only when a finding needs it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import libcst as cst
from libcst.metadata import CodePosition, CodeRange, MetadataWrapper, PositionProvider

from gradlint.core.finding import Span
from gradlint.sources.documents import Chunk
from gradlint.syntax import errors
from gradlint.syntax.lower import Lowering


class Unparseable(Exception):
    def __init__(self, span: Span, cause: str) -> None:
        super().__init__(cause)
        self.span = span


class Parsed:
    """A chunk's small tree. libcst's own tree is large, so it is dropped and built again for positions."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        lowering = Lowering(self)
        try:
            self.body = lowering.block(cst.parse_module(chunk.python))
        except errors.REFUSALS as error:
            row, cause = errors.explain(chunk.python, error)
            raise Unparseable(chunk.span_of(row), cause) from error
        self.words = frozenset(lowering.words)

    def locate(self, serial: int) -> Span:
        start, end = self._statements[serial].range_of(serial)
        row, shift = self.chunk.span_of(start.line), self._shift(start.line)
        if shift is None:
            return row
        end_row, end_column = row.row + end.line - start.line, end.column + 1 + (self._shift(end.line) or 0)
        return replace(row, column=start.column + 1 + shift, end_row=end_row, end_column=end_column)

    def _shift(self, row: int) -> int | None:
        """How far left a row's code has moved for losing an indent or `%time`; None if it was rewritten."""
        written, python = (
            "".join(rows[row - 1 : row]).rstrip() for rows in (self.chunk.rows, self._python_rows)
        )
        if len(written) == len(python) and "%time" in written:
            return 0
        return len(written) - len(python) if written.endswith(python.lstrip()) else None

    @cached_property
    def _python_rows(self) -> list[str]:
        return self.chunk.python.split("\n")

    @cached_property
    def _statements(self) -> list[_Statement]:
        """By serial, the top-level statement that holds each node."""
        module = cst.parse_module(self.chunk.python)
        lowering = Lowering(self)
        holders: list[_Statement] = []
        above = len(module.header)
        for statement in module.body:
            alone = module.with_changes(header=(), body=(statement,), footer=(), has_trailing_newline=True)
            lowering.block(alone)
            holder = _Statement(alone, above, lowering.sources)
            holders += [holder] * (len(lowering.sources) - len(holders))
            above += alone.code.count("\n")
        return holders


@dataclass
class _Statement:
    """Positions cost several times what parsing does, so they are found for one statement at a time."""

    module: cst.Module
    rows_above: int
    sources: list[cst.CSTNode]  # the whole chunk's, by serial

    def range_of(self, serial: int) -> tuple[CodePosition, CodePosition]:
        found = self._ranges[self.sources[serial]]
        start, end = (replace(each, line=each.line + self.rows_above) for each in (found.start, found.end))
        return start, end

    @cached_property
    def _ranges(self) -> Mapping[cst.CSTNode, CodeRange]:
        return MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
