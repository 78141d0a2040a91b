"""`for` and `while`.

A loop runs once for each known item. If the items are unknown it runs once, and a second time if the first
did anything to a model, changed a variable, or collected a new module.
"""

from __future__ import annotations

from functools import partial

from gradlint.analysis.domain import ambients, structure
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.joins import join_all, sequence
from gradlint.analysis.domain.marks import Action, Exposed, Listed, Unresolved
from gradlint.analysis.domain.state import Changes, Checkpoint
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    REST,
    Ambient,
    Const,
    Func,
    Graph,
    Items,
    Obj,
    Partial,
    Pending,
    Reader,
    Seq,
    Tensor,
    Value,
    clock,
    data,
    unknown,
)
from gradlint.analysis.python import containers, generators
from gradlint.analysis.python.machine import Arguments, Machine, OpenLoop
from gradlint.syntax import tree
from gradlint.syntax.remembering import remembered

MOST_REPEATS = 12  # of one statement, by the loops around it
SETS_TRAINABLE = frozenset({"requires_grad", "requires_grad_"})
MEMBERS = ("parameters", "children", "modules")


def run(m: Machine, node: tree.Loop, iterable: Value | None = None) -> bool:
    """A generator expression has evaluated its iterable beforehand."""

    def body(item: Value) -> bool:
        if node.target:
            m.assign(node.target, item)
        if _freezes_until(node):
            m.path |= {(data(), True)}  # the loop has not been left before this item
        return m.run(node.body)

    _forget_flags(m, node)
    if node.iterable:
        iterable = iterable or m.deferred(node.iterable)
        over(m, iterable, body, node, None if _leaves_early(node) else node.iterable)
    else:
        _rounds(m, None, body, node)
    return True


def _forget_flags(m: Machine, loop: tree.Loop) -> None:
    """A variable that the loop sets both ways may have either value when a round begins."""
    cells = m.frame.scope.cells
    for name in _flags(loop) if m.is_training else ():
        if isinstance(cells.get(name), Const):
            m.bind(name, data())


@remembered(10_000)
def _flags(loop: tree.Loop) -> list[str]:
    settings = {
        (target.id, each.value.value)
        for each in tree.descend(loop.body)
        if isinstance(each, tree.Assign) and isinstance(each.value, tree.Literal)
        for target in each.targets
        if isinstance(target, tree.Name)
    }
    return sorted(name for name, value in settings if value is True and (name, False) in settings)


def over(m: Machine, iterable: Value, body: Reader, site: tree.Node, spends: tree.Node | None = None) -> None:
    """`spends` is the place of an iterable that is read to its end."""
    source = iterable
    if isinstance(iterable, Obj) and (code := generators.code_of_member(iterable, "__iter__")):
        source = generators.of_call(code, partial(m.method, iterable, "__iter__"), Arguments(site))
    if isinstance(source, Pending) and REST not in source.cells:
        takes_turns = generators.yields_once(source.code) or generators.takes_part_in_training(m, source)
        if takes_turns and _in_turns(m, source, body):
            return
    generators.forced(m, source)
    iterable = generators.forced(m, iterable)
    generators.note_reading(m, iterable)
    if spends and isinstance(iterable, Seq):
        containers.consume(m, iterable, spends)
    _rounds(m, iterable, body, site)


def _in_turns(m: Machine, source: Pending, body: Reader) -> bool:
    """Run the body at each `yield`, in the rounds of the generator's own loops. False if none came."""
    start, path, ambient, returns = m.state.checkpoint(), m.path, m.ambient, len(m.frame.returns)
    leaving: list[Changes] = []
    items: list[Value] = []

    def turn(item: Value) -> bool:
        items.append(item)
        loop, before = OpenLoop(m.state.checkpoint()), m.state.changes(start)
        m.frame.loops.append(loop)
        if body(containers.entering_loop(m, item)):
            loop.continues.append(m.state.changes(loop.start))
        m.frame.loops.pop()
        leaving.extend(before | changes for changes in loop.breaks)
        m.state.merge(loop.start, loop.continues)
        return bool(loop.continues)

    m.state.set(source.cells, REST, sequence([], exact=False))
    source.run_in_turns(generators.in_frames(m, turn))
    # A generator that is dropped leaves its `with` blocks.
    for changes in leaving + m.frame.returns[returns:]:
        inside = changes.get((m.world.attrs, Ambient), ambient)
        assert isinstance(inside, Ambient)
        changes[m.world.attrs, Ambient] = ambients.resumed(ambient, inside)
    m.state.merge(start, [m.state.changes(start), *leaving])
    m.path = path
    return bool(items)


def _rounds(m: Machine, iterable: Value | None, body: Reader, site: tree.Node) -> None:
    """Run the body for each known item; else twice, so that what one round leaves behind is seen."""
    found = containers.iterate(m, iterable) if iterable else Items((unknown(),), exact=False)
    rounds, exact = list(found.values), found.exact
    if not exact and all(map(_is_plain_data, flattened(rounds))):
        rounds = rounds[:1]  # one batch stands for all
    if len(rounds) * m.repeats > MOST_REPEATS or m.exhausted:
        rounds, exact = [_any_of(rounds)], False
    # Functions that are called one after another are phases, not rounds.
    is_schedule = exact and all(isinstance(each, (Func, Partial)) for each in rounds)
    in_order = exact or len(rounds) == 1
    is_twice = not exact and len(rounds) == 1 and m.repeats < 4 and m.is_training and not m.exhausted
    rounds *= 1 + is_twice

    start, path, repeats, yielded = m.state.checkpoint(), m.path, m.repeats, len(m.frame.yields)
    m.repeats *= max(len(rounds), 1)
    leaving, whole, can_end = [], Stretch(site), True
    for number, item in enumerate(rounds):
        if number and not in_order:
            m.state.merge(start, [{}, m.state.changes(start)])
        if number and not exact:
            containers.renew(m, item)
        loop, this, marks = OpenLoop(m.state.checkpoint()), Stretch(site, loop=whole), len(m.history)
        before, this.item, this.exits = m.state.changes(start), item, loop.exits
        m.frame.loops.append(loop)
        if isinstance(iterable, Seq) and not iterable.items.values:  # only if it was filled out of sight
            m.path |= {(iterable, True)}
        if body(containers.entering_loop(m, item)):
            loop.continues.append(m.state.changes(loop.start))
        m.frame.loops.pop()
        this.end, this.repeats = next(clock), bool(loop.continues) and not (exact and len(rounds) == 1)
        if len(m.history) > marks and not (is_schedule or (exact and _is_part_of_a_step(m, marks))):
            m.history.add_round(this)
        leaving += [before | changes for changes in loop.breaks]
        m.state.merge(loop.start, loop.continues)
        m.path = path
        if in_order and not loop.continues:
            can_end = not (leaving and (exact or iterable is None))
            break
        if is_twice and not (
            number or m.history.is_eventful(marks) or _carries_over(m, start) or _collects(m, start, yielded)
        ):
            break
    whole.end = next(clock)
    m.state.merge(start, [m.state.changes(start)] * can_end + leaving)
    m.path, m.repeats = path, repeats


@remembered(10_000)
def _leaves_early(node: tree.Loop) -> bool:
    inside = tree.descend(node.body)
    return any(isinstance(n, tree.Return) or getattr(n, "kind", "") == "break" for n in inside)


@remembered(10_000)
def _freezes_until(node: tree.Loop) -> bool:
    """Whether it goes through a model's parameters or parts to set `requires_grad`, and may stop halfway."""
    if not (node.iterable and tree.mentions(SETS_TRAINABLE, node.body) and _leaves_early(node)):
        return False
    return any(getattr(each, "called", "").endswith(MEMBERS) for each in tree.descend([node.iterable]))


def _is_part_of_a_step(m: Machine, since: int) -> bool:
    """Whether a round has only cleared, clipped or stepped, as in a loop over several optimizers."""
    kinds = m.history.kinds(since) - {Listed, Exposed, Unresolved}
    return bool(kinds) and all(issubclass(each, Action) for each in kinds)


def _carries_over(m: Machine, start: Checkpoint) -> bool:
    """Whether a round has changed a variable or an attribute that was there before it."""
    return any(isinstance(key, str) for key in m.state.overwritten(start))


def _collects(m: Machine, start: Checkpoint, yielded: int) -> bool:
    """Whether a round has made and kept what may be a module. One alone would be every item at once."""
    kept = [value for value, _ in m.frame.yields[yielded:]]
    for (cells, key), value in m.state.changes(start).items():
        if key is REST and cells.born < start.time:
            kept += value.values if isinstance(value, Items) else [value]
    return any(module.born > start.time for value in kept for module in structure.modules_in(value))


def _is_plain_data(value: Value) -> bool:
    return isinstance(value, Tensor) and value.graph is Graph.NONE and not (value.node or value.cuts)


def _any_of(rounds: list[Value]) -> Value:
    """Of tuples that are alike, each place is joined by itself."""
    tuples = [each.items.values for each in rounds if isinstance(each, Seq) and each.items.exact]
    if len(tuples) == len(rounds) > 1 and len({*map(len, tuples)}) == 1:
        return sequence(map(join_all, zip(*tuples, strict=True)))
    return join_all(rounds)
