"""The closure that an optimizer's step is given, and calls for the loss and its gradients."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.marks import BadHook, Evaluated
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import NONE, Const, Func, Obj, Partial, Probe, Value, clock, options
from gradlint.analysis.libraries import kinds
from gradlint.analysis.libraries.effects import LibraryCall
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree

REPEATS = object()  # on an optimizer that needs a closure: whether one step may call it several times


def configure(call: LibraryCall) -> None:
    if "reevaluates" in call.fact.traits and not call.receiver.cls:
        is_once = call.given("iterations") == Const(1) and not call.is_set("line-search")
        call.receiver.attrs[REPEATS] = Const(not is_once)


def among(call: LibraryCall) -> Value | None:
    """An object that can be called counts only for an optimizer: an environment's `step` takes anything."""

    def is_closure(value: Value) -> bool:
        if isinstance(value, Obj):
            return bool(value.cls and value.cls.defines("__call__")) and kinds.is_optimizer(call.receiver)
        return isinstance(value, (Func, Partial))

    return next((each for each in call.args.values if any(map(is_closure, options(each)))), None)


def run(m: Machine, call: LibraryCall, closure: Value | None) -> None:
    """Every optimizer switches gradients on for its closure."""
    began, off, result = next(clock), m.ambient.off, None
    if closure:
        with m.under(replace(m.ambient, off=off if off and off.is_inference else None)):
            result = m.call(closure, Arguments(call.site))
    if repeats := call.receiver.attrs.get(REPEATS):
        is_given = any(each != NONE for each in call.args.values)
        if not (_is_a_stub(closure) if closure else is_given):
            m.record(Evaluated(call.site, m.path, call.receiver, began, result, repeats == Const(True)))


def try_step(m: Machine, step: Func, optimizer: Obj) -> None:
    """Run the `step` of one of the project's optimizers on trial, to see how it calls a closure."""
    closure = Probe()
    with m.rehearsing(Does.GRAD_MODE):
        m.call(replace(step, receiver=optimizer), Arguments(step.node, [closure]))
    cuts = [ambient.off for given, ambient in closure.calls if not given]
    if cuts and all(cuts) and cuts[0]:
        m.record(BadHook(cuts[0].site, m.path, "closure"))


def _is_a_stub(closure: Value) -> bool:
    """A method that neither computes nor returns anything is there to be overridden."""
    if not (isinstance(closure, Func) and closure.owner):
        return False
    kinds_in_it = {type(each) for each in tree.descend(closure.node.body)}
    return tree.Return not in kinds_in_it and (
        tree.Call not in kinds_in_it or isinstance(closure.node.body[-1], tree.Jump)
    )
