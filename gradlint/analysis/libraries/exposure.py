"""What code out of sight is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

from gradlint.analysis.domain.marks import Exposed, HandedOver, Trainable
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.summary import ON_TENSORS, Does
from gradlint.analysis.domain.values import Graph, Obj, Param, Source, Value
from gradlint.analysis.libraries import kinds
from gradlint.analysis.python.machine import Machine
from gradlint.syntax import tree

MAY_CHANGE = ~(ON_TENSORS | Does.LAYERS | Does.EQUIP | Does.GRAD_MODE | Does.GENERATE)  # what it is given


def expose(m: Machine, values: Iterable[Value], site: tree.Node) -> bool:
    """Note that unknown code got these values, and say whether it got a model, parameters or an optimizer."""
    return _note(m, values, partial(Exposed, site, m.path))


def hand_over(m: Machine, values: Iterable[Value], site: tree.Node, does: Does) -> None:
    if does & MAY_CHANGE:
        _note(m, values, partial(HandedOver, site, m.path, does))


def _note(m: Machine, values: Iterable[Value], mark: Callable[[], Exposed]) -> bool:
    """A single weight is given to be used or initialized, which changes nothing here."""
    modules: dict[Obj, None] = {}
    others: dict[Obj, None] = {}
    for value in flattened(values):
        if isinstance(value, Param) and not value.name:
            modules[value.owner] = None
        elif isinstance(value, Obj) and (value.is_module or m.marks(value, Trainable)):
            modules[value.wraps or value] = None
        elif isinstance(value, Obj) and value.graph is Graph.UNKNOWN:
            is_given = value.source is Source.GIVEN and not value.node
            if (
                is_given
                or _may_be_an_optimizer(value)
                or kinds.is_scaler(value)
                or kinds.SCHEDULES in value.attrs
            ):
                others[value] = None
            for each in flattened(value.attrs.values(), depth=1):
                if isinstance(each, Obj) and (each.is_module or _may_be_an_optimizer(each)):
                    others[each.wraps or each] = None
    for module in modules:
        m.mark(module, mark())
    for other in others:
        m.record(mark(), other)
    return bool(modules) or any(map(_may_be_an_optimizer, others))


def _may_be_an_optimizer(value: Obj) -> bool:
    return bool(value.type and kinds.is_optimizer(value)) or kinds.USED_AS_OPTIMIZER in value.attrs
