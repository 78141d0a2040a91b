"""Changes in place. Tensors are values here, so other names for one learn of a change only by a mark."""

from __future__ import annotations

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Altered, Written
from gradlint.analysis.domain.values import Func, Graph, Node, Obj, Param, Source, Tensor, Value, options
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.syntax import tree


def write(m: Machine, name: str, target: Value, result: Value, site: tree.Node) -> None:
    is_random = facts.has_trait(name, "initializes") or _rescales_a_new_layer(m, name)
    for option in options(target):
        if owner := structure.weight_owner(option):
            is_recorded = isinstance(option, Param) and not (option.is_detached or m.ambient.off)
            is_recorded = is_recorded and not any(
                each.function and _may_be_wrapped(each.function) for each in m.frames
            )
            is_member = isinstance(option, Param) and not option.name
            m.record(Written(site, m.path, is_random, is_recorded, m.ambient.read_only, is_member), owner)
        elif isinstance(option, (Tensor, Obj)) and option.node:
            changed = result.node if isinstance(result, Tensor) else None
            m.record(Altered(site, m.path, option.node, "write", m.ambient.off, changed))
        elif (
            isinstance(option, Obj)
            and _is_an_argument(option)
            and getattr(result, "graph", None) is Graph.LIVE
        ):
            m.record(Altered(site, m.path, Node("given", site=site, source=option), "write", m.ambient.off))


def _is_an_argument(value: Obj) -> bool:
    return value.source is Source.GIVEN and not (value.parent or value.is_module)


def _rescales_a_new_layer(m: Machine, name: str) -> bool:
    """As a constructor's `weight.data.mul_(0.1)`, which leaves the values random."""
    is_scaling = facts.of_operation(name.removesuffix("_")) == "scale"
    return is_scaling and any(each.function and each.function.node.name == "__init__" for each in m.frames)


def _may_be_wrapped(function: Func) -> bool:
    """By a decorator or a base class that is not known, and that may switch gradients off."""
    cls = function.owner
    has_an_unknown_base = cls is not None and cls.is_foreign and not facts.for_call(cls.type)
    return has_an_unknown_base or len(function.node.decorators) > len(function.managers) + bool(function.kind)
