"""Calls that partition a model, gather its weights, or take and save its state."""

from __future__ import annotations

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.marks import Collective, Engine, HandedOver, MasterWritten, Setup, Wrapped
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    NONE,
    REST,
    Cells,
    Const,
    Cut,
    Graph,
    Manager,
    Map,
    Node,
    Obj,
    Param,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.libraries import kinds, partitions, tensors, zero_stage
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python import containers
from gradlint.analysis.python.machine import Machine
from gradlint.core.events import Certainty, CutKind
from gradlint.sources.launch import Zero

STATE_OF = object()  # on a state dict that was taken from a partitioned module


# Partitioning


@effect("zero-init")
def _zero_init(m: Machine, call: LibraryCall) -> Value:
    args, enabled = call.args, call.given("enabled") or Const(True)
    if enabled == Const(False):
        return Manager()
    sure = Certainty.ALWAYS if isinstance(enabled, Const) else Certainty.UNSETTLED
    setup = Setup(args.site, m.path, Zero(3, ()), sure)
    if isinstance(module := call.given("model"), Obj):
        partitions.partition(m, module, setup, args.site)
    return Manager(partitions=(setup,))


@effect("initialize")
def _initialize(m: Machine, call: LibraryCall) -> Value:
    engine = call.value("model")
    partitions.wrap_in_engine(
        m, engine, zero_stage.from_config(m, call.given("config") or data(), call.site), call.site
    )
    for optimizer in call.objects("optimizer"):
        m.record(HandedOver(call.site, m.path), optimizer)
    return sequence([engine, unknown(), data(), unknown()])


# Gathering


@effect("gather")
def _gather(m: Machine, call: LibraryCall) -> Value:
    listed = call.given("parameters")
    if call.flag("enabled", default=True) is False:
        return Manager()
    gathered = [
        each
        for option in options(listed or data())
        for each in (containers.iterate(m, option).values if isinstance(option, Seq) else (option,))
        if not (isinstance(each, Obj) and each.is_module)  # given a module, it silently does nothing
    ]
    weights = tuple(option for each in gathered for option in options(each) if option != NONE)
    held = [each for each in weights if isinstance(each, Param)]
    if held and all(isinstance(each, Param) and each.is_detached for each in weights):
        partitions.use(m, held[0], "gather", call.site)  # it knows a weight by attributes that these lack
    elif any(partitions.is_partitioned(m, each.owner) for each in held):
        m.record(Collective(call.site, m.path, "GatheredParameters"))
    default = data() if "modifies" in call.fact.traits else NONE
    is_read_only = (call.given("modifier") or default) == NONE and not call.args.spread
    return Manager(gathered=weights, read_only=call.site if is_read_only else None)


@effect("full-gradient")
def _full_gradient(m: Machine, call: LibraryCall) -> Value:
    m.record(Collective(call.site, m.path, "safe_get_full_grad"))
    return unknown()


@effect("set-master")
def _set_master(m: Machine, call: LibraryCall) -> Value:
    m.record(MasterWritten(call.site, m.path))
    return NONE


# Using


@effect("state")
def _state(m: Machine, call: LibraryCall) -> Value:
    """Its tensors are the weights themselves, so it is as empty as they were when it was taken."""
    state = Obj(Source.BUILT, type=call.name)
    empty = partitions.emptiness(m, call.receiver) if call.receiver.is_module else None
    if call.receiver.is_module and call.flag("attached", default=False) is False:
        weight = Tensor(Graph.LIVE, node=Node("weight", (), call.site, "", m.path, call.receiver))
        detached: Value = tensors.severed(m, [weight], "detach", Cut(CutKind.DETACH, call.site), call.site)
        if empty and empty[0] is not Certainty.UNSETTLED:
            detached = Param(call.receiver, "", call.site, object(), m.path, is_detached=True)
        state.attrs[structure.CONTENTS] = Map(Cells([(REST, detached)]))
    if empty:
        state.attrs[STATE_OF] = call.receiver
    wraps = (each for each in m.marks(call.receiver, Wrapped) if not paths.may_contradict(each.path, m.path))
    if any(each.kind == "fsdp" for each in wraps):
        m.record(Collective(call.site, m.path, call.name))
    return state


def note_entry(m: Machine, state: Obj) -> None:
    """A state dict whose entries are replaced may now hold gathered copies."""
    if STATE_OF in state.attrs:
        m.state.set(state.attrs, STATE_OF, NONE)


@effect("save")
def _save(m: Machine, call: LibraryCall) -> Value:
    receiver = call.receiver
    states = (each.attrs.get(STATE_OF) for each in flattened(call.args.values) if isinstance(each, Obj))
    modules = [module for module in states if isinstance(module, Obj)]
    modules += [
        each.owner for each in flattened(call.args.values) if isinstance(each, Param) and each.is_detached
    ]
    if (
        "own-weights" in call.fact.traits
        and receiver.is_module
        and not (call.is_set("state") or call.args.spread)
    ):
        modules.append(receiver)
    for module in modules:
        partitions.whole_use(m, module, "save", call.site)
    gathers = "gathers" in call.fact.traits and partitions.is_partitioned(m, receiver)
    is_fitter = kinds.effect_of(receiver.type) == "fitter"
    has_strategy = is_fitter and any(m.marks(receiver, kind) for kind in (Setup, Wrapped))
    is_sharded = has_strategy or bool(partitions.marks_above(m, receiver, Engine))
    if gathers or ("collective" in call.fact.traits and is_sharded):
        m.record(Collective(call.site, m.path, call.name))
    return data()
