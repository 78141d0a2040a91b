"""Which modules ZeRO-3 has partitioned, and what a gather covers."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from gradlint.core import facts
from gradlint.core.events import Certainty, CutKind, Site, Step, WeightUse
from gradlint.flow import containers, models, paths, tensors, vocabulary
from gradlint.flow.effects import Call, effect
from gradlint.flow.joins import sequence, unwrapped
from gradlint.flow.machine import M, Machine
from gradlint.flow.marks import Collective, Escaped, MasterWritten, Wrapped
from gradlint.flow.values import (
    NONE,
    REST,
    Ambient,
    Cells,
    Const,
    Cut,
    Graph,
    Manager,
    Map,
    Mark,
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
from gradlint.flow.zero_stage import Setup, from_config, hints_at_zero3, setting
from gradlint.sources.launch import Zero
from gradlint.syntax import tree

STATE_OF = object()  # on a state dict that was taken from a partitioned module


@dataclass(frozen=True, eq=False)
class Partitioned(Mark):
    setup: Setup


@dataclass(frozen=True, eq=False)
class Engine(Mark):
    """The module is in a DeepSpeed engine, whose hooks gather each submodule around its call."""

    setup: Setup


# Partitioning


def while_loading(m: Machine, site: tree.Node) -> Ambient:
    """`from_pretrained` builds under `zero.Init` if the latest setup on this path says so."""
    partitions = list(m.ambient.partitions)
    is_paused = any(facts.words("pause-zero-init") & frame.scope.module.words for frame in m.frames)
    for setup in reversed(m.marks(m.world, Setup)):
        # Some releases of accelerate partition here even when asked not to.
        sure = setup.certainty if setup.zero.init and not is_paused else Certainty.UNSETTLED
        partitions.append(replace(setup, site=site, certainty=sure))
        if setup.path <= m.path and setup.certainty is Certainty.ALWAYS:
            break
    return replace(m.ambient, partitions=tuple(partitions))


def built(m: Machine, module: Obj) -> None:
    for setup in m.ambient.partitions:
        assert isinstance(setup, Setup)
        _partition(m, module, setup, setup.site)


@effect("zero-init")
def _zero_init(m: Machine, call: Call) -> Value:
    args, enabled = call.args, call.given("enabled") or Const(True)
    if enabled == Const(False):
        return Manager()
    sure = Certainty.ALWAYS if isinstance(enabled, Const) else Certainty.UNSETTLED
    setup = Setup(args.site, m.path, Zero(3, ()), sure)
    if isinstance(module := call.given("model"), Obj):
        _partition(m, module, setup, args.site)
    return Manager(partitions=(setup,))


@effect("initialize")
def _initialize(m: Machine, call: Call) -> Value:
    engine = call.value("model")
    wrap_in_engine(m, engine, from_config(m, call.given("config") or data(), call.site), call.site)
    for optimizer in call.objects("optimizer"):
        m.record(Escaped(call.site, m.path), optimizer)
    return sequence([engine, unknown(), data(), unknown()])


def wrap_in_engine(m: Machine, model: Value, setups: list[Setup], site: tree.Node) -> None:
    for module in options(unwrapped(model)):
        for setup in setups if isinstance(module, Obj) else ():
            assert isinstance(module, Obj)
            module.is_module = True
            m.mark(module, Wrapped(site, m.path))
            m.mark(module, Engine(site, m.path | setup.path, setup))
            _partition(m, module, setup, site)


def _partition(m: Machine, module: Obj, setup: Setup, site: Site) -> None:
    if setup.zero.stage in (3, None):
        m.mark(module, Partitioned(site, m.path | setup.path, setup))


# Gathering


@effect("gather")
def _gather(m: Machine, call: Call) -> Value:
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
    if any(isinstance(each, Param) and is_partitioned(m, each.owner) for each in weights):
        m.record(Collective(call.site, m.path, "GatheredParameters"))
    is_read_only = (call.given("modifier") or NONE) == NONE and not call.args.spread
    return Manager(gathered=weights, read_only=call.site if is_read_only else None)


@effect("full-gradient")
def _full_gradient(m: Machine, call: Call) -> Value:
    m.record(Collective(call.site, m.path, "safe_get_full_grad"))
    return unknown()


@effect("set-master")
def _set_master(m: Machine, call: Call) -> Value:
    m.record(MasterWritten(call.site, m.path))
    return NONE


def _is_gathered(m: Machine, module: Obj) -> bool | None:
    """None if it is so only where the checkpoint ties two weights."""
    answers: list[bool | None] = []
    for gathered in m.ambient.gathered:
        if not isinstance(gathered, Param):
            return True
        owner = gathered.owner
        if owner in models.above(module) or module in models.above(owner):
            return True
        answers.append(models.may_be_same(owner, module) and vocabulary.are_tied(owner, module))
    return any(answers) or (None if None in answers else False)


def wariness(m: Machine, arm: tree.Block, other: tree.Block) -> paths.Path:
    """An arm is the author's way without ZeRO-3 if its sibling gathers, or it returns before a gather."""
    function, words = m.frame.function, facts.words("gather")
    if not arm or not (function.node.has(words) if function else hints_at_zero3(m, m.frame.scope.module)):
        return paths.ANYWHERE
    if tree.mentions(words, other) or (isinstance(arm[-1], tree.Return) and not tree.mentions(words, arm)):
        return frozenset({(paths.Wary(), True)})
    return paths.ANYWHERE


def is_wary(m: Machine, since: Mark | None, passed: paths.Path) -> bool:
    """Whether a branch opened since the mark depends on DeepSpeed."""
    opened = (m.path | passed) - (since.path if since else paths.ANYWHERE)
    return any(isinstance(claim, paths.Wary) for claim, _ in opened)


# Using


def may_be_empty(m: Machine, weight: Param) -> bool:
    return _emptiness(m, weight.owner, weight.passed) is not None


def use(m: Machine, weight: Param, how: str, site: tree.Node) -> None:
    found = _emptiness(m, weight.owner, weight.passed)
    if found is None or (how == "size" and m.mentions(facts.words("partition-metadata"))):
        return
    certainty, why = found
    if _marks_above(m, weight.owner, Engine):
        if m.ambient.in_forward:
            return
        # Once an engine has run, small parameters stay whole; a size is not in the source.
        if weight.name == "bias" or re.search("Parameter|Norm", weight.owner.type):
            certainty = Certainty.UNSETTLED
    elif m.ambient.in_forward and certainty is Certainty.UNSETTLED:
        return
    can_gather = not (weight.is_detached or m.ambient.in_forward) and _is_on_every_rank(m, weight.owner)
    m.emit(WeightUse(site, how, _subject(m, weight.owner, certainty), certainty, why, can_gather))


def _is_on_every_rank(m: Machine, module: Obj) -> bool:
    """Any branch since the module was partitioned, and any decorator, may tell the ranks apart."""
    is_decorated = any(frame.function and frame.function.node.decorators for frame in m.frames)
    return not is_decorated and any(m.path <= mark.path for mark in _partitions(m, module))


def is_partitioned(m: Machine, module: Obj) -> bool:
    return any(mark.setup.zero.stage == 3 for mark in _partitions(m, module))


def whole_use(m: Machine, module: Obj, how: str, site: tree.Node) -> None:
    """All of a module's weights are saved, loaded or copied."""
    found = _emptiness(m, module)
    if found and found[0] is not Certainty.UNSETTLED and not m.mentions(facts.words("partition-metadata")):
        m.emit(WeightUse(site, how, _subject(m, module, found[0]), *found))


@effect("state")
def _state(m: Machine, call: Call) -> Value:
    """Its tensors are the weights themselves, so it is as empty as they were when it was taken."""
    state = Obj(Source.BUILT, type=call.name)
    if call.receiver.is_module and call.flag("attached", default=False) is False:
        weight = Tensor(Graph.LIVE, node=Node("weight", (), call.site, "", m.path, call.receiver))
        detached = tensors.severed(m, [weight], "detach", Cut(CutKind.DETACH, call.site), call.site)
        state.attrs[models.CONTENTS] = Map(Cells([(REST, detached)]))
    if call.receiver.is_module and _emptiness(m, call.receiver):
        state.attrs[STATE_OF] = call.receiver
    if any(mark.kind == "fsdp" for mark in m.marks(call.receiver, Wrapped)):
        m.record(Collective(call.site, m.path, call.name))
    return state


@effect("save", "save-value")
def _save(m: Machine, call: Call) -> Value:
    receiver = call.receiver
    states = (
        each.attrs.get(STATE_OF) for each in tensors.flattened(call.args.values) if isinstance(each, Obj)
    )
    modules = [module for module in states if isinstance(module, Obj)]
    if (
        "own-weights" in call.fact.traits
        and receiver.is_module
        and not (call.is_set("state") or call.args.spread)
    ):
        modules.append(receiver)
    for module in modules:
        whole_use(m, module, "save", call.site)
    gathers = "gathers" in call.fact.traits and is_partitioned(m, receiver)
    if gathers or ("collective" in call.fact.traits and _marks_above(m, receiver, Engine)):
        m.record(Collective(call.site, m.path, call.name))
    return data()


def call(m: Machine, module: Obj, site: tree.Node) -> None:
    """A partitioned module can be called only once an engine has put its hooks on it."""
    if not _partitions(m, module) and not (module.label.startswith("()") and m.frame.function is None):
        return
    if any(_marks_above(m, module, kind) for kind in (Engine, Escaped)):
        return
    if found := _emptiness(m, module):
        m.emit(WeightUse(site, "call", _subject(m, module, found[0]), *found))


def _subject(m: Machine, module: Obj, certainty: Certainty) -> object:
    """One function's uses of one module are one fault; what is only possible is said once a function."""
    function = m.frame.function.node if m.frame.function else m.frame.scope.module
    return function if certainty is Certainty.UNSETTLED else (function, module)


def _partitions(m: Machine, module: Obj) -> list[Partitioned]:
    """A layer that is built later, and put into a partitioned model, stays whole."""
    root = models.lineage(module)[0]
    marks = _marks_above(m, module, Partitioned)
    return [mark for mark in marks if root.source is not Source.BUILT or root.born < mark.time]


def _marks_above(m: Machine, module: Obj, kind: type[M]) -> list[M]:
    return sorted(
        (mark for each in models.above(module) for mark in m.marks(each, kind)), key=lambda x: x.time
    )


def _emptiness(
    m: Machine, module: Obj, passed: paths.Path = paths.ANYWHERE
) -> tuple[Certainty, tuple[Step, ...]] | None:
    """How surely the module's weights are empty placeholders here, and why; None if they are not."""
    marks = _partitions(m, module)
    is_gathered = _is_gathered(m, module)
    if is_gathered or is_wary(m, marks[0] if marks else None, passed):
        return None
    for mark in sorted(marks, key=lambda mark: mark.setup.certainty is Certainty.UNSETTLED):
        if mark.setup.zero.stage == 3:
            certainty = paths.weakest(mark.setup.certainty, paths.certainty(mark.path, m.path))
            certainty = Certainty.UNSETTLED if is_gathered is None else certainty
            return certainty, (Step(mark.site, "partitioned from here on"), *mark.setup.zero.why)
    # The source does not settle it. A model that it builds or loads itself is whole until DeepSpeed has it.
    root = models.above(module)[-1]
    is_foreign = module.source in (Source.GIVEN, Source.COMPUTED) or root.source is Source.GIVEN
    setups = [setup for setup in m.marks(m.world, Setup) if setup.zero.stage is not None]
    if (stated := setting(m)) and stated.stage == 3 and is_foreign:
        return Certainty.UNSETTLED, stated.why
    unexplained = not (setups or m.launch) and (is_foreign or _is_only_gathered(m, module))
    if (marks or unexplained) and hints_at_zero3(m, m.frame.scope.module):
        return Certainty.UNSETTLED, ()
    return None


def _is_only_gathered(m: Machine, module: Obj) -> bool:
    """A loaded model in a file that gathers weights, though nothing in it turns ZeRO-3 on."""
    starts = facts.words("initialize", "zero-init", "arm-zero-init", "accelerator")
    return module.source is Source.LOADED and not tree.mentions(starts, m.frame.scope.module.body)
