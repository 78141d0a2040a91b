"""Finds one term's own text in the source of a sum."""

from __future__ import annotations

import ast

from gradlint.core.finding import Span
from gradlint.trace.lines.frames import Frames, Position, narrowed, position_of
from gradlint.trace.lines.written import FramePosition

OF_TWO = ("add", "add_", "sub", "sub_", "subtract")
OF_A_LIST = ("sum", "stack", "hstack", "cat", "concat")


def operand_of(frames: Frames, whole: Span, side: tuple[int, int] | None, cut: Span) -> Span:
    """The operand that is cut, or the whole sum where the source does not settle it.

    `side` is its place among the tensors that were added, and their number. A Python number has none.
    """
    found = frames.instruction_of(whole)
    if found is None or (position := position_of(*found)) is None:
        return whole
    code, instruction = found
    nodes = (
        node
        for node in ast.walk(FramePosition(code, position.row, instruction).file)
        if isinstance(node, ast.BinOp | ast.AugAssign | ast.Call)
        and (node.lineno, node.end_lineno, node.col_offset, node.end_col_offset) == position
    )
    operands = next(map(_operands, nodes), [])
    spans = [_span(frames, code.co_filename, each) for each in operands]
    if side and side[1] == len(spans):
        return spans[side[0]]
    fed = [span for node, span in zip(operands, spans, strict=True) if _holds(span, cut) or _reads(node, cut)]
    return fed[0] if len(fed) == 1 else whole


def _operands(node: ast.BinOp | ast.AugAssign | ast.Call) -> list[ast.expr]:
    if not isinstance(node, ast.Call) and not isinstance(node.op, ast.Add | ast.Sub):
        return []
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.AugAssign):
        return [node.target, node.value]
    function, operands = node.func, node.args
    name = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
    if name in OF_A_LIST and operands and isinstance(operands[0], ast.List | ast.Tuple):
        operands = operands[0].elts
    elif name not in OF_TWO:
        return []
    elif isinstance(function, ast.Attribute) and len(operands) == 1:
        operands = [function.value, *operands]
    return [] if any(isinstance(each, ast.Starred) for each in operands) else operands


def _reads(operand: ast.expr, cut: Span) -> bool:
    """Whether it reads the variable that the cut's line sets."""
    target = cut.line[: cut.column - 1].partition("=")[0].strip()
    return any(isinstance(node, ast.Name) and node.id == target for node in ast.walk(operand))


def _holds(outer: Span, inner: Span) -> bool:
    return outer.shares_a_row(inner) and outer.column <= inner.column and inner.end_column <= outer.end_column


def _span(frames: Frames, filename: str, node: ast.expr) -> Span:
    """As much of it as is on its first row."""
    row, whole = node.lineno, frames.line_of(filename, node.lineno)
    end = node.end_col_offset if node.end_lineno == row else None
    return narrowed(whole, row, Position(row, row, node.col_offset, end or len(whole.line.rstrip().encode())))
