"""Scripts and notebooks as Python text whose rows are the rows that the user sees."""

from __future__ import annotations

import re
import tokenize
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path

from gradlint.sources import reading
from gradlint.sources.reading import Unreadable as Unreadable

TRANSPARENT_CELL_MAGICS = frozenset({"time", "timeit", "capture", "prun", "gradcheck"})
CELL_MAGIC = re.compile(r"\s*%%(\w+).*")
TIMED_STATEMENT = re.compile(r"^([ \t]*)%time[ \t]+(?=\S)", re.MULTILINE)


@dataclass(frozen=True)
class Chunk:
    """A script, or one code cell."""

    filename: str
    cell: int | None
    text: str  # as written
    python: str  # the same rows, with IPython's own syntax turned into calls


def read(path: Path) -> list[Chunk]:
    return chunks(path, reading.read_bytes(path))


def chunks(path: Path, data: bytes, magics: Collection[str] = ()) -> list[Chunk]:
    """The code in a file's bytes. It touches no file, and raises `Unreadable`."""
    reading.check(path, data)
    try:
        if reading.is_notebook(path):
            return _read_notebook(path, data.decode("utf-8-sig"))
        text = decode_source(data)
    except (SyntaxError, UnicodeError) as error:
        raise Unreadable(f"its text cannot be decoded ({error})") from error
    return [Chunk(str(path), None, text, text)]


def _read_notebook(path: Path, text: str) -> list[Chunk]:
    import nbformat  # slow to import, and most runs meet no notebook

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Unlike `nbformat.reads`, this does not hold harmless departures from the schema against it.
            notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
        cells = [(n, cell.source) for n, cell in enumerate(notebook.cells, 1) if cell.cell_type == "code"]
        return [cell(str(path), *numbered) for numbered in cells if "python" in language.lower()]
    except nbformat.reader.NotJSONError as error:
        raise Unreadable(f"it is not valid JSON ({error.__cause__})") from error
    except Exception as error:  # nbformat raises whatever it trips over
        raise Unreadable(f"it is not a notebook ({error})") from error


def cell(filename: str, number: int, source: str) -> Chunk:
    text = source.replace("\r\n", "\n")
    return Chunk(filename, number, text, _as_python(text))


def leading_blank_rows(text: str) -> int:
    """How many rows IPython drops from the top of a cell before it compiles it."""
    return text[: len(text) - len(text.lstrip())].count("\n")


def _as_python(text: str) -> str:
    from IPython.core.inputtransformer2 import TransformerManager

    while (magic := CELL_MAGIC.match(text)) and magic[1] in TRANSPARENT_CELL_MAGICS:
        text = "\n" * magic[0].count("\n") + text[magic.end() :]
    text = TIMED_STATEMENT.sub(r"\1", _join_continued_escapes(text))
    try:
        return "\n" * leading_blank_rows(text) + str(TransformerManager().transform_cell(text))
    except (SyntaxError, tokenize.TokenError, RuntimeError):
        return text  # the parser will say what is wrong with it


def _join_continued_escapes(text: str) -> str:
    """Put each continued `!` or `%` command on one row, and blank rows after it, so that rows stay put."""

    def joined(command: re.Match[str]) -> str:
        return command[0].replace("\\\n", " ") + "\n" * command[0].count("\n")

    return re.sub(r"^[ \t]*(?:\w+ *= *)?[!%](?:.*\\\n)+.*", joined, text, flags=re.MULTILINE)
