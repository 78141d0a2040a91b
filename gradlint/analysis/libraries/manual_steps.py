"""Lightning's manual optimization, in which a step runs its own backward passes and optimizers."""

from __future__ import annotations

import builtins
from contextlib import nullcontext

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    BackwardPass,
    BadHook,
    By,
    Called,
    Clipped,
    Exposed,
    GradCall,
    GradRead,
    HandedOver,
    Optimizes,
    Scheduled,
    Skipped,
    Stepped,
    Trainable,
    Unresolved,
    Zeroed,
)
from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.summary import TRAINS, Does
from gradlint.analysis.domain.values import NONE, Func, Graph, Manager, Obj, Value
from gradlint.analysis.libraries import frameworks, strategies
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import tree


def run(m: Machine, module: Obj, method: Func, args: Arguments, left_to_it: list[Obj]) -> None:
    """`left_to_it` has the optimizers that Lightning surely leaves alone."""
    before = len(m.history)
    is_handed_on = any(map(_is_a_hook_that_hands_it_on, structure.methods(module)))
    is_helped = is_handed_on or a_hook_mentions(module, facts.words("zero-grad", "step"))
    with nullcontext() if is_helped else m.history.repeating(args.site):
        result = strategies.call_step(m, module, method, args)
    if is_handed_on or (is_helped and a_hook_mentions(module, facts.words("optimizers"))):
        m.record(Skipped(args.site, m.path, Does.STEP | Does.ZERO))
    done = m.history.kinds(before)
    if not left_to_it or m.history.hides(TRAINS) or done & {Exposed, HandedOver, GradCall, GradRead}:
        return
    if BackwardPass not in done:
        losses = carried([frameworks.loss_in(m, result, args.site)])
        is_loss = any(each.scalar and each.graph is Graph.LIVE for each in losses)
        is_elsewhere = any(each.has(facts.words("backward")) for each in structure.methods(module))
        if is_loss and Called in done and m.last_return and not is_elsewhere:
            m.record(BadHook(m.last_return, m.path, "manual"))
    elif done.isdisjoint({Stepped, Zeroed, Unresolved}) and not _may_step_elsewhere(module):
        for optimizer in left_to_it:
            m.record(BadHook(optimizer.site or args.site, m.path, "no-step"))


def note_idle_schedulers(m: Machine, module: Obj, configured: Value) -> None:
    """Those that `configure_optimizers` gives, and that no method has a way to step."""
    methods = structure.methods(module)
    if _has_callbacks(module) or any(each.has(facts.words("gives-schedulers")) for each in methods):
        return
    held = {name: flattened([value]) for name, value in module.attrs.items() if isinstance(name, str)}
    for made, scheduler in m.history.targets(Scheduled):
        if scheduler in flattened([configured]):
            names = frozenset(name for name in held if scheduler in held[name])
            calls = tree.calls([each.body for each in methods if each.has(names)])
            if facts.words("step").isdisjoint(each.method for each in calls):
                m.record(BadHook(made.site, m.path, "idle-scheduler"), scheduler)


def _has_callbacks(module: Obj) -> bool:
    return any(each != NONE for each in flattened([module.attrs.get(frameworks.CALLBACKS, NONE)]))


def a_hook_mentions(module: Obj, words: frozenset[str]) -> bool:
    return any(each.name.startswith("on_") and each.has(words) for each in structure.methods(module))


def _is_a_hook_that_hands_it_on(method: tree.FunctionDef) -> bool:
    """It gives its module to a function, which may fetch the optimizers."""
    if not (method.name.startswith("on_") and method.parameters):
        return False
    return any(
        not hasattr(builtins, call.called)
        and any(getattr(each, "id", "") == method.parameters[0].name for each in call.positional)
        for call in tree.calls(method.body)
    )


def _may_step_elsewhere(module: Obj) -> bool:
    return _has_callbacks(module) or any(
        each.has(facts.words("step", "optimizers")) for each in structure.methods(module)
    )


@effect("toggle")
def _toggle(m: Machine, call: LibraryCall) -> Value:
    """It freezes what only the other optimizers hold, until it is undone."""
    others = _held_by_others(m, call.receiver, call.value("optimizer"))
    lasts = bool(others) and "undoes" not in call.fact.traits
    for part in others or [call.receiver]:
        m.mark(part, Trainable(call.site, m.path, False if lasts else None, lasts, By.LIBRARY))
    return Manager()


def _held_by_others(m: Machine, module: Obj, optimizer: Value) -> list[Obj]:
    """Nothing, unless each optimizer is known to hold whole modules of its own."""
    every = flattened([module.attrs.get(frameworks.OPTIMIZERS, NONE)])
    settings = [each for each in m.history.every(Optimizes) if each.optimizer in every]
    held = [(each.optimizer, parameter) for each in settings for parameter in each.parameters]
    if optimizer not in every or any(each.is_open for each in settings):
        return []
    if any(parameter.name or parameter.picked or parameter.passed for _, parameter in held):
        return []
    own = [parameter.owner for holder, parameter in held if holder is optimizer]
    others = [parameter.owner for holder, parameter in held if holder is not optimizer]
    inside = {each for part in own for each in structure.below(part)}
    return others if all(inside.isdisjoint(structure.below(part)) for part in others) else []


@effect("clip-optimizer")
def _clip_optimizer(m: Machine, call: LibraryCall) -> Value:
    settings = [each for each in m.history.every(Optimizes) if each.optimizer in call.objects("optimizer")]
    if settings and not any(each.is_open for each in settings):
        modules = tuple(parameter.owner for each in settings for parameter in each.parameters)
        m.record(Clipped(call.site, m.path, modules, is_plain=False, is_elementwise=False))
    return NONE
