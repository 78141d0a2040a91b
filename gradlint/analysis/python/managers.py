"""Context managers: in `with`, as decorators, in an `ExitStack`, and entered by hand."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gradlint.analysis.domain import ambients, structure
from gradlint.analysis.domain.joins import join_all, sequence
from gradlint.analysis.domain.values import (
    NONE,
    Ambient,
    Manager,
    Obj,
    Partial,
    Pending,
    Seq,
    Value,
    options,
    unknown,
)
from gradlint.analysis.python import containers, generators, members, unwinding
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree

STACK = "contextlib.ExitStack"
STACKED = object()  # on a stack: its managers and callbacks, oldest first


def run_with(m: Machine, node: tree.With) -> bool:
    def body(entered: Value) -> bool:
        if node.target:
            m.assign(node.target, entered)
        return m.run(node.body)

    before = m.ambient  # `set_grad_enabled` acts as soon as it is made
    manager = m.deferred(node.manager)
    if _expects_an_error(node.manager, manager):
        return True
    if isinstance(manager, Manager) and manager.suppresses:
        return unwinding.catching(m, node.body, partial(body, NONE), [lambda: True])
    return within(m, manager, body, node, before)


def _expects_an_error(call: tree.Node, manager: Value) -> bool:
    """A test's block that is meant to fail is not run: its fault is what it tests."""
    is_unittest = isinstance(call, tree.Call) and call.called.startswith("assertRaises")
    return is_unittest or (isinstance(manager, Obj) and manager.type == "pytest.raises")


def within(
    m: Machine, manager: Value, body: Callable[[Value], bool], site: tree.Node, before: Ambient
) -> bool:
    if isinstance(manager, Pending):
        code = manager.code
        if generators.yields_once(code) or _patches(code) or generators.takes_part_in_training(m, manager):
            return generators.around(m, manager, body)
        manager = manager.run_whole()

    def cleanup() -> bool:
        _leave(m, manager, site)
        restores = any(isinstance(each, Manager) and each.grad is not None for each in options(manager))
        m.ambient = before if restores else ambients.resumed(before, m.ambient)
        return True

    return unwinding.with_cleanup(m, partial(body, enter(m, manager, site)), cleanup)


def _patches(code: tree.FunctionDef | None) -> bool:
    """It sets an attribute twice, as to swap a class for the length of the block."""
    assignments = (each for each in tree.descend(code.body if code else []) if isinstance(each, tree.Assign))
    names = [each.name for node in assignments for each in node.targets if isinstance(each, tree.Attribute)]
    return len(set(names)) < len(names)


def enter(m: Machine, manager: Value, site: tree.Node) -> Value:
    """Apply a context manager. Where it is one of several, whatever any of them gathers is gathered."""
    before, results, inside = m.ambient, [], []
    for option in options(manager):
        m.ambient = before
        if isinstance(option, Manager):
            generators.note_reading(m, option)
            m.ambient = ambients.applied(before, option)
            results.append(option.value)
        elif isinstance(option, Obj) and (own := members.own(m, option, "__enter__", site)):
            results.append(m.call(own, Arguments(site)))
        else:
            if isinstance(option, Obj) and structure.HOLDS in option.attrs:
                m.ambient = ambients.applied(before, Manager(gathered=(unknown(),)))
            results.append(option)
        inside.append(m.ambient)
    joined = join_all(inside)
    assert isinstance(joined, Ambient)
    m.ambient = joined
    return join_all(results)


def leave_by_hand(m: Machine, manager: Value, site: tree.Node) -> None:
    """What held before it was entered is not known here, so it is taken to be what raises no alarm."""
    _leave(m, manager, site)
    for each in options(manager):
        if isinstance(each, Manager):
            m.ambient = replace(
                m.ambient,
                off=None if each.grad else m.ambient.off,
                read_only=None if each.gathered else m.ambient.read_only,
                partitions=() if each.partitions else m.ambient.partitions,
            )


def stack_method(m: Machine, stack: Obj, name: str, args: Arguments) -> Value | None:
    """None unless it is one of `ExitStack`'s. Any object with an `enter_context` is taken for one."""
    match name, args.positional:
        case "enter_context", [manager, *_]:
            _push(m, stack, manager)
            return enter(m, manager, args.site)
        case "callback", [function, *bound] if stack.type == STACK:
            _push(m, stack, Partial(function, tuple(bound), tuple(args.keywords.items())))
            return function
        case "pop_all", [] if STACKED in stack.attrs:
            heir = Obj(stack.source, type=STACK)
            heir.attrs[STACKED] = stack.attrs[STACKED]
            m.state.set(stack.attrs, STACKED, sequence([]))
            return heir
        case "close" | "__exit__", _ if STACKED in stack.attrs:
            _leave(m, stack, args.site)
            return NONE
    return None


def _push(m: Machine, stack: Obj, value: Value) -> None:
    held = stack.attrs.get(STACKED) or sequence([])
    m.state.set(stack.attrs, STACKED, containers.concatenate(m, [held, sequence([value])]))


def _leave(m: Machine, manager: Value, site: tree.Node) -> None:
    for option in options(manager):
        if isinstance(option, Manager):
            for mark, target in option.at_exit:
                m.record(replace(mark, path=mark.path | m.path), target)
        elif isinstance(option, Obj) and STACKED in option.attrs:
            _unwind(m, option, site)
        elif isinstance(option, Obj) and (own := members.own(m, option, "__exit__", site)):
            m.call(own, Arguments(site, [NONE] * 3))


def _unwind(m: Machine, stack: Obj, site: tree.Node) -> None:
    lists = [each for each in options(stack.attrs[STACKED]) if isinstance(each, Seq)]
    m.state.set(stack.attrs, STACKED, sequence([]))
    for held in reversed(dict.fromkeys(value for each in lists for value in each.items.values)):
        if isinstance(held, Partial):
            m.call(held, Arguments(site))
        else:
            leave_by_hand(m, held, site)
