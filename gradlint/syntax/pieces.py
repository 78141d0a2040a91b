"""A chunk, parsed piece by piece: top-level statements without their functions' insides, or one inside."""

from __future__ import annotations

from functools import partial

from gradlint.sources.documents import Chunk
from gradlint.syntax import tree
from gradlint.syntax.outline import Function, Mentions, Outline, Position, Statement, outline
from gradlint.syntax.places import Places

HOLDER = "if 1:"  # stands above a body, which so keeps its indents


def outline_by_libcst(chunk: Chunk) -> Outline:
    """For syntax that is newer than the running Python's. Raises `Refusal`.

    If that cannot be blanked out, all of the text is one statement.
    """
    from gradlint.syntax import newer, parsing

    words = parsing.words(chunk.python)
    return outline(newer.blanked(chunk.python)) or Outline(
        [Statement((1, len(chunk.python_rows)), "whole", words, [], Mentions(words, [], [], []), [], {}, {})],
        {},
    )


def top_level(chunk: Chunk, statements: list[Statement]) -> tree.Block:
    """Each function's body, and as a rule its parameters, are left out and parsed when first read."""
    functions = sorted(
        (each for statement in statements for each in statement.functions), key=lambda f: f.start
    )
    rows = {
        n: chunk.python_rows[n - 1]
        for first, last in (s.rows for s in statements)
        for n in range(first, last + 1)
    }
    ends = {}
    for function in functions:
        first, last = function.head or function.start[0], function.end[0]
        head = _bare_head(chunk, function) if function.head else _before(chunk, function.start)
        rows[first] = f"{head}pass"
        ends[first] = last, len(_before(chunk, function.end))
        for row in range(first + 1, last + 1):
            del rows[row]
    bodies = [tree.Body(each, partial(_rest, chunk, each)) for each in functions]
    return _lowered(Places(chunk, "\n".join(rows.values()), [*rows], ends), bodies)


def _bare_head(chunk: Chunk, function: Function) -> str:
    row = chunk.python_rows[function.head - 1]
    return f"{row.removesuffix(row.lstrip())}def {function.name.rpartition('.')[2]}(): "


def _rest(chunk: Chunk, function: Function) -> tuple[list[tree.Parameter] | None, tree.Block]:
    """Its parameters, if they were left out too, and its body."""
    if not function.head:
        return None, _body(chunk, function)
    numbers = [*range(function.head, function.end[0] + 1)]
    rows = chunk.python_rows[function.head - 1 : function.end[0]]
    if rows[0].lstrip("\f")[0] in " \t":
        rows, numbers = [HOLDER, *rows], [function.head, *numbers]
    (found,) = _lowered(Places(chunk, "\n".join(rows), numbers, function=function.name), [])
    (whole,) = found.then if isinstance(found, tree.If) else [found]
    assert isinstance(whole, tree.FunctionDef)
    return whole.parameters, whole.body


def _body(chunk: Chunk, function: Function) -> tree.Block:
    first, last, header = function.start[0], function.end[0], _before(chunk, function.start)
    rows = [HOLDER, *chunk.python_rows[first - 1 : last]]
    if header.strip():  # the body starts on the row of the `def`
        rows[1] = " " * len(header) + rows[1][len(header) :]
    (holder,) = _lowered(
        Places(chunk, "\n".join(rows), [first, *range(first, last + 1)], function=function.name), []
    )
    assert isinstance(holder, tree.If)
    return holder.then


def _before(chunk: Chunk, position: Position) -> str:
    row, column = position
    return chunk.python_rows[row - 1].encode(errors="surrogatepass")[:column].decode(errors="surrogatepass")


def _lowered(places: Places, bodies: list[tree.Body]) -> tree.Block:
    from gradlint.syntax import parsing  # libcst takes a while to import, and a cached run needs none

    return parsing.lowered(places.text, places, bodies)
