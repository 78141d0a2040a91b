"""Activation checkpointing. The reentrant kind records a block only if one of its inputs requires grad."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Checkpointed, CheckpointedByDefault, InputsAttached, NotReentrant
from gradlint.analysis.domain.values import (
    NONE,
    Class,
    Const,
    Func,
    Map,
    Node,
    Obj,
    Probe,
    Seq,
    Source,
    Tensor,
    Value,
    data,
)
from gradlint.analysis.libraries import adapters, hooks, releases, tensors
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python import conditions
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import CutKind, Site, Step
from gradlint.syntax import tree

HAS_A_CHOICE = "use_reentrant"  # the name of the inputs of a checkpoint that takes this keyword


@effect("checkpoint")
def _checkpoint(m: Machine, call: LibraryCall) -> Value | None:
    if not call.args.positional:
        return None
    block, *inputs = call.args.positional
    own = {name for places in call.fact.roles.values() for name in places}
    passed_on = {name: value for name, value in call.args.keywords.items() if name not in own}
    result = m.call(block, Arguments(call.site, inputs, passed_on, call.args.spread))
    if not _is_reentrant(call) or call.args.spread:
        return result
    return _gated(m, result, inputs, call.site, has_a_choice="reentrant" in call.fact.roles)


def _is_reentrant(call: LibraryCall) -> bool:
    return call.given("reentrant") == NONE or bool(call.flag("reentrant", default=True))


def _gated(
    m: Machine, result: Value, inputs: list[Value], site: tree.Node, has_a_choice: bool = False
) -> Value:
    """A tensor inside a list or a dict is no input."""
    is_asked = any(conditions.asks_for_a_graph(claim) for claim, _ in m.path)
    if is_asked or m.ambient.off or not (isinstance(result, (Tensor, Obj)) and result.node):
        return result
    gate = Node(
        "inputs", tensors.nodes_in(m, [each for each in inputs if not isinstance(each, (Seq, Map))], site)
    )
    gate.name = HAS_A_CHOICE if has_a_choice else ""
    node = Node("checkpoint", (result.node, gate), site, CutKind.CHECKPOINT.value, m.path)
    return replace(tensors.of(m, result, site), node=node)


@effect("checkpoint-sequence")
def _checkpoint_sequence(m: Machine, call: LibraryCall) -> Value | None:
    """Every segment but the last is a checkpointed block, so the first layer is in one."""
    layers, value = call.value("layers"), call.value("input")
    held = structure.contents(layers) if isinstance(layers, Obj) else layers
    if not (isinstance(held, Seq) and held.items.values):
        return None
    is_gated = _is_reentrant(call) and call.given("segments") != Const(1)
    for number, layer in enumerate(held.items.values):
        result = m.call(layer, Arguments(call.site, [value]))
        value = (
            _gated(m, result, [value], call.site, has_a_choice=True) if is_gated and not number else result
        )
    return value


def by_hand(m: Machine, function: Class, args: Arguments) -> Value | None:
    """An autograd Function whose `forward` calls a block that it is given is a reentrant checkpoint."""
    forward, given = function.cells.get("forward"), args.positional
    blocks = [each for each in given if isinstance(each, Func) or (isinstance(each, Obj) and each.is_module)]
    if len(blocks) != 1 or args.spread or not isinstance(forward, Func) or not m.is_training:
        return None
    probe, context = Probe(), [] if function.defines("setup_context") else [Obj()]
    with m.rehearsing():
        m.call(
            forward,
            Arguments(args.site, [*context, *(probe if each is blocks[0] else each for each in given)]),
        )
    if not probe.calls:
        return None
    # `forward` may detach what it passes on, and `backward` makes up for that.
    result = m.call(blocks[0], Arguments(args.site, [data() for _ in probe.calls[0][0]]))
    gated = _gated(m, result, [each for each in given if each is not blocks[0]], args.site)
    return None if gated is result else gated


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
        if settings == NONE:
            m.record(CheckpointedByDefault(site, m.path, adapters.UNWRAPPED in model.attrs), model)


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
