"""Parsing a chunk, and finding a node's position only when a finding needs it."""

from __future__ import annotations

import ast
import warnings
from functools import cached_property

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from gradlint.core.finding import Span
from gradlint.sources.documents import Chunk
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
        except (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, ValueError) as error:
            raise self._explain(error) from error
        self.words = frozenset(lowering.words)

    def locate(self, serial: int) -> Span:
        start, end = self._ranges[serial].start, self._ranges[serial].end
        line = self._line(start.line)
        # A cell's indent or `%time` is gone from the Python text, which moves the row's code left.
        python = self.chunk.python.split("\n")[start.line - 1].rstrip()
        if not line.rstrip().endswith(python.lstrip()):
            return Span.of_line(self.chunk.filename, self.chunk.cell, start.line, line)
        shift = len(line.rstrip()) - len(python) + 1
        place = start.line, start.column + shift, end.line, end.column + shift
        return Span(self.chunk.filename, self.chunk.cell, *place, line)

    @cached_property
    def _ranges(self) -> list[CodeRange]:
        module = cst.parse_module(self.chunk.python)
        lowering = Lowering(self)
        lowering.block(module)
        ranges = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
        return [ranges[source] for source in lowering.sources]

    def _line(self, row: int) -> str:
        return "".join(self.chunk.text.split("\n")[row - 1 : row])

    def _explain(self, error: Exception) -> Unparseable:
        """Python's own parser words and places a syntax error better than libcst does."""
        row, cause = getattr(error, "raw_line", 1), getattr(error, "message", str(error))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                ast.parse(self.chunk.python)
        except (SyntaxError, ValueError) as better:
            row, cause = getattr(better, "lineno", None) or 1, getattr(better, "msg", str(better))
        return Unparseable(Span.of_line(self.chunk.filename, self.chunk.cell, row, self._line(row)), cause)
