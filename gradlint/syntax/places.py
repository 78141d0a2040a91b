"""Where the nodes of a piece of a chunk are, in the user's own rows and columns."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from gradlint.core.finding import Span
from gradlint.sources.documents import Chunk


@dataclass(eq=False)
class Places:
    """Positions cost several times the parse, so they are worked out only when a finding needs one."""

    chunk: Chunk
    text: str  # of the piece
    rows: list[int]  # the chunk's, for each of the piece's
    ends: dict[int, tuple[int, int]] = field(default_factory=dict)  # of the body that is left out at a row
    function: str = ""  # whose body the piece is

    def locate(self, serial: int) -> Span:
        first, column, last, end_column = self._ranges[serial - 1]
        ends_in_a_body = end_column == len(self._text_rows[last - 1])
        first, last = self.rows[first - 1], self.rows[min(last, len(self.rows)) - 1]
        if ends_in_a_body:
            last, end_column = self.ends.get(last, (last, end_column))
        row, shift = self.chunk.span_of(first), self._shift(first)
        if shift is None:
            return row
        end_column += 1 + (self._shift(last) or 0)
        return replace(row, column=column + 1 + shift, end_row=row.row + last - first, end_column=end_column)

    def _shift(self, row: int) -> int | None:
        """How far left a row's code has moved for losing an indent or `%time`; None if it was rewritten."""
        written, python = (
            "".join(rows[row - 1 : row]).rstrip() for rows in (self.chunk.rows, self.chunk.python_rows)
        )
        if len(written) == len(python) and "%time" in written:
            return 0
        return len(written) - len(python) if written.endswith(python.lstrip()) else None

    @cached_property
    def _text_rows(self) -> list[str]:
        return [*self.text.split("\n"), ""]

    @cached_property
    def _ranges(self) -> list[tuple[int, int, int, int]]:
        from gradlint.syntax import parsing

        return parsing.positions(self.text, self)
