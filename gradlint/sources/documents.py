"""Scripts and notebooks as Python text whose rows are the rows that the user sees."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from gradlint.core.finding import Span
from gradlint.sources import cells, lines, notebooks, reading
from gradlint.sources.cells import ShellEscape
from gradlint.sources.reading import Unreadable as Unreadable

# Their bodies are Python, but it cannot be run in the magic's place.
READ_ONLY_MAGICS = frozenset({"python", "python3", "pypy", "debug", "ipytest"})
CELL_MARKER = re.compile(r"^(?=[ \t]*#[ \t]*%%(?!\w))", re.MULTILINE)
APPEND = re.compile(r"(?<!\S)(?:-a|--append)(?!\S)")


@dataclass(frozen=True)
class WrittenFile:
    """The file that `%%writefile` makes."""

    name: str
    content: str  # with blank rows for the magic's own
    appends: bool = False


@dataclass(frozen=True)
class Chunk:
    """A script, one code cell, or the cells that write one file."""

    filename: str
    cell: int | None
    text: str  # as written
    python: str  # the same rows, with IPython's own syntax turned into calls
    escapes: tuple[ShellEscape, ...] = ()
    writes: WrittenFile | None = None
    appended: tuple[tuple[int, int], ...] = ()  # further cells in the text: the rows above each, its number

    @cached_property
    def rows(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def python_rows(self) -> list[str]:
        return self.rows if self.python is self.text else self.python.split("\n")

    def span_of(self, row: int) -> Span:
        """A whole row of the text, placed in the cell that it comes from."""
        above, number = next((part for part in reversed(self.appended) if part[0] < row), (0, self.cell))
        return Span.of_line(self.filename, number, row - above, "".join(self.rows[row - 1 : row]))


def read(path: Path) -> list[Chunk]:
    return chunks(path, reading.read_bytes(path))


def chunks(path: Path, data: bytes, magics: Collection[str] = ()) -> list[Chunk]:
    """A script as one chunk, or a chunk for each cell. It touches no file, and raises `Unreadable`."""
    reading.check(path, data)
    read_as_python = {*magics, *READ_ONLY_MAGICS}
    if reading.is_notebook(path):
        return [_saved_cell(str(path), saved, read_as_python) for saved in notebooks.parse(data).cells]
    try:
        text = decode_source(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
    except (SyntaxError, UnicodeError, LookupError) as error:
        advice = "save it as UTF-8, or name its encoding in a coding line"
        raise Unreadable(f"its text cannot be decoded ({error.__context__ or error}); {advice}") from error
    if "%%" in text and CELL_MARKER.search(text) and lines.syntax_error(text):
        return [_script_of_cells(str(path), text, read_as_python)]
    return [Chunk(str(path), None, text, text)]


def cell(filename: str, number: int, source: str, magics: Collection[str] = ()) -> Chunk:
    """A cell whose Python can be run in its place."""
    text = reading.with_newlines(source)
    translation = cells.translate(text, magics)
    return Chunk(filename, number, text, translation.python, translation.escapes)


def with_appends_joined(parts: Iterable[Chunk]) -> list[Chunk]:
    """One chunk for each written file, as a part of one need not be valid by itself."""
    found: list[Chunk] = []
    newest: dict[str, int] = {}  # a written file's place in `found`
    for part in parts:
        if part.writes and part.writes.appends and part.writes.name in newest:
            found[newest[part.writes.name]] = _joined(found[newest[part.writes.name]], part)
            continue
        if part.writes:
            newest[part.writes.name] = len(found)
        found.append(part)
    return found


def leading_blank_rows(text: str) -> int:
    """How many rows IPython drops from the top of a cell before it compiles it."""
    return text[: len(text) - len(text.lstrip())].count("\n")


def _script_of_cells(filename: str, text: str, magics: Collection[str]) -> Chunk:
    python: list[str] = []
    escapes: list[ShellEscape] = []
    above = 0
    for part in CELL_MARKER.split(text):
        translation = cells.translate(part, magics, is_whole=False)
        python.append(translation.python)
        escapes += [replace(escape, row=above + escape.row) for escape in translation.escapes]
        above += part.count("\n")
    return Chunk(filename, None, text, "".join(python), tuple(escapes))


def _saved_cell(filename: str, saved: notebooks.CodeCell, magics: Collection[str]) -> Chunk:
    text = reading.with_newlines(saved.source)
    translation = cells.translate(text, magics)
    if written := _written(translation.magic):
        python = written.content if written.name.endswith(".py") else ""
        return Chunk(filename, saved.number, text, python, writes=written)
    return Chunk(filename, saved.number, text, translation.python, translation.escapes)


def _written(magic: cells.CellMagic | None) -> WrittenFile | None:
    if magic is None or magic.name not in ("writefile", "file"):
        return None
    name = posixpath.normpath(APPEND.sub("", magic.arguments).strip(" \t'\""))
    content = "\n" * magic.row + magic.body if magic.body else ""
    return WrittenFile(name, content, bool(APPEND.search(magic.arguments)))


def _joined(first: Chunk, second: Chunk) -> Chunk:
    assert first.writes and second.writes and second.cell
    above = first.text.count("\n") + 1
    content = first.writes.content + "\n" * (above - first.writes.content.count("\n")) + second.writes.content
    return replace(
        first,
        text=f"{first.text}\n{second.text}",
        python=content if first.python or second.python else "",
        writes=replace(first.writes, content=content),
        appended=(*first.appended, (above, second.cell)),
    )
