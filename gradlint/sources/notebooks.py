"""The code cells in a notebook's JSON. Whatever else it holds, or lacks, is not held against it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

from gradlint.sources.reading import MB, MOST_CODE, PlaceholderFile, Unreadable

OTHER_KERNEL = re.compile(r"ir$|julia|x?cpp|bash$")


@dataclass(frozen=True)
class CodeCell:
    number: int  # from 1, among cells of all kinds
    source: str
    tags: tuple[str, ...]


@dataclass(frozen=True)
class Notebook:
    language: str
    cells: list[CodeCell]  # only those that hold Python

    @property
    def is_python(self) -> bool:
        return _is_python(self.language)


def parse(data: bytes) -> Notebook:
    content = _json(data)
    language = _language(content)
    if not _is_python(language):
        return Notebook(language, [])
    cells = [
        CodeCell(number, _source(number, cell), _tags(cell))
        for number, cell in enumerate(_cells(content), 1)
        if _at(cell, "cell_type") == "code"
        and _is_python(_at(cell, "metadata", "vscode", "languageId") or language)
    ]
    if (size := sum(len(cell.source.encode(errors="replace")) for cell in cells)) > MOST_CODE:
        raise Unreadable(f"its cells hold {size:,} bytes of code, and the limit is {MOST_CODE // MB} MB")
    return Notebook(language, cells)


def _json(data: bytes) -> Any:
    if not data or data.isspace():
        raise PlaceholderFile("it is empty")
    try:
        return json.loads(data, object_hook=_without_outputs)
    except UnicodeError as error:
        raise Unreadable(f"its text cannot be decoded ({error})") from error
    except RecursionError as error:
        raise Unreadable("its JSON is nested too deeply") from error
    except ValueError as error:
        cause = "it has an unresolved merge conflict" if b"\n<<<<<<< " in data else error
        raise Unreadable(f"it is not valid JSON ({cause})") from error


def _without_outputs(table: dict[str, Any]) -> dict[str, Any]:
    """Outputs are most of a large notebook, and the part that most often departs from the schema."""
    if "cell_type" in table:
        table.update(outputs=[], attachments={}, metadata=table.get("metadata") or {})
    return table


def _language(content: Any) -> str:
    about = _at(content, "metadata")
    kernel = str(_at(about, "kernelspec", "name"))
    declared = _at(about, "kernelspec", "language") or _at(about, "language_info", "name")
    return str(declared or _at(about, "language") or (kernel if OTHER_KERNEL.match(kernel) else "python"))


def _is_python(language: object) -> bool:
    return bool(re.search("python|pyspark", str(language), re.IGNORECASE))


def _cells(content: Any) -> list[Any]:
    if isinstance(cells := _at(content, "cells"), list):
        return cells
    if not isinstance(_at(content, "worksheets"), list):
        raise Unreadable("it is not a notebook (it has no list of cells)")
    import nbformat  # slow to import, and only old notebooks need it

    try:
        old = nbformat.v3.to_notebook_json(content)
        return [{**cell, "source": cell.get("input")} for sheet in old.worksheets for cell in sheet.cells]
    except Exception as error:  # nbformat raises whatever it trips over
        raise Unreadable(f"it is not a notebook ({error!r})") from error


def _source(number: int, cell: dict[str, Any]) -> str:
    source = cell.get("source") or ""
    lines = source if isinstance(source, list) else [source]
    if not all(isinstance(line, str) for line in lines):
        raise Unreadable(f"it is not a notebook (the source of cell {number} is not text)")
    return "".join(lines)


def _tags(cell: dict[str, Any]) -> tuple[str, ...]:
    tags = _at(cell, "metadata", "tags")
    return tuple(tag for tag in tags if isinstance(tag, str)) if isinstance(tags, list) else ()


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
