"""Where the sources stand in the JSON of a notebook, so that nothing else in it need be written again."""

from __future__ import annotations

import json
import re

from gradlint.fixes.splice import Splice

DECODER = json.JSONDecoder()
GAP = re.compile(r"[ \t\r\n,:]*")
CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|.", re.DOTALL)


class Source:
    """The string, or list of strings, that holds one cell's code."""

    def __init__(self, document: str, start: int, may_lack_newlines: bool) -> None:
        is_list = document[start] == "["
        places = _items(document, start) if is_list else [(start, DECODER.raw_decode(document, start)[1])]
        lines = [json.loads(document[first:last]) for first, last in places]
        # The oldest notebooks leave the line ends to the list.
        is_bare = may_lack_newlines and len(lines) > 1 and not lines[0].endswith(("\n", "\r"))
        self.text = ("\n" if is_bare else "").join(lines)
        self._offsets: list[int] = []  # of each character, and of the end
        for number, (first, last) in enumerate(places, 1):
            self._offsets += [each.start() for each in CHARACTER.finditer(document, first + 1, last - 1)]
            if is_bare or number == len(places):
                self._offsets.append(last - 1)
        self._is_ascii = document[start : places[-1][1]].isascii() if places else True
        self._newline = "" if is_bare else r"\n"
        if len(places) > 1:
            self._newline += document[places[0][1] - 1 : places[1][0] + 1]
        elif is_list and places:
            self._newline += f'",{document[start + 1 : places[0][0]]}"'

    def in_document(self, splice: Splice) -> Splice:
        rows = (json.dumps(row, ensure_ascii=self._is_ascii)[1:-1] for row in splice.content.split("\n"))
        return Splice(self._offsets[splice.start], self._offsets[splice.end], self._newline.join(rows))


def sources(document: str, numbers: set[int]) -> dict[int, Source]:
    """The code of the cells with these numbers. Raises ValueError if this is no notebook."""
    try:
        top = _members(document, _skip(document, int(document.startswith("\ufeff"))))
        is_old = "cells" not in top
        sheets = (
            [_members(document, at) for at, _ in _items(document, top["worksheets"])] if is_old else [top]
        )
        cells = [at for sheet in sheets for at, _ in _items(document, sheet["cells"])]
        return {
            number: Source(document, _members(document, at)["input" if is_old else "source"], is_old)
            for number, at in enumerate(cells, 1)
            if number in numbers
        }
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("not a notebook") from error


def _items(document: str, start: int) -> list[tuple[int, int]]:
    """The start and end of each value of an array, or of each key and value of an object."""
    found, at = [], _skip(document, start + 1)
    while document[at] not in "]}":
        end = DECODER.raw_decode(document, at)[1]
        found.append((at, end))
        at = _skip(document, end)
    return found


def _members(document: str, start: int) -> dict[str, int]:
    items = _items(document, start)
    pairs = zip(items[::2], items[1::2], strict=True)
    return {json.loads(document[first:last]): value for (first, last), (value, _) in pairs}


def _skip(document: str, at: int) -> int:
    gap = GAP.match(document, at)
    return gap.end() if gap else at
