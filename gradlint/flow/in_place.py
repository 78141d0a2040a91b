"""Changes in place. Tensors are values here, so other names for one learn of a change only by a mark."""

from __future__ import annotations

from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.flow import expressions, generation, statements, tensors
from gradlint.flow.effects import Call, effect
from gradlint.flow.machine import Frame, Machine
from gradlint.flow.marks import Altered, Written
from gradlint.flow.values import Either, Graph, Obj, Param, Scope, Tensor, Value, options
from gradlint.syntax import tree


def is_changeable(value: Value) -> bool:
    """Whether a value may be a tensor whose graph an in-place operation would change."""
    if isinstance(value, Either):
        return any(map(is_changeable, value.options))
    return isinstance(value, Tensor) or (isinstance(value, Obj) and value.graph is not Graph.UNKNOWN)


def rebind(m: Machine, place: tree.Node, old: Value, new: Value) -> None:
    """A change in place is an assignment to whatever held the tensor."""
    if new is old:
        return
    if isinstance(new, Tensor) and new.graph is not Graph.NONE:
        generation.changed_in_place(m, old, place)
    if isinstance(place, tree.Name):
        scope: Scope | None = m.frame.scope
        while scope and place.id not in scope.cells:
            scope = scope.parent
        m.state.set((scope or m.frame.scope).cells, place.id, new)
        first, last = m.frame.changed.get(place.id, (old, old))
        if last is old:
            m.frame.changed[place.id] = first, new
    elif isinstance(place, tree.Subscript) or (isinstance(place, tree.Attribute) and place.name != "data"):
        statements.assign(m, place, new, is_rebinding=True)


def pass_back(m: Machine, callee: Frame, call: tree.Node) -> None:
    """What a function has changed in place is changed under the caller's name for it too."""
    if not (callee.changed and callee.function and isinstance(call, tree.Call)):
        return
    parameters = callee.function.node.parameters[bool(callee.function.receiver) :]
    for parameter, place in zip(parameters, call.positional, strict=False):
        if parameter.name in callee.changed and isinstance(place, tree.Name):
            old, new = callee.changed[parameter.name]
            if expressions.look_up(m, place.id) is old and new in options(callee.scope.cells[parameter.name]):
                rebind(m, place, old, callee.scope.cells[parameter.name])


def write(m: Machine, name: str, target: Value, result: Value, site: tree.Node) -> None:
    is_random = facts.has_trait(name, "initializes")
    for option in options(target):
        if owner := weight_owner(option):
            is_recorded = isinstance(option, Param) and not (option.is_detached or m.ambient.off)
            is_member = isinstance(option, Param) and not option.name
            m.record(Written(site, m.path, is_random, is_recorded, m.ambient.read_only, is_member), owner)
        elif isinstance(option, (Tensor, Obj)) and option.node:
            changed = result.node if isinstance(result, Tensor) else None
            m.record(Altered(site, m.path, option.node, "write", m.ambient.off, changed))


def weight_owner(value: Value) -> Obj | None:
    """The module of a weight, of its `.data`, or of a slice of that."""
    if isinstance(value, Param):
        return value.owner
    node = value.node if isinstance(value, Tensor) else None
    while node and (node.name in ("index", "data", "detach") or node.name.endswith("_")) and node.inputs:
        if node.cut and node.cut.kind not in (CutKind.DETACH, CutKind.NO_GRAD):
            return None
        node = node.inputs[0]
    return node.source if node and node.effect == "weight" else None


@effect("initialize-weight")
def _initialize_weight(m: Machine, call: Call) -> Value:
    target = call.args.values[0] if call.args.values else Obj()
    tensors.of(m, target, call.site)
    for owner in filter(None, map(weight_owner, options(target))):
        m.record(Written(call.site, m.path, True, False, m.ambient.read_only), owner)
    return target
