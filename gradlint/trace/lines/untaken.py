"""Branches that the deep tier did not see taken, and that may explain what went wrong long after it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from gradlint.core.finding import Span
from gradlint.trace.lines.frames import Frames
from gradlint.trace.lines.written import FramePosition

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def ways_to_the_loss(
    frames: Frames, functions: Iterable[CodeType], is_wanted: Callable[[str], bool]
) -> list[Span]:
    """The lines with a wanted method or attribute whose value goes on to `backward`, or is returned."""
    found = []
    for code in functions:
        for value in _feeding(list(_statements(code))):
            uses = (each for each in ast.walk(value) if isinstance(each, ast.Attribute))
            found += [frames.line(code, each.end_lineno) for each in uses if is_wanted(each.attr)]
    return list(dict.fromkeys(found))


def _statements(code: CodeType) -> Iterator[ast.AST]:
    file = FramePosition(code, 0, 0).file
    functions = (each for each in ast.walk(file) if isinstance(each, FUNCTIONS) and each.name == code.co_name)
    own = (each for each in functions if each.lineno >= code.co_firstlineno)
    scope = file if code.co_name == "<module>" else min(own, key=lambda each: each.lineno, default=None)
    pending = list(ast.iter_child_nodes(scope)) if scope else []
    while pending:
        if not isinstance(node := pending.pop(), (*FUNCTIONS, ast.expr)):
            yield node
            pending += ast.iter_child_nodes(node)


def _feeding(statements: list[ast.AST]) -> list[ast.expr]:
    """A function that calls `backward` returns only what it logs."""
    calls = [each.value for each in statements if isinstance(each, ast.Expr) and "backward" in _words(each)]
    values = calls or [each.value for each in statements if isinstance(each, ast.Return) and each.value]
    waiting = [each for each in statements if isinstance(each, ast.Assign | ast.AugAssign)]
    for value in values:
        names = {ast.unparse(each) for each in ast.walk(value) if isinstance(each, ast.Name | ast.Attribute)}
        setting = [each for each in waiting if not names.isdisjoint(_targets(each))]
        waiting = [each for each in waiting if each not in setting]
        values += [each.value for each in setting]
    return values


def _targets(statement: ast.Assign | ast.AugAssign) -> list[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [ast.unparse(each) for target in targets for each in getattr(target, "elts", [target])]


def _words(node: ast.AST) -> set[str]:
    return {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
