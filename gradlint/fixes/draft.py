"""One file's bytes, and the fixes that have been accepted for it so far."""

from __future__ import annotations

import ast
import io
import re
import tokenize
import warnings
from pathlib import Path

from gradlint.core.finding import Fix
from gradlint.fixes.notebook import CellJson
from gradlint.fixes.splice import SavedText, Splice, spliced
from gradlint.sources import documents
from gradlint.sources.notebook_json import cell_literals

Splices = dict[int | None, list[Splice]]  # by cell
CELL_MAGIC = re.compile(r"\A(\s*%%.*)+")  # a cell that has a fix holds Python below it


class Draft:
    def __init__(self, content: bytes, cells: set[int]) -> None:
        """Raises ValueError or SyntaxError if the content cannot be decoded and then encoded as it was."""
        self._encoding = "utf-8" if cells else tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        self._document = content.decode(self._encoding)
        if self._document.encode(self._encoding) != content:
            raise ValueError("its encoding has two spellings of one character")
        saved = enumerate(cell_literals(self._document) if cells else [], 1)
        self._sources = {n: CellJson(self._document, each) for n, each in saved if n in cells and each}
        self._texts: dict[int | None, SavedText] = {
            n: SavedText(source.text) for n, source in self._sources.items()
        }
        if not cells:
            self._texts[None] = SavedText(self._document)
        self.splices: Splices = {}

    def add(self, fix: Fix, must_parse: bool = False) -> bool:
        """Take all of the fix's edits, or none."""
        new: Splices = {}
        for edit in fix.edits:
            cell, earlier = edit.span.cell, self.splices.get(edit.span.cell, [])
            splice = self._texts[cell].splice(edit) if cell in self._texts else None
            if splice is None or not self._can_encode(splice.content):
                return False
            if splice not in earlier:
                if any(map(splice.touches, earlier)):
                    return False
                new.setdefault(cell, [*earlier]).append(splice)
        if must_parse and not self.parses(new):
            return False
        self.splices |= new
        return True

    def parses(self, splices: Splices) -> bool:
        return all(
            _still_parses(self._python(cell, before), self._python(cell, after))
            for cell, (before, after) in self.changes(splices).items()
        )

    def changes(self, splices: Splices) -> dict[int | None, tuple[str, str]]:
        """The text of the script, or of each edited cell, before and after."""
        texts = {cell: text.text for cell, text in self._texts.items() if cell in splices}
        return {cell: (text, spliced(text, splices[cell])) for cell, text in texts.items()}

    def content(self) -> bytes:
        splices = [
            splice if cell is None else self._sources[cell].in_document(splice)
            for cell, each in self.splices.items()
            for splice in each
        ]
        return spliced(self._document, splices).encode(self._encoding)

    def _python(self, cell: int | None, text: str) -> str:
        if cell is not None:
            return documents.cell("", cell, CELL_MAGIC.sub("", text)).python
        try:  # a script of `# %%` cells may hold magics too
            return documents.chunks(Path("script.py"), text.encode(self._encoding))[0].python
        except documents.Unreadable:
            return text

    def _can_encode(self, text: str) -> bool:
        return text.encode(self._encoding, "replace").decode(self._encoding) == text


def _still_parses(before: str, after: str) -> bool:
    try:
        return _python_accepts(after) or (not _python_accepts(before) and _libcst_accepts(after))
    except (RecursionError, MemoryError):
        return False


def _python_accepts(code: str) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(code)
    except (SyntaxError, ValueError):
        return False
    return True


def _libcst_accepts(code: str) -> bool:
    """For syntax that is newer than the running Python."""
    import libcst

    try:
        libcst.parse_module(code)
    except (libcst.ParserSyntaxError, libcst.CSTValidationError, SyntaxError, ValueError):
        return False
    return True
