"""Activation checkpointing. The reentrant kind records a block only if one of its inputs requires grad."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.marks import Checkpointed, InputsAttached, NotReentrant
from gradlint.analysis.domain.values import NONE, Const, Map, Node, Obj, Source, Tensor, Value
from gradlint.analysis.libraries import adapters, hooks, releases, tensors
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python import conditions
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import CutKind, Site, Step


@effect("checkpoint")
def _checkpoint(m: Machine, call: LibraryCall) -> Value | None:
    if not call.args.positional:
        return None
    block, *inputs = call.args.positional
    own = {name for places in call.fact.roles.values() for name in places}
    passed_on = {name: value for name, value in call.args.keywords.items() if name not in own}
    result = m.call(block, Arguments(call.site, inputs, passed_on, call.args.spread))
    is_unset = call.given("reentrant") == NONE
    is_reentrant = (is_unset or call.flag("reentrant", default=True)) and not m.ambient.off
    if any(conditions.asks_for_a_graph(claim) for claim, _ in m.path):
        return result
    if not (is_reentrant and isinstance(result, (Tensor, Obj)) and result.node and not call.args.spread):
        return result
    gate = Node("inputs", tensors.nodes_in(m, inputs, call.site))
    node = Node("checkpoint", (result.node, gate), call.site, CutKind.CHECKPOINT.value, m.path)
    return replace(tensors.of(m, result, call.site), node=node)


@effect("enable-checkpointing")
def _enable(m: Machine, call: LibraryCall) -> Value:
    if "disables" in call.fact.traits:
        m.record(NotReentrant(call.site, m.path), call.receiver)
        return NONE
    call.receiver.is_module = True
    switch_on(m, call.receiver, call.given("settings") or (Obj() if call.args.spread else NONE), call.site)
    return NONE


def switch_on(m: Machine, model: Obj, settings: Value, site: Site) -> None:
    pin = _old_release(m)
    chosen = settings.cells.get("use_reentrant") if isinstance(settings, Map) else None
    feeds_text = pin is None or adapters.UNWRAPPED in model.attrs
    if isinstance(chosen, Const) and chosen.value is True:
        m.record(Checkpointed(chosen.site or site, m.path, feeds_text, why=()), model)
    elif settings == NONE and pin is not None:
        m.record(Checkpointed(site, m.path, feeds_text, why=pin), model)
    else:
        m.record(NotReentrant(site, m.path), model)


def _old_release(m: Machine) -> tuple[Step, ...] | None:
    """If the project runs a release that is reentrant unless told otherwise, what says so."""
    for fact in facts.with_effect("reentrant-by-default"):
        if (pins := releases.pins(m, fact)) is not None:
            return tuple(Step(pin, "this release is reentrant by default") for pin in pins)
    return None


@effect("attach-inputs")
def _attach_inputs(m: Machine, call: LibraryCall) -> Value:
    m.record(InputsAttached(call.site, m.path), call.receiver)
    if (hook := call.given("hook")) and "pre" not in call.name:
        hooks.add(m, call.receiver, hook, call.site, call.is_set("keywords"))
    return Obj(Source.BUILT, type=call.name)
