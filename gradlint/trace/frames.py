"""From Python's frames to the user's lines."""

from __future__ import annotations

import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradlint.core import facts
from gradlint.core.data import PACKAGE
from gradlint.core.finding import KERNEL, Span

LIBRARY_FOLDERS = tuple(str(folder) + os.sep for folder in (PACKAGE, sysconfig.get_path("stdlib")))


class Cell(NamedTuple):
    number: int
    text: str
    dropped_rows: int  # from its top, before it was compiled
    filename: str = KERNEL


CellFinder = Callable[[str], Cell | None]


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def is_library_file(filename: str) -> bool:
    return filename.startswith(LIBRARY_FOLDERS) or "site-packages" in filename or "dist-packages" in filename


def mentions(frame: FrameType, words: frozenset[str]) -> bool:
    """Whether the running function has one of the words as a name or a string."""
    code = frame.f_code
    return not words.isdisjoint((*code.co_names, *(each for each in code.co_consts if isinstance(each, str))))


class Frames:
    def __init__(self, find_cell: CellFinder | None = None) -> None:
        self._find_cell = find_cell or (lambda filename: None)
        self._is_user: dict[str, bool] = {}
        self._spans: dict[tuple[str, CodeType, int], Span] = {}

    def is_user(self, frame: FrameType) -> bool:
        filename = frame.f_code.co_filename
        known = self._is_user.get(filename)
        if known is None:
            is_made_up = filename.startswith("<") and filename not in ("<stdin>", "<string>")
            is_library = is_made_up or is_library_file(filename) or package_of(frame) in facts.packages()
            known = self._is_user[filename] = not is_library or self._find_cell(filename) is not None
        return known and (filename != "<string>" or package_of(frame) == "__main__")

    def caller(self) -> FrameType | None:
        """The innermost frame of the user's."""
        return next(filter(self.is_user, outwards(sys._getframe(1))), None)

    def here(self) -> Span | None:
        frame = self.caller()
        return self.span(frame) if frame else None

    def span(self, frame: FrameType, instruction: int | None = None, row: int | None = None) -> Span:
        """The expression that a frame is running, or was running at a traceback's instruction."""
        code = frame.f_code
        key = code.co_filename, code, frame.f_lasti if instruction is None else instruction
        if key not in self._spans:
            self._spans[key] = self._locate(code, key[2], row or frame.f_lineno)
        return self._spans[key]

    def _locate(self, code: CodeType, instruction: int, row: int) -> Span:
        if cell := self._find_cell(code.co_filename):
            line = "".join(cell.text.split("\n")[row + cell.dropped_rows - 1 : row + cell.dropped_rows])
            whole = Span.of_line(cell.filename, cell.number, row + cell.dropped_rows, line)
        else:
            line = linecache.getline(code.co_filename, row).rstrip("\n")
            whole = Span.of_line(os.path.abspath(code.co_filename), None, row, line)
        positions: Any = getattr(code, "co_positions", list)()  # Python 3.10 has rows only
        first, last, start, end = next(islice(positions, instruction // 2, None), (None,) * 4)
        if first != row or last != row or start is None or end is None or not line:
            return whole
        columns = [len(line.encode()[:offset].decode(errors="ignore")) + 1 for offset in (start, end)]
        return Span(whole.filename, whole.cell, whole.row, columns[0], whole.row, columns[1], line)
