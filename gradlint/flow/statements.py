"""Running statements. Each runner says whether control can reach the next statement."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from gradlint.flow import (
    calls,
    conditions,
    containers,
    definitions,
    expressions,
    generation,
    imports,
    in_place,
    members,
    models,
    paths,
    sharding,
    tensors,
    zero_stage,
)
from gradlint.flow.history import Stretch
from gradlint.flow.joins import join_all
from gradlint.flow.machine import Machine, OpenLoop
from gradlint.flow.marks import Futile
from gradlint.flow.state import Checkpoint
from gradlint.flow.values import (
    NEVER,
    REST,
    Cut,
    Graph,
    Items,
    Manager,
    Param,
    Seq,
    Tensor,
    Value,
    clock,
    unknown,
)
from gradlint.syntax import tree

MOST_REPEATS = 12  # of one statement, by the loops around it


def run(m: Machine, block: tree.Block) -> bool:
    for statement in block:
        m.steps += 1
        if not RUNNERS.get(type(statement), _expression)(m, statement):
            return False
    return True


def assign(m: Machine, target: tree.Node, value: Value, is_rebinding: bool = False) -> None:
    match target:
        case tree.Name():
            bind(m, target.id, value)
        case tree.Attribute():
            members.write(m, expressions.evaluate(m, target.value), target.name, value, target)
        case tree.Subscript():
            holder = expressions.evaluate(m, target.value)
            if is_rebinding and in_place.weight_owner(holder):
                return
            changed = containers.store(m, holder, expressions.evaluate(m, target.index), value, target)
            in_place.rebind(m, target.value, holder, changed)
        case tree.Sequence():
            star = next((n for n, item in enumerate(target.items) if isinstance(item, tree.Starred)), None)
            for item, part in zip(
                target.items, containers.unpack(m, value, len(target.items), star), strict=True
            ):
                assign(m, item.value if isinstance(item, tree.Starred) else item, part)


def bind(m: Machine, name: str, value: Value) -> None:
    scope = m.frame.scope
    m.state.set(scope.outer.get(name, scope).cells, name, value)


def _expression(m: Machine, node: tree.Node) -> bool:
    value = expressions.evaluate(m, node)
    if isinstance(node, tree.Call):
        zero_stage.discarded(m, value, node)
        called = getattr(node.function, "name", getattr(node.function, "id", ""))
        if isinstance(value, Manager) and isinstance(value.grad, Cut) and not m.ambient.off:
            m.record(Futile(node, m.path, "manager", called))
        elif isinstance(value, Tensor) and called == "detach":
            m.record(Futile(node, m.path, "detach"))
    return value is not NEVER


def _if(m: Machine, node: tree.If) -> bool:
    test = conditions.test(m, node.test)
    if isinstance(test, bool):
        return run(m, node.then if test else node.otherwise)

    def arm(assumptions: paths.Path, block: tree.Block, other: tree.Block) -> bool:
        m.path |= assumptions | sharding.wariness(m, block, other)
        return run(m, block)

    return m.state.fork(
        partial(arm, test.if_true, node.then, node.otherwise),
        partial(arm, test.if_false, node.otherwise, node.then),
    )


def _loop(m: Machine, node: tree.Loop) -> bool:
    """Run the body for each known item; else twice, so that what one round leaves behind is seen."""
    rounds: list[Value] = [unknown()]
    exact = False
    if node.iterable:
        iterable = expressions.evaluate(m, node.iterable)
        if isinstance(iterable, Seq) and iterable.lazy and not _leaves_early(node):
            containers.consume(m, iterable, node.iterable)
        found = containers.iterate(m, iterable)
        rounds, exact = list(found.values), found.exact
        if not exact and all(map(_is_plain_data, tensors.flattened(rounds))):
            rounds = rounds[:1]  # one batch stands for all
    if len(rounds) * m.repeats > MOST_REPEATS or m.exhausted:
        rounds, exact = [join_all(rounds)], False
    in_order = exact or len(rounds) == 1
    is_twice = not exact and len(rounds) == 1 and m.repeats < 4 and not m.exhausted
    rounds *= 1 + is_twice

    start, path, repeats, yielded = m.state.checkpoint(), m.path, m.repeats, len(m.frame.yields)
    m.repeats *= max(len(rounds), 1)
    leaving, whole = [], Stretch(node)
    for number, item in enumerate(rounds):
        if number and not in_order:
            m.state.merge(start, [{}, m.state.changes(start)])
        loop, this, marks = OpenLoop(m.state.checkpoint()), Stretch(node, loop=whole), len(m.history)
        before = m.state.changes(start)
        m.frame.loops.append(loop)
        if node.target:
            assign(m, node.target, containers.entering_loop(m, item))
        if run(m, node.body):
            loop.continues.append(m.state.changes(loop.start))
        m.frame.loops.pop()
        this.end, this.repeats = next(clock), bool(loop.continues) and not (exact and len(rounds) == 1)
        if len(m.history) > marks:
            m.history.rounds.append(this)
        leaving += [before | changes for changes in loop.breaks]
        m.state.merge(loop.start, loop.continues)
        m.path = path
        if in_order and not loop.continues:
            break
        if is_twice and not (
            number or m.history.is_eventful(marks) or _carries_over(m, start) or _collects(m, start, yielded)
        ):
            break
    whole.end = next(clock)
    m.state.merge(start, [m.state.changes(start), *leaving])
    m.path, m.repeats = path, repeats
    return True


def _carries_over(m: Machine, start: Checkpoint) -> bool:
    """Whether a round has changed a variable or an attribute that was there before it."""
    return any(isinstance(key, str) for key in m.state.overwritten(start))


def _collects(m: Machine, start: Checkpoint, yielded: int) -> bool:
    """Whether a round has made and kept what may be a module. One alone would be every item at once."""
    kept = [value for value, _ in m.frame.yields[yielded:]]
    for (cells, key), value in m.state.changes(start).items():
        if key is REST and cells.born < start.time:
            kept += value.values if isinstance(value, Items) else [value]
    return any(module.born > start.time for value in kept for module in models.modules_in(value))


def _is_plain_data(value: Value) -> bool:
    return isinstance(value, Tensor) and value.graph is Graph.NONE and not (value.node or value.cuts)


@lru_cache(maxsize=10_000)
def _leaves_early(node: tree.Loop) -> bool:
    inside = tree.descend(node.body)
    return any(isinstance(n, tree.Return) or getattr(n, "kind", "") == "break" for n in inside)


def _jump(m: Machine, node: tree.Jump) -> bool:
    if m.frame.loops and node.kind != "raise":
        loop = m.frame.loops[-1]
        (loop.breaks if node.kind == "break" else loop.continues).append(m.state.changes(loop.start))
    return False


def _return(m: Machine, node: tree.Return) -> bool:
    value = expressions.evaluate(m, node.value)
    if function := m.frame.function:
        value = generation.returned(containers.settled(m, value), node, function.node.name)
    m.frame.returns.append((m.state.changes(m.frame.start), value))
    m.last_return = node
    return False


def _with(m: Machine, node: tree.With) -> bool:
    before = m.ambient
    manager = expressions.evaluate(m, node.manager)
    entered = calls.enter(m, manager, node)
    if node.target:
        assign(m, node.target, entered)
    returns = len(m.frame.returns)
    jumps = [(listed, len(listed)) for loop in m.frame.loops[-1:] for listed in (loop.breaks, loop.continues)]
    reached = run(m, node.body)
    calls.leave(m, manager, node)
    m.ambient = before
    # A `return`, `break` or `continue` inside the block also leaves it.
    left = [changes for changes, _ in m.frame.returns[returns:]]
    for changes in left + [changes for listed, earlier in jumps for changes in listed[earlier:]]:
        changes[m.world.attrs, type(before)] = before
    return reached


def _try(m: Machine, node: tree.Try) -> bool:
    def attempt() -> bool:
        if node.handlers:  # trying one parameter at a time is a way of testing for None
            held = (value for value in m.frame.scope.cells.values() if isinstance(value, Param))
            m.path |= {(paths.Guard(value.identity, "grad"), True) for value in held}
        m.frame.tries += bool(node.handlers)
        reached = run(m, node.body)
        m.frame.tries -= bool(node.handlers)
        return reached

    def handle(block: tree.Block) -> bool:
        m.path |= {(object(), True)}
        return run(m, block)

    reached = m.state.fork(attempt, *(partial(handle, block) for block in node.handlers))
    return run(m, node.finally_) and reached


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
    bind(m, node.name, definitions.define(m, node))
    return True


RUNNERS: dict[type, Callable[[Machine, Any], bool]] = {
    tree.Assign: lambda m, node: expressions.assignment(m, node) is not NEVER,
    tree.Declare: lambda m, node: True,
    tree.If: _if,
    tree.Loop: _loop,
    tree.Jump: _jump,
    tree.Return: _return,
    tree.With: _with,
    tree.Try: _try,
    tree.Outer: _outer,
    tree.Import: _import,
    tree.FunctionDef: _definition,
    tree.ClassDef: _definition,
}
