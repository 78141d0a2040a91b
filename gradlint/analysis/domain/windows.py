"""Which slice of a sequence a value is, so that labels can be told to lie one place after their inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradlint.analysis.domain.values import Const, Obj, Tensor, Value
from gradlint.syntax import tree

WINDOW = object()  # on an unknown


def sliced(value: Value, site: tree.Subscript) -> Value:
    axes = getattr(site.index, "parts", ())
    last = axes[-1] if axes and isinstance(axes[-1], tree.Opaque) else site.index
    if isinstance(last, tree.Opaque) and last.parts:
        if isinstance(value, Tensor):
            return replace(value, window=last)
        if isinstance(value, Obj) and value.label.startswith("[?") and not value.is_module:
            value.attrs[WINDOW] = Const(last)
    return value


def window_of(value: Value | None) -> tree.Opaque | None:
    if isinstance(value, Obj):
        return getattr(value.attrs.get(WINDOW), "value", None)
    return value.window if isinstance(value, Tensor) else None


def passed_on(operands: Sequence[Value], result: Tensor) -> Tensor:
    """For an operation that only converts or stacks."""
    window = window_of(operands[0]) if operands else None
    return replace(result, window=window) if window else result
