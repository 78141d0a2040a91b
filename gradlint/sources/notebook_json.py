"""Where the source of each cell stands in a notebook's JSON text."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

from gradlint.core.finding import Span

DECODER = json.JSONDecoder()
GAP = re.compile(r"[ \t\r\n,:]*")
NEWLINE = re.compile(r"\r\n|\r|\n")
# One character of a JSON string: a surrogate pair, another escape, or itself.
CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|.")


@dataclass(frozen=True)
class Literal:
    """A JSON string that holds a cell's source, or a part of it."""

    start: int  # of the opening quote
    end: int  # after the closing quote
    text: str  # decoded, with the line end that an old notebook only implies


def cell_literals(text: str) -> list[list[Literal]]:
    """The strings of every cell of any kind, in order. Raises ValueError for what is not a notebook."""
    try:
        top = _members(text, _skip(text, int(text.startswith("\ufeff"))))
        if "cells" in top:
            return [_literals(text, _members(text, at).get("source")) for at in _items(text, top["cells"])]
        sheets = [_members(text, at) for at in _items(text, top["worksheets"])]
        cells = [_members(text, at) for sheet in sheets for at in _items(text, sheet["cells"])]
        return [_with_line_ends(_literals(text, cell.get("input", cell.get("source")))) for cell in cells]
    except (LookupError, RecursionError) as error:
        raise ValueError("not a notebook") from error


def offset(text: str, literals: Sequence[Literal], index: int, *, is_end: bool = False) -> int:
    """Where a cell's character `index` stands in `text`. An end keeps to the earlier of two strings."""
    for literal in literals:
        if index < len(literal.text) + is_end:
            inside = CHARACTER.finditer(text, literal.start + 1, literal.end - 1)
            character = next(islice(inside, index, None), None)
            return character.start() if character else literal.end - 1
        index -= len(literal.text)
    return literals[-1].end - 1


class Locator:
    """Turns places in cells into places in the saved files. It serves one report."""

    def __init__(self) -> None:
        self._saved = lru_cache(maxsize=4)(_Saved.read)

    def in_file(self, span: Span) -> Span | None:
        """The span in its file's own lines and columns; None if the file does not hold that text."""
        if span.cell is None:
            return span
        saved = self._saved(span.filename)
        return saved.find(span, span.cell) if saved else None


@dataclass(frozen=True)
class _Saved:
    text: str
    cells: list[list[Literal]]
    line_starts: list[int]

    @staticmethod
    def read(filename: str) -> _Saved | None:
        try:
            if not Path(filename).is_file():  # reading a pipe again would block
                return None
            text = Path(filename).read_text(encoding="utf-8-sig")
            return _Saved(text, cell_literals(text), _row_starts(text))
        except (OSError, ValueError):
            return None

    def find(self, span: Span, cell: int) -> Span | None:
        literals = self.cells[cell - 1] if 0 < cell <= len(self.cells) else []
        source = "".join(literal.text for literal in literals)
        rows, starts = NEWLINE.split(source), _row_starts(source)
        if not (literals and 0 < span.row <= len(rows)):
            return None
        if span.line and span.line.strip() != rows[span.row - 1].strip():
            return None

        def index(row: int, column: int) -> int:
            return starts[row - 1] + min(column - 1, len(rows[row - 1])) if row <= len(rows) else len(source)

        first, last = index(span.row, span.column), index(span.end_row, span.end_column)
        start = offset(self.text, literals, first)
        end = offset(self.text, literals, last, is_end=True) if last > first else start
        return Span(span.filename, None, *self._position(start), *self._position(end))

    def _position(self, at: int) -> tuple[int, int]:
        line = bisect_right(self.line_starts, at)
        return line, at - self.line_starts[line - 1] + 1


def _row_starts(text: str) -> list[int]:
    return [0, *(end.end() for end in NEWLINE.finditer(text))]


def _skip(text: str, at: int) -> int:
    gap = GAP.match(text, at)
    return gap.end() if gap else at


def _items(text: str, start: int, brackets: str = "[]") -> list[int]:
    """Where each value of the array at `start` begins; for an object, each key and each value."""
    if text[start] != brackets[0]:
        raise ValueError(f"expected {brackets[0]} at {start}")
    found, at = [], _skip(text, start + 1)
    while text[at] != brackets[1]:
        found.append(at)
        at = _skip(text, DECODER.raw_decode(text, at)[1])
    return found


def _members(text: str, start: int) -> dict[str, int]:
    found = _items(text, start, "{}")
    return {_literal(text, key).text: value for key, value in zip(found[::2], found[1::2], strict=True)}


def _literal(text: str, start: int) -> Literal:
    value, end = DECODER.raw_decode(text, start)
    if not isinstance(value, str):
        raise ValueError(f"expected a string at {start}")
    return Literal(start, end, value)


def _literals(text: str, start: int | None) -> list[Literal]:
    if start is None or text[start] not in '["':
        return []
    return [_literal(text, at) for at in (_items(text, start) if text[start] == "[" else [start])]


def _with_line_ends(lines: list[Literal]) -> list[Literal]:
    """Before nbformat 4, a list of lines may be saved without their ends."""
    if not lines or lines[0].text.endswith(("\n", "\r")):
        return lines
    return [*(Literal(line.start, line.end, line.text + "\n") for line in lines[:-1]), lines[-1]]
