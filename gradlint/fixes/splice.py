"""Edits to a script's or a cell's text as it is saved, with its own line ends."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from gradlint.core.finding import Edit

ROW = re.compile(r"([^\r\n]*)(\r\n|\r|\n|\Z)")


class Splice(NamedTuple):
    start: int
    end: int
    content: str

    def touches(self, other: Splice) -> bool:
        return self.start <= other.end and other.start <= self.end


class SavedText:
    def __init__(self, text: str) -> None:
        self.text = text
        self.rows = list(ROW.finditer(text))

    def splice(self, edit: Edit) -> Splice | None:
        """None if the edit was worked out for another text."""
        span = edit.span
        start, end = self._offset(span.row, span.column), self._offset(span.end_row, span.end_column)
        if start is None or end is None or start > end or self.rows[span.row - 1][1] != span.line:
            return None
        newline = self.rows[span.row - 1][2] or self.rows[0][2] or "\n"
        return Splice(start, end, edit.content.replace("\n", newline))

    def _offset(self, row: int, column: int) -> int | None:
        if 1 <= row <= len(self.rows) and 1 <= column <= len(self.rows[row - 1][1]) + 1:
            return self.rows[row - 1].start() + column - 1
        return None


def spliced(text: str, splices: Iterable[Splice]) -> str:
    """Insertions at one place keep their order."""
    pieces, done = [], 0
    for start, end, content in sorted(splices, key=lambda each: each[:2]):
        pieces += [text[done:start], content]
        done = end
    return "".join([*pieces, text[done:]])
