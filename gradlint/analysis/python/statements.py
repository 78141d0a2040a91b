"""Running statements. Each runner says whether control can reach the next statement."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import NEVER, NONE, Mark, Value
from gradlint.analysis.python import (
    aliases,
    calls,
    conditions,
    containers,
    definitions,
    expressions,
    imports,
    instances,
    loops,
    managers,
    members,
    remainders,
    unwinding,
)
from gradlint.analysis.python.machine import Machine
from gradlint.syntax import tree


def run(m: Machine, block: tree.Block) -> bool:
    for statement in block:
        m.steps += 1
        if not RUNNERS.get(type(statement), _expression)(m, statement):
            return False
    return True


def assign(m: Machine, target: tree.Node, value: Value, is_rebinding: bool = False) -> None:
    match target:
        case tree.Name():
            m.bind(target.id, value)
            if target.id == m.watched:
                m.saw(target, value)
        case tree.Attribute():
            members.write(m, m.evaluate(target.value), target.name, value, target)
        case tree.Subscript():
            holder = m.evaluate(target.value)
            if is_rebinding and structure.weight_owner(holder):
                return
            changed = containers.store(m, holder, m.evaluate(target.index), value, target)
            aliases.rebind(m, target.value, holder, changed)
        case tree.Sequence():
            star = next((n for n, item in enumerate(target.items) if isinstance(item, tree.Starred)), None)
            for item, part in zip(
                target.items, containers.unpack(m, value, len(target.items), star), strict=True
            ):
                assign(m, item.value if isinstance(item, tree.Starred) else item, part)


def _expression(m: Machine, node: tree.Node) -> bool:
    value = m.evaluate(node)
    if isinstance(node, (tree.Call, tree.Compare)):
        m.libraries.discarded(m, value, node)
    return value is not NEVER


def _if(m: Machine, node: tree.If) -> bool:
    test = conditions.test(m, node.test)
    if m.is_training and remainders.is_counted_out(m, node):
        test = conditions.about(remainders.end_of_a_period())
    if m.history.has_left_zeros and (_only_raises(node.then[-1:]) or _only_raises(node.otherwise[-1:])):
        m.note_assertion(node)
    if isinstance(test, bool):
        return run(m, node.then if test else node.otherwise)
    if not m.is_in_a_try:
        if not node.otherwise and _only_raises(node.then):  # as most tests of arguments do
            return _require(m, test.if_false)
        if not node.then and _only_raises(node.otherwise):  # an assertion
            return _require(m, test.if_true)

    def arm(assumptions: paths.Path, block: tree.Block, other: tree.Block) -> bool:
        m.path = m.path.union(assumptions, m.libraries.assumed_in(m, block, other))
        return run(m, block)

    replaced = _replaced_unless_none(m, node)

    def otherwise() -> bool:
        if replaced:
            assign(m, replaced, NONE)
        return arm(test.if_false, node.otherwise, node.then)

    return m.state.fork(partial(arm, test.if_true, node.then, node.otherwise), otherwise)


def _require(m: Machine, assumed: paths.Path) -> bool:
    conditions.require(m, assumed)
    instances.learn(m, assumed)
    return True


def _replaced_unless_none(m: Machine, node: tree.If) -> tree.Node | None:
    """The `state` of `if state is not None: state = ...`. Past it, the old tensor is gone on either path."""
    match node.test:
        case tree.Not(tree.Compare("is", place, tree.Literal(None))):
            held = aliases.held_in(m, place) or NONE
            if any(getattr(each, "node", None) for each in flattened([held])):
                assignments = (each for each in tree.descend(node.then) if isinstance(each, tree.Assign))
                if any(aliases.held_in(m, each.targets[0]) is held for each in assignments):
                    return place
    return None


def _only_raises(block: tree.Block) -> bool:
    return isinstance(block[0], tree.Jump) and block[0].kind == "raise" if block else False


def _jump(m: Machine, node: tree.Jump) -> bool:
    if node.kind == "raise":
        unwinding.note_raise(m)
    elif m.frame.loops:
        loop = m.frame.loops[-1]
        (loop.breaks if node.kind == "break" else loop.continues).append(m.state.changes(loop.start))
        if node.kind == "break":
            loop.exits.append(Mark(node, m.path))
    return False


def _return(m: Machine, node: tree.Return) -> bool:
    value = m.evaluate(node.value)
    if function := m.frame.function:
        value = m.libraries.returned(m, containers.settled(m, value), node, function.node)
    calls.note_return(m, value)
    m.last_return = node
    for loop in m.frame.loops:
        loop.exits.append(Mark(node, m.path))
    return False


def _outer(m: Machine, node: tree.Outer) -> bool:
    for name in node.names:
        scope = m.frame.scope
        while scope.parent and (node.is_global or name not in scope.cells):
            scope = scope.parent
        m.frame.scope.outer[name] = scope
    return True


def _import(m: Machine, node: tree.Import) -> bool:
    imports.run(m, node)
    return True


def _definition(m: Machine, node: tree.FunctionDef | tree.ClassDef) -> bool:
    m.bind(node.name, definitions.define(m, node))
    return True


RUNNERS: dict[type, Callable[[Machine, Any], bool]] = {
    tree.Assign: lambda m, node: expressions.assignment(m, node, is_statement=True) is not NEVER,
    tree.Declare: lambda m, node: True,
    tree.If: _if,
    tree.Loop: lambda m, node: loops.run(m, node),
    tree.Jump: _jump,
    tree.Return: _return,
    tree.With: lambda m, node: managers.run_with(m, node),
    tree.Try: lambda m, node: unwinding.run_try(m, node),
    tree.Outer: _outer,
    tree.Import: _import,
    tree.FunctionDef: _definition,
    tree.ClassDef: _definition,
}
