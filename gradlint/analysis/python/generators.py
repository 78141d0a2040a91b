"""Generators, and `map`, run only when they are read.

Most only make data, and are run whole, to a list. One that takes part in training runs in turns with the
loop or the `with` block that reads it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gradlint.analysis.domain import ambients
from gradlint.analysis.domain.joins import join_all, sequence
from gradlint.analysis.domain.marks import Action, Called, Differentiation, Trainable
from gradlint.analysis.domain.state import Checkpoint
from gradlint.analysis.domain.values import (
    REST,
    Ambient,
    Class,
    Either,
    Func,
    Manager,
    Namespace,
    Obj,
    Pending,
    RanEarly,
    Reader,
    Seq,
    Tensor,
    Value,
    unknown,
)
from gradlint.analysis.python import unwinding
from gradlint.analysis.python.machine import Arguments, Frame, Machine
from gradlint.syntax import tree
from gradlint.syntax.remembering import remembered


def code_of(callee: Value | None) -> tree.FunctionDef | None:
    """None unless it is a generator function, or a module whose `forward` is one."""
    if isinstance(callee, Obj) and callee.is_module:
        return code_of_member(callee.wraps or callee, "forward")
    if isinstance(callee, Func) and callee.node.is_generator and callee.kind != "property":
        return callee.node
    return None


def code_of_member(holder: Value, name: str) -> tree.FunctionDef | None:
    if isinstance(holder, Namespace):
        return code_of(holder.scope.cells.get(name))
    cls = holder.cls if isinstance(holder, Obj) and name not in holder.attrs else holder
    classes = (cls, *cls.ancestors) if isinstance(cls, Class) else ()
    return code_of(next((each.cells[name] for each in classes if name in each.cells), None))


def of_call(code: tree.FunctionDef, call: Callable[[Arguments], Value], args: Arguments) -> Pending:
    return Pending(lambda: call(args), lambda reader: call(replace(args, reader=reader)), code)


def forced(m: Machine, value: Value) -> Value:
    """What a pending value comes to. It runs only the first time."""
    if type(value) is Either and Pending in map(type, value.options):
        return m.either(*(partial(forced, m, each) for each in value.options))
    if type(value) is not Pending:
        return value
    if REST not in value.cells:
        m.state.set(value.cells, REST, unknown())  # for a generator that names itself
        m.state.set(value.cells, REST, value.run_whole())
    return value.cells[REST]


def takes_part_in_training(m: Machine, pending: Pending) -> bool:
    if m.exhausted or REST in pending.cells:
        return False
    if pending.code and depends_on_time(pending.code):
        return True
    ambient = m.ambient
    with m.rehearsing():
        start = m.state.checkpoint()
        made = pending.run_whole()
        early = made.ran_early if isinstance(made, (Seq, Manager)) else RanEarly.NOTHING
        return bool(early or _done(m, start, 0, ambient)) or Called in m.history.kinds(0)


def _done(m: Machine, start: Checkpoint, length: int, ambient: Ambient) -> RanEarly:
    """What the code around would notice, of all that has happened since the history had this length."""
    kinds = m.history.kinds(length)
    stored = (value for (cells, _), value in m.state.changes(start).items() if cells.born < start.time)
    if (
        m.ambient.off != ambient.off
        or any(issubclass(kind, (Differentiation, Trainable)) for kind in kinds)
        or any(isinstance(v, Manager) or (isinstance(v, (Tensor, Obj)) and v.node) for v in stored)
    ):
        return RanEarly.ANYTHING
    return RanEarly.ACTIONS if any(issubclass(kind, Action) for kind in kinds) else RanEarly.NOTHING


def note_reading(m: Machine, source: Value) -> None:
    """It is read item by item. If it has been run whole, the history's order is not the program's."""
    if isinstance(source, Seq) or (isinstance(source, Manager) and source.ran_early is RanEarly.ANYTHING):
        m.history.ran_early = max(
            m.history.ran_early, source.ran_early
        )  # a manager's actions are put in their place


def in_frames(m: Machine, reader: Reader) -> Reader:
    """The reader's code runs among the present calls, not among the generator's."""
    frames: list[Frame] = list(m.frames)

    def read(item: Value) -> bool:
        inner, m.frames = m.frames, list(frames)
        try:
            return reader(item)
        finally:
            m.frames = inner

    return read


def around(m: Machine, manager: Pending, body: Reader) -> bool:
    """Run a block at the `yield` of a generator that is a context manager."""
    exits, entered = unwinding.Exits(m), []

    def read(value: Value) -> bool:
        entered.append(value)
        return exits.run(partial(body, value))

    manager.run_in_turns(in_frames(m, read))
    return exits.finish() if entered else body(unknown())


def ran_whole(m: Machine, frame: Frame, length: int, outside: Ambient) -> Value:
    """The result of a generator function that has run with no reader."""
    function, values = frame.function, [value for value, _ in frame.yields]
    assert function
    is_manager = function.kind == "contextmanager"
    early = _done(m, frame.start, frame.paused if is_manager else length, outside)
    m.ambient = ambients.resumed(outside, m.ambient)
    if not is_manager:
        leaks = not function.managers and any(ambient.off != outside.off for _, ambient in frame.yields)
        switches = leaks or SWITCH in function.node.words
        return replace(sequence(values, exact=False), ran_early=RanEarly.ANYTHING if switches else early)
    if not values:
        return unknown()
    inside = join_all(ambient for _, ambient in frame.yields)
    assert isinstance(inside, Ambient)
    grad = None if inside.off == outside.off else inside.off or True
    at_exit = tuple(m.history.withdraw(Action, frame.paused))
    made = Manager(grad, inside.gathered, inside.read_only, inside.partitions, join_all(values))
    return replace(made, at_exit=at_exit, ran_early=early)


SWITCH = "set_grad_enabled"


@remembered(1_000)
def depends_on_time(function: tree.FunctionDef) -> bool:
    """Whether it sets a variable or grad mode, which may be to no effect now and matter at a later call."""
    inside = tree.descend(function.body)
    return SWITCH in function.words or any(isinstance(each, tree.Outer) for each in inside)


@remembered(1_000)
def yields_once(code: tree.FunctionDef | None) -> bool:
    """Then the loop is no loop. The list of its items would not say so."""
    kinds = [type(each) for each in tree.descend(code.body)] if code else []
    return kinds.count(tree.Yield) == 1 and {tree.Loop, tree.Starred}.isdisjoint(kinds)
