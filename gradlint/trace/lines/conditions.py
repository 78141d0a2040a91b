"""Whether the source makes a line run at a chosen time, as `if epoch == 2:` does."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache

from gradlint.trace.lines.written import FramePosition

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
ORDERS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)


@lru_cache(maxsize=64)
def is_scheduled(place: FramePosition, work: int | None) -> bool:
    """`work` is the row, in the same function, that the program went on to."""
    items: set[str] = set()  # the variables of loops that end before that row
    rounds: set[str] = set()  # and of those that it is in
    for node in _around(place.file, place.row):
        if isinstance(node, ast.For):
            (rounds if _covers(node, work) else items).update(_names(node.target))
        for test, start in _tests(node, place.row):
            is_shared = work is not None and start <= work and _covers(node, work)
            is_periodic = any(isinstance(each, ast.Mod) for each in ast.walk(test))
            is_timed = _names(test) & rounds or (_is_threshold(test) and not _names(test) <= items)
            # Others that the work is under too, or that pick the layers, say nothing about the time.
            if not is_periodic and (is_timed or not (is_shared or _names(test) & items)):
                return True
    return False


@lru_cache(maxsize=64)
def loops_around(place: FramePosition) -> int:
    return sum(isinstance(node, ast.For | ast.While) for node in _around(place.file, place.row))


def _around(file: ast.Module, row: int) -> list[ast.AST]:
    """What holds the row, from its function inwards."""
    nodes: list[ast.AST] = [file, *(node for node in ast.walk(file) if _covers(node, row))]
    return nodes[max((n for n, node in enumerate(nodes) if isinstance(node, SCOPES)), default=0) :]


def _tests(node: ast.AST, row: int) -> Iterator[tuple[ast.expr, int]]:
    """The tests by which a node decides whether the row runs, each with its own row."""
    if isinstance(node, ast.If | ast.IfExp):
        yield node.test, node.lineno
    elif isinstance(node, ast.Match):
        yield node.subject, node.lineno
    for each in ast.iter_child_nodes(node):
        if (
            isinstance(each, ast.If)
            and each.lineno < row
            and isinstance(each.body[-1], ast.Return | ast.Continue)
        ):
            yield each.test, each.lineno


def _is_threshold(test: ast.expr) -> bool:
    """Whether it compares numbers. A test for zero is more often about a rank or a length."""
    for node in ast.walk(test):
        if isinstance(node, ast.Compare):
            constants = [
                each.value for each in (node.left, *node.comparators) if isinstance(each, ast.Constant)
            ]
            is_equality = isinstance(node.ops[0], ast.Eq | ast.NotEq) and all(constants)
            is_numeric = all(isinstance(each, int | float) for each in constants)
            if is_numeric and (is_equality or isinstance(node.ops[0], ORDERS)):
                return True
    return False


def _covers(node: ast.AST, row: int | None) -> bool:
    return row is not None and getattr(node, "lineno", row + 1) <= row <= getattr(node, "end_lineno", 0)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
