"""Parsing a chunk, and finding a node's position only when a finding needs it."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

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
        start, end = self._ranges[serial].start, self._ranges[serial].end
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
    def _ranges(self) -> list[CodeRange]:
        module = cst.parse_module(self.chunk.python)
        lowering = Lowering(self)
        lowering.block(module)
        ranges = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
        return [ranges[source] for source in lowering.sources]
