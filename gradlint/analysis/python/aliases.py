"""A tensor is a value here, so a change in place is an assignment to the names that hold it."""

from __future__ import annotations

from gradlint.analysis.domain.marks import Revived
from gradlint.analysis.domain.structure import carried
from gradlint.analysis.domain.values import Graph, Obj, Scope, Tensor, Value, options
from gradlint.analysis.python.machine import Frame, Machine
from gradlint.syntax import tree


def held_in(m: Machine, place: tree.Node) -> Value | None:
    """The value of a variable or of its attribute, if no code must run to read it."""
    if isinstance(place, tree.Name):
        return m.frame.scope.look_up(place.id)
    if isinstance(place, tree.Attribute) and isinstance(holder := held_in(m, place.value), Obj):
        return holder.attrs.get(place.name) or holder.parts.get(place.name)
    return None


def rebind(m: Machine, place: tree.Node, old: Value, new: Value) -> None:
    """A change in place is an assignment to whatever held the tensor."""
    if new is old:
        return
    has_graph = isinstance(new, Tensor) and new.graph is not Graph.NONE
    if has_graph and (cuts := tuple(cut for tensor in carried([old]) for cut in tensor.cuts)):
        m.mark(m.world, Revived(place, m.path, cuts))
    if isinstance(place, tree.Name):
        scope: Scope | None = m.frame.scope
        while scope and place.id not in scope.cells:
            scope = scope.parent
        m.state.set((scope or m.frame.scope).cells, place.id, new)
        first, last = m.frame.changed.get(place.id, (old, old))
        if last is old:
            m.frame.changed[place.id] = first, new
    elif isinstance(place, tree.Subscript) or (isinstance(place, tree.Attribute) and place.name != "data"):
        m.assign(place, new, is_rebinding=True)


def pass_back(m: Machine, callee: Frame, call: tree.Node) -> None:
    """What a function has changed in place is changed under the caller's name for it too."""
    if not (callee.changed and callee.function and isinstance(call, tree.Call)):
        return
    parameters = callee.function.node.parameters[bool(callee.function.receiver) :]
    for parameter, place in zip(parameters, call.positional, strict=False):
        if parameter.name in callee.changed and isinstance(place, tree.Name):
            old, new = callee.changed[parameter.name]
            if m.frame.scope.look_up(place.id) is old and new in options(callee.scope.cells[parameter.name]):
                rebind(m, place, old, callee.scope.cells[parameter.name])
