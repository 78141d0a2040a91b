"""Where DeepSpeed is turned on, and at which ZeRO stage."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path as File

from gradlint.analysis.domain.code import nodes_with
from gradlint.analysis.domain.marks import Setup
from gradlint.analysis.domain.values import NONE, REST, Cells, Const, Graph, Map, Obj, Value, data, options
from gradlint.analysis.libraries import kinds
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.events import Certainty, Step
from gradlint.sources.launch import Zero
from gradlint.syntax import tree

ZERO3_FILE = r"(?i)(zero|stage|\bz|_z)[-_]?3[^/]*\.(json|ya?ml)$"
ANY_LAUNCH = ("accelerate", "--deepspeed", "argument")
CHECKPOINTING = object()  # on training arguments: checkpointing's own, where it is on


def read_config(m: Machine, name: Value, is_meant: bool = False) -> Map | None:
    """A DeepSpeed file as a dict, so that the program's own edits to it count."""
    if not (isinstance(name, Const) and isinstance(name.value, str)):
        return None
    found = m.code.config(name.value, m.frame.scope.module.file, is_meant)
    if found is None:
        return None
    zero = setting(m) or found[1]
    stage = data() if zero.stage is None else Const(zero.stage)
    return Map(Cells([("zero_optimization", Map(Cells([("stage", stage)])))]), zero.why)


def setting(m: Machine) -> Zero | None:
    """`zero-stage` decides wherever the code itself does not state a stage."""
    return m.launch if m.launch and m.launch.is_setting else None


def from_launch(m: Machine, site: tree.Node, *ways: str) -> list[Setup]:
    if not (m.launch and m.launch.via in ways):
        return []
    return [Setup(site, m.path, m.launch, Certainty.UNSETTLED if m.launch.is_guess else m.launch_certainty)]


def from_config(m: Machine, config: Value, site: tree.Node) -> list[Setup]:
    """The setups that a `deepspeed=` or `config=` argument may stand for."""
    setups: list[Setup] = []
    sure = Certainty.ALWAYS if len(options(config)) == 1 else Certainty.SOMETIMES
    for option in options(config):
        content = read_config(m, option, is_meant=True) or option
        if isinstance(content, Map):
            setups += [Setup(site, m.path, zero, sure) for zero in _stages(content, site)]
        elif isinstance(option, Const):
            launched = from_launch(m, site, *ANY_LAUNCH) if m.commands and not option.site else []
            setups += launched or [Setup(site, m.path, Zero(None, ()), sure)] if option.value else []
        else:
            unsure = Setup(site, m.path, Zero(None, ()), Certainty.UNSETTLED)
            setups += from_launch(m, site, *ANY_LAUNCH) or [unsure]
    stated = setting(m)
    return [replace(each, zero=stated) if stated and each.zero.stage is None else each for each in setups]


def _stages(config: Map, site: tree.Node) -> list[Zero]:
    section = config.cells.get("zero_optimization")
    if section is None:
        return [Zero(None if REST in config.cells else 0, config.why)]
    stage = (
        section.cells.get("stage", section.cells.get(REST, Const(0))) if isinstance(section, Map) else data()
    )
    return [_stage(stage, site, config.why)]


def _stage(stage: Value, site: tree.Node, why: tuple[Step, ...] = ()) -> Zero:
    if isinstance(stage, Obj) and stage.parent:
        return Zero(None, (Step(site, "a setting chooses the ZeRO stage"),), is_chosen=True)
    if not (isinstance(stage, Const) and isinstance(stage.value, int)):
        return Zero(None, ())
    in_code = (Step(stage.site or site, f"ZeRO stage {stage.value}"),)
    return Zero(stage.value, in_code if stage.site else why or in_code)


@constructor("deepspeed-plugin")
def _plugin(m: Machine, call: LibraryCall) -> None:
    args, config, stage = call.args, call.given("config"), call.given("stage")
    if call.is_set("config") or stage not in (None, NONE):
        found = from_config(m, config, args.site) if config else []
        found = found or [Setup(args.site, m.path, _stage(stage or data(), args.site), Certainty.ALWAYS)]
    else:
        unstated = Setup(args.site, m.path, Zero(None if args.spread else 2, ()), Certainty.ALWAYS)
        found = from_launch(m, args.site, "accelerate") or [unstated]
    init = call.given("init") in (None, NONE, Const(True))
    for setup in found:
        m.mark(call.receiver, replace(setup, zero=replace(setup.zero, init=init and setup.zero.init)))


@constructor("training-arguments")
def _training_arguments(m: Machine, call: LibraryCall) -> None:
    call.receiver.graph = Graph.NONE
    setups = from_config(m, call.given("config") or NONE, call.site)
    ways = ("accelerate", "--deepspeed") if call.args.spread else ("accelerate",)
    turn_on(m, call.receiver, setups or from_launch(m, call.site, *ways))
    if call.flag("checkpointing", default="checkpoints" in call.fact.traits):
        unstated = data() if call.args.spread else NONE
        call.receiver.attrs[CHECKPOINTING] = call.given("checkpointing-settings") or unstated


@constructor("arm-zero-init")
def _arm_zero_init(m: Machine, call: LibraryCall) -> None:
    """It does nothing below stage 3, so a script that lets a setting choose is written for that one."""
    setups = from_config(m, call.given("config") or data(), call.site)
    turn_on(m, call.receiver, [_at_stage_3(each) if each.zero.is_chosen else each for each in setups])


def _at_stage_3(setup: Setup) -> Setup:
    return replace(setup, zero=replace(setup.zero, stage=3), certainty=Certainty.SOMETIMES)


@effect("asks-zero3")
def _asks_zero3(m: Machine, call: LibraryCall) -> Value:
    return kinds.about_zero3()


def turn_on(m: Machine, holder: Obj, setups: list[Setup]) -> None:
    for setup in setups:
        m.mark(holder, setup)
        m.mark(m.world, setup)


def discarded(m: Machine, value: Value, site: tree.Node) -> None:
    """transformers holds an `HfDeepSpeedConfig` weakly, so one that is not kept turns nothing on."""
    if isinstance(value, Obj) and kinds.effect_of(value.type) == "arm-zero-init":
        m.mark(m.world, Setup(site, m.path, Zero(0, ()), Certainty.ALWAYS))


def hints_at_zero3(m: Machine, file: File) -> bool:
    """Whether the file uses ZeRO-3's API, holds or names a stage-3 configuration, or lies beside one."""
    if file not in m.zero3_hints:
        code = m.code
        m.zero3_hints[file] = (
            code.has(file, tuple(sorted(facts.words("gather", "asks-zero3"))))
            or bool(code.matching(file, ZERO3_FILE))
            or (code.has(file, ("zero",)) and code.has(file, ("Init",)))
            or any(map(_is_stage_3, nodes_with(code, file, "zero_optimization")))
            or code.lies_beside_zero3(file)
        )
    return m.zero3_hints[file]


def _is_stage_3(node: tree.Node) -> bool:
    pairs = node.items if isinstance(node, tree.Mapping) else []
    return any(
        (getattr(key, "value", None), getattr(value, "value", None)) == ("stage", 3) for key, value in pairs
    )
