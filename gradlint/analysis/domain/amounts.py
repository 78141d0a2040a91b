"""What a number is made of, so that a count of epochs is known under any name, and after arithmetic."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.values import Const, Graph, Obj, Tensor, Value, data

LENGTH = "#"  # the label of what `len` gives
STOP = object()  # on a range
SUMS, PRODUCTS, QUOTIENTS = ("add", "sub"), ("mul",), ("div", "floor_divide")


def factors(value: Value) -> tuple[Value, ...]:
    """The constants and unknowns that it grows with."""
    return (value.factors or (data(),)) if isinstance(value, Tensor) else (value,)


def derived(operation: str, operands: list[Value], result: Value, ends_in_a_literal: bool) -> Value:
    """A constant that only shifts a number, or a literal that shrinks it, is no factor of it."""
    if type(result) is not Tensor or operation not in (*SUMS, *PRODUCTS, *QUOTIENTS):
        return result
    left, right = operands
    if operation == "div" and result.node:
        result.node.divisor = factors(right)
    if result.graph is Graph.LIVE or result.scalar:
        return result
    if operation in QUOTIENTS and _is_a_length(right) and any(map(_is_a_length, factors(left))):
        kept = [each for each in factors(left) if not _is_a_length(each)]  # steps, back in epochs
    elif operation in PRODUCTS:
        kept = [each for each in operands if not _is_a_share(each)]
    else:
        is_dropped = isinstance(right, Const) and (operation in SUMS or ends_in_a_literal)
        kept = [left] if is_dropped else operands
    return replace(result, factors=tuple(each for operand in kept for each in factors(operand))[:8])


def _is_a_length(value: Value) -> bool:
    return isinstance(value, Obj) and value.label == LENGTH


def _is_a_share(value: Value) -> bool:
    return isinstance(value, Const) and isinstance(value.value, int | float) and value.value <= 1


def rounded(value: Value, result: Value) -> Value:
    return replace(result, factors=factors(value)) if isinstance(result, Tensor) else result


def length() -> Obj:
    return Obj(graph=Graph.NONE, label=LENGTH)


def counting_to(stop: Value) -> Obj:
    counted = data()
    counted.attrs[STOP] = stop
    return counted


def stop_of(item: Value | None) -> tuple[Value, ...]:
    """The factors of the end of the range that it is an item of; none if it is no such item."""
    stop = item.parent.attrs.get(STOP) if isinstance(item, Obj) and item.parent else None
    return factors(stop) if stop else ()
