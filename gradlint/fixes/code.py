"""libcst's tree of a script or a cell: finding a site in it, and writing edits in the user's own columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TypeVar

import libcst as cst
from libcst.metadata import CodePosition, MetadataWrapper, PositionProvider

from gradlint.core.events import Site
from gradlint.core.finding import Edit, Span
from gradlint.sources.documents import Chunk

N = TypeVar("N", bound=cst.CSTNode)
COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)
# What is inside one of these may run never, later or many times.
DEFERRING = (*COMPREHENSIONS, cst.Lambda, cst.IfExp, cst.BooleanOperation)


class NoSureFix(Exception):
    """The code has a shape for which no one edit is known to be right."""


def require(condition: object) -> None:
    if not condition:
        raise NoSureFix


def expect(node: object, kind: type[N]) -> N:
    if not isinstance(node, kind):
        raise NoSureFix
    return node


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """The node and all below it, in the order of the source."""
    pending = [node]
    while pending:
        yield (each := pending.pop())
        pending += reversed(each.children)


def called(node: cst.CSTNode) -> str:
    """The last name of what a call calls; empty for anything else."""
    match node:
        case cst.Call(func=cst.Name(value=name) | cst.Attribute(attr=cst.Name(value=name))):
            return name
    return ""


def is_dotted(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Name) or (isinstance(node, cst.Attribute) and is_dotted(node.value))


class ParsedChunk:
    """A script or one cell, parsed by libcst."""

    def __init__(self, chunk: Chunk, file: ParsedFile) -> None:
        self.chunk, self.file = chunk, file
        self.module = cst.parse_module(chunk.python)
        self._rows, self._python = chunk.rows, chunk.python.split("\n")

    @cached_property
    def _ranges(self) -> dict[cst.CSTNode, tuple[CodePosition, CodePosition]]:
        found = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        return {node: (each.start, each.end) for node, each in found.items()}

    def find(self, span: Span) -> NodeInTree:
        """The innermost expression or simple statement that has exactly this span."""
        start = span.row, span.column - self._shift(span.row)
        end = span.end_row, span.end_column - self._shift(span.end_row)
        place, found = NodeInTree(self, self.module, None), None
        while inner := next((each for each in place.node.children if self._covers(each, start, end)), None):
            place = NodeInTree(self, inner, place)
            is_exact = [(each.line, each.column) for each in self._ranges[inner]] == [start, end]
            if is_exact and isinstance(inner, cst.BaseExpression | cst.BaseSmallStatement):
                found = place
        if found is None:
            raise NoSureFix
        return found

    def _covers(self, node: cst.CSTNode, start: tuple[int, int], end: tuple[int, int]) -> bool:
        first, last = self._ranges[node]
        return (first.line, first.column) <= start and end <= (last.line, last.column)

    def _shift(self, row: int) -> int:
        """From libcst's columns to the user's: a cell's indent or `%time` is not in the Python text."""
        written, python = self._rows[row - 1].rstrip(), self._python[row - 1].rstrip()
        require(written.endswith(python.lstrip()) or (len(written) == len(python) and "%time" in written))
        return len(written) - len(python) + 1

    def span(self, node: cst.CSTNode, with_brackets: bool = False) -> Span:
        opening, closing = getattr(node, "lpar", []), getattr(node, "rpar", [])
        first, last = (opening[0], closing[-1]) if with_brackets and opening else (node, node)
        start, end = self._ranges[first][0], self._ranges[last][1]
        columns = start.column + self._shift(start.line), end.column + self._shift(end.line)
        where = start.line, columns[0], end.line, columns[1]
        return Span(self.chunk.filename, self.chunk.cell, *where, self._rows[start.line - 1])

    def text(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def indent(self, statement: cst.CSTNode) -> str:
        """That of a statement which starts its row."""
        span = self.span(statement)
        require(not (indent := span.line[: span.column - 1]).strip())
        return indent

    def insert(self, row: int, column: int, content: str) -> Edit:
        where = Span(self.chunk.filename, self.chunk.cell, row, column, row, column, self._rows[row - 1])
        return Edit(where, content)

    def before(self, node: cst.CSTNode, content: str) -> Edit:
        span = self.span(node, with_brackets=True)
        return self.insert(span.row, span.column, content)

    def after(self, node: cst.CSTNode, content: str) -> Edit:
        span = self.span(node, with_brackets=True)
        return self.insert(span.end_row, span.end_column, content)

    def replace(self, node: cst.CSTNode, content: str) -> Edit:
        """Only within a row, so that no comment is lost."""
        span = self.span(node)
        require(span.row == span.end_row)
        return Edit(span, content)

    def above(self, statement: cst.CSTNode, *rows: str) -> Edit:
        """New rows before a statement, and before the comments that lead up to it."""
        indent, row = self.indent(statement), self.span(statement).row
        for line in reversed(getattr(statement, "leading_lines", ())):
            if not line.comment:
                break
            row -= 1
        return self.insert(row, 1, "".join(f"{indent}{each}\n" for each in rows))

    def below(self, statement: cst.CSTNode, row: str) -> Edit:
        """A new row after a statement, and after the comment that ends it."""
        last = self.span(statement).end_row
        return self.insert(last, len(self._rows[last - 1]) + 1, f"\n{self.indent(statement)}{row}")

    def reindent(self, statement: cst.CSTNode, indent: str) -> Edit:
        start = self.span(statement)
        return Edit(replace(start, column=1, end_row=start.row, end_column=start.column), indent)


@dataclass(frozen=True)
class NodeInTree:
    """A node of libcst's tree, with its parents and the code that it is in."""

    code: ParsedChunk
    node: cst.CSTNode
    parent: NodeInTree | None

    @property
    def outer(self) -> NodeInTree:
        if self.parent is None:
            raise NoSureFix
        return self.parent

    def way_out(self, *kinds: type) -> list[NodeInTree]:
        """The places around this one, up to and with the nearest of these kinds."""
        way = [self.outer]
        while not isinstance(way[-1].node, kinds):
            way.append(way[-1].outer)
        return way

    def enclosing(self, *kinds: type) -> NodeInTree:
        return self.way_out(*kinds)[-1]

    @property
    def scope(self) -> cst.CSTNode:
        return self.enclosing(cst.FunctionDef, cst.Lambda, cst.ClassDef, cst.Module).node

    def is_in(self, node: cst.CSTNode) -> bool:
        return self.node is node or (self.parent is not None and self.parent.is_in(node))

    def own_line(self) -> NodeInTree:
        """The statement that always evaluates this once, and shares its rows with no other."""
        way = self.way_out(cst.BaseStatement, cst.BaseSuite)
        require(not any(isinstance(each.node, DEFERRING) for each in way))
        require(len(expect(way[-1].node, cst.SimpleStatementLine).body) == 1)
        return way[-1]


class ParsedFile:
    """A script, or a notebook's cells. Each is parsed when it is first needed."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.code = cache(lambda chunk: ParsedChunk(chunk, self))

    def mentions(self, pattern: str) -> bool:
        """Comments and strings count too, so this serves only to withhold a fix."""
        return any(re.search(pattern, chunk.text) for chunk in self.chunks)


class Files:
    """The parsed files that fixes are proposed for, by name."""

    def __init__(self, read: Callable[[Path], Sequence[Chunk]]) -> None:
        self._file = cache(lambda name: ParsedFile(read(Path(name))))

    def at(self, site: Site) -> NodeInTree:
        span = site.span()
        file = self._file(span.filename)
        for chunk in file.chunks:
            if chunk.cell == span.cell:
                return file.code(chunk).find(span)
        raise NoSureFix
