"""The editor's open documents as files for the linter, and the way between their positions and spans."""

from __future__ import annotations

import io
import json
import os
import re
import tokenize
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from lsprotocol import types
from pygls.uris import to_fs_path
from pygls.workspace import PositionCodec, TextDocument, Workspace

from gradlint.core.finding import Span
from gradlint.server import joined
from gradlint.sources.discovery import is_config, is_shell
from gradlint.sources.reading import is_notebook, with_newlines

BOM = "\ufeff"
VIRTUAL_FOLDER = ".virtual_documents"  # jupyter-lsp may name a notebook as if it lay in there
LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]*\Z")


class ExactText(TextDocument):
    """pygls also ends a line at a form feed or U+2028, and so would put later edits in the wrong place."""

    @property
    def lines(self) -> Sequence[str]:
        return LINE.findall(self.source)


@dataclass(frozen=True)
class Part:
    """A script or a cell."""

    uri: str
    version: int | None
    text: str
    above: int = 0  # rows of its URI's text

    @cached_property
    def rows(self) -> list[str]:
        return with_newlines(self.text).split("\n")

    def row(self, number: int) -> str:
        return "".join(self.rows[number - 1 : number])


@dataclass(frozen=True, eq=False)
class Document:
    path: Path
    content: bytes
    parts: dict[int | None, Part]  # by cell
    codec: PositionCodec
    is_joined: bool = False  # its cells came as one text, so their numbers are not the user's

    @property
    def versions(self) -> dict[str, int | None]:
        """By URI."""
        return {part.uri: part.version for part in self.parts.values()}

    def can_show(self, span: Span) -> bool:
        part = self.parts.get(span.cell)
        return not (self.is_joined and part and joined.is_hidden(part.text))

    def location(self, span: Span) -> types.Location:
        """What is said of a whole notebook goes in its first cell."""
        part = self.parts.get(span.cell) or next(iter(self.parts.values()))

        def position(row: int, column: int) -> types.Position:
            row = min(row, len(part.rows))
            before = part.row(row)[: column - 1 + self._skipped(part, row)]
            return types.Position(max(part.above + row - 1, 0), self.codec.client_num_units(before))

        ends = position(span.row, span.column), position(span.end_row, span.end_column)
        return types.Location(part.uri, types.Range(*ends))

    def word_at(self, uri: str, position: types.Position) -> Span | None:
        parts = reversed(self.parts.items())
        holding = ((n, p) for n, p in parts if unquote(p.uri) == unquote(uri) and p.above <= position.line)
        cell, part = next(holding, (None, None))
        if part is None:
            return None
        row = position.line - part.above + 1
        line, skipped = part.row(row), self._skipped(part, row)
        for word in re.finditer(r"\w+", line):
            first, last = (self.codec.client_num_units(line[:end]) for end in word.span())
            if first <= position.character <= last:
                start, end = (each + 1 - skipped for each in word.span())
                return Span(str(self.path), cell, row, start, row, end, line[skipped:])
        return None

    def _skipped(self, part: Part, row: int) -> int:
        """A script's columns count from after its BOM."""
        return int(row == 1 and None in self.parts and part.text.startswith(BOM))


def of_text(workspace: Workspace, uri: str) -> Document | None:
    """None for one that gradlint has no use for."""
    text, codec = _exact(workspace, uri), workspace.position_codec
    is_python = _is_python(text)
    if not (path := _path(workspace, uri, ".py")):
        return None
    if is_python and is_notebook(path):
        cells = joined.cells(with_newlines(text.source))
        parts: dict[int | None, Part] = {
            number: Part(uri, text.version, cell, above) for number, (above, cell) in enumerate(cells, 1)
        }
        return Document(path, _saved(part.text for part in parts.values()), parts, codec, is_joined=True)
    if is_python or path.suffix == ".py" or is_shell(path) or is_config(path):
        return Document(path, _encoded(text.source), {None: Part(uri, text.version, text.source)}, codec)
    return None


def of_notebook(workspace: Workspace, uri: str) -> Document | None:
    notebook, path = workspace.get_notebook_document(notebook_uri=uri), _path(workspace, uri, ".ipynb")
    if not (notebook and path):
        return None
    parts: dict[int | None, Part] = {}
    for number, cell in enumerate(notebook.cells, 1):
        if cell.kind == types.NotebookCellKind.Code and _is_python(text := _exact(workspace, cell.document)):
            parts[number] = Part(cell.document, text.version, text.source)
    content = _saved(parts[n].text if n in parts else "" for n in range(1, len(notebook.cells) + 1))
    path = path if is_notebook(path) else Path(f"{path}.ipynb")
    return Document(path, content, parts, workspace.position_codec) if parts else None


def _exact(workspace: Workspace, uri: str) -> TextDocument:
    text = workspace.text_documents.get(unquote(uri)) or ExactText(uri, "")
    if not isinstance(text, ExactText):
        text = ExactText(uri, text.source, text.version, text.language_id, position_codec=text.position_codec)
        workspace.text_documents[unquote(uri)] = text
    return text


def _is_python(text: TextDocument) -> bool:
    return "python" in (text.language_id or "")


def _path(workspace: Workspace, uri: str, suffix: str) -> Path | None:
    """One that has never been saved is taken to lie in the workspace's folder."""
    if uri.startswith("untitled:"):
        name = re.sub(r"\W", "-", uri) + suffix
        return Path(os.path.abspath(workspace.root_path or os.curdir), name)
    if not (name := to_fs_path(uri) or ""):
        return None
    return Path(*(part for part in Path(os.path.abspath(name)).parts if part != VIRTUAL_FOLDER))


def _encoded(text: str) -> bytes:
    """As the editor would save it, so that each character stays one."""
    content = text.encode(errors="replace")
    with suppress(SyntaxError, LookupError, UnicodeError):  # the linter says what is wrong with a coding line
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        return content if encoding.startswith("utf-8") else text.encode(encoding, "replace")
    return content


def _saved(cells: Iterable[str]) -> bytes:
    return json.dumps({"cells": [{"cell_type": "code", "source": text} for text in cells]}).encode()
