"""Where a chunk's nodes are, in the user's own rows and columns."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from gradlint.core.finding import Span
from gradlint.sources.documents import Chunk


class Places:
    """Positions cost several times the parse, so they are asked for only when a finding needs one."""

    def __init__(self, chunk: Callable[[], Chunk], positions: Callable[[Chunk], str | None]) -> None:
        self._chunk, self._positions = chunk, positions

    @cached_property
    def chunk(self) -> Chunk:
        return self._chunk()

    def locate(self, serial: int) -> Span:
        if not self._ranges:
            return self.chunk.span_of(1)
        first, column, last, end_column = self._ranges[serial - 1]
        row, shift = self.chunk.span_of(first), self._shift(first)
        if shift is None:
            return row
        end_column += 1 + (self._shift(last) or 0)
        return replace(row, column=column + 1 + shift, end_row=row.row + last - first, end_column=end_column)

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
    def _ranges(self) -> list[list[int]]:
        ranges: list[list[int]] = json.loads(self._positions(self.chunk) or "[]")
        return ranges
