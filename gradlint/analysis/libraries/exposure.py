"""What code out of sight is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from gradlint.analysis.domain.marks import Exposed, HandedOver, Trainable
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.summary import ON_TENSORS, Does
from gradlint.analysis.domain.values import Graph, Obj, Param, Source, Value, options
from gradlint.analysis.libraries import kinds
from gradlint.analysis.python.machine import Machine
from gradlint.syntax import tree


def expose(m: Machine, values: Iterable[Value], site: tree.Node) -> bool:
    """Note that unknown code got these values, and say whether a module or parameter was among them."""
    return _note(m, values, partial(Exposed, site, m.path))


def hand_over(m: Machine, values: Iterable[Value], site: tree.Node, does: Does) -> None:
    if does & ~(ON_TENSORS | Does.LAYERS | Does.GRAD_MODE | Does.GENERATE):
        _note(m, values, partial(HandedOver, site, m.path, does))


def _note(m: Machine, values: Iterable[Value], mark: Callable[[], Exposed]) -> bool:
    reached = []
    for value in flattened(values):
        if isinstance(value, Param):
            reached.append(value.owner)
        elif isinstance(value, Obj) and (value.is_module or m.marks(value, Trainable)):
            reached.append(value.wraps or value)
        elif isinstance(value, Obj):
            held = [each for inner in value.attrs.values() for each in options(inner)] if value.attrs else ()
            for each in (value, *held):
                if isinstance(each, Obj) and (
                    each.is_module
                    or (each.type and kinds.is_optimizer(each))
                    or "step" in each.parts
                    or (each is value and each.source is Source.GIVEN and each.graph is Graph.UNKNOWN)
                ):
                    m.record(mark(), each.wraps or each)
    for module in dict.fromkeys(reached):
        m.mark(module, mark())
    return bool(reached)
