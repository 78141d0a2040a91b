"""Turns an edit of a cell's code into an edit of the notebook's JSON, leaving the rest as it is."""

from __future__ import annotations

import json

from gradlint.fixes.splice import Splice
from gradlint.sources.notebook_json import Literal, offset


class CellJson:
    """The string, or list of strings, that holds one cell's code."""

    def __init__(self, document: str, literals: list[Literal]) -> None:
        self._document, self._literals = document, literals
        self.text = "".join(each.text for each in literals)

    def in_document(self, splice: Splice) -> Splice:
        is_ascii = self._document[self._literals[0].start : self._literals[-1].end].isascii()
        rows = (json.dumps(row, ensure_ascii=is_ascii)[1:-1] for row in splice.content.split("\n"))
        start, end = (offset(self._document, self._literals, at) for at in splice[:2])
        return Splice(start, end, self._newline().join(rows))

    def _newline(self) -> str:
        """In a list each row is a string of its own, laid out as the others are."""
        document, (first, *others) = self._document, self._literals
        if others:
            is_implied = json.loads(document[first.start : first.end]) != first.text
            return ("" if is_implied else r"\n") + document[first.end - 1 : others[0].start + 1]
        opening = len(document[: first.start].rstrip())
        return rf'\n",{document[opening : first.start]}"' if document[opening - 1] == "[" else r"\n"
