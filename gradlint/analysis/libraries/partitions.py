"""Which modules ZeRO-3 has partitioned, and which uses of their weights find them empty."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import TypeVar

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.joins import unwrapped
from gradlint.analysis.domain.marks import Engine, Exposed, Partitioned, Setup, WeightUse, Wrapped
from gradlint.analysis.domain.values import Ambient, Graph, Mark, Obj, Param, Source, Value, options
from gradlint.analysis.libraries import embeddings, freezing, kinds, zero_stage
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.events import Certainty, Site, Step
from gradlint.syntax import tree

M = TypeVar("M", bound=Mark)


def while_loading(m: Machine, site: tree.Node) -> Ambient:
    """`from_pretrained` builds under `zero.Init` if the latest setup on this path says so."""
    setups = list(m.ambient.partitions)
    is_paused = any(m.file_has(facts.words("pause-zero-init"), frame) for frame in m.frames)
    for setup in reversed(m.marks(m.world, Setup)):
        # Some releases of accelerate partition here even when asked not to.
        sure = setup.certainty if setup.zero.init and not is_paused else Certainty.UNSETTLED
        setups.append(replace(setup, site=site, certainty=sure))
        if setup.path <= m.path and setup.certainty is Certainty.ALWAYS:
            break
    return replace(m.ambient, partitions=tuple(setups))


def built(m: Machine, module: Obj) -> None:
    for setup in m.ambient.partitions:
        assert isinstance(setup, Setup)
        partition(m, module, setup, setup.site)


def wrap_in_engine(m: Machine, model: Value, setups: list[Setup], site: tree.Node) -> None:
    for module in options(unwrapped(model)):
        if not isinstance(module, Obj):
            continue
        for setup in setups:
            module.is_module = True
            m.mark(module, Wrapped(site, m.path))
            m.mark(module, Engine(site, m.path | setup.path, setup))
            partition(m, module, setup, site)


def partition(m: Machine, module: Obj, setup: Setup, site: Site) -> None:
    if setup.zero.stage in (3, None):
        m.mark(module, Partitioned(site, m.path | setup.path, setup))


def _is_gathered(m: Machine, module: Obj) -> bool | None:
    """None if it is so only where the checkpoint ties two weights."""
    answers: list[bool | None] = []
    for gathered in m.ambient.gathered:
        if not isinstance(gathered, Param):
            return True
        owner = gathered.owner
        if owner in structure.above(module) or module in structure.above(owner):
            return True
        answers.append(kinds.may_be_same(owner, module) and embeddings.are_tied(owner, module))
    return any(answers) or (None if None in answers else False)


def deepspeed_arm(m: Machine, arm: tree.Block, other: tree.Block) -> paths.Path:
    """An arm is the author's way without ZeRO-3 if its sibling gathers, or it returns before a gather."""
    function, words = m.frame.function, facts.words("gather")
    if not arm or not (
        function.node.has(words) if function else zero_stage.hints_at_zero3(m, m.frame.scope.module.file)
    ):
        return paths.ANYWHERE
    if tree.mentions(words, other) or (isinstance(arm[-1], tree.Return) and not tree.mentions(words, arm)):
        return frozenset({(paths.DeepSpeedTest(), True)})
    return paths.ANYWHERE


def depends_on_deepspeed(m: Machine, since: Mark | None, passed: paths.Path) -> bool:
    """Whether a branch opened since the mark depends on DeepSpeed."""
    opened = (m.path | passed) - (since.path if since else paths.ANYWHERE)
    return any(isinstance(claim, paths.DeepSpeedTest) for claim, _ in opened)


def may_be_empty(m: Machine, weight: Param) -> bool:
    return emptiness(m, weight.owner, weight.passed) is not None


def use(m: Machine, weight: Param, how: str, site: tree.Node) -> None:
    found = emptiness(m, weight.owner, weight.passed)
    if found is None or (how == "size" and _expects_emptiness(m, site)):
        return
    if not weight.name and freezing.selection(m, weight) and _has_newer_adapters(m, weight.owner):
        return  # the test may pick those, which are whole
    certainty, why = found
    if marks_above(m, weight.owner, Engine):
        if m.ambient.in_forward:
            return
        # Once an engine has run, small parameters stay whole; a size is not in the source.
        if weight.name == "bias" or re.search("Parameter|Norm", weight.owner.type):
            certainty = Certainty.UNSETTLED
    elif m.ambient.in_forward and certainty is Certainty.UNSETTLED:
        return
    can_gather = not (weight.is_detached or m.ambient.in_forward) and _is_on_every_rank(m, weight.owner)
    m.record(WeightUse(site, m.path, how, _subject(m, weight.owner, certainty), certainty, why, can_gather))


def _expects_emptiness(m: Machine, site: tree.Node) -> bool:
    """The code reads the true size too, or gathers, and may count the elements to see whether it must."""
    if m.mentions(facts.words("partition-metadata")):
        return True
    return getattr(site, "called", "") == "numel" and m.mentions(facts.words("gather"))


def _has_newer_adapters(m: Machine, module: Obj) -> bool:
    since = max((mark.time for mark in _partitions(m, module)), default=0)
    wraps = (mark for mark in marks_above(m, module, Wrapped) if mark.path <= m.path)
    return any(mark.kind == "adapter" and mark.time > since for mark in wraps)


def _is_on_every_rank(m: Machine, module: Obj) -> bool:
    """Any branch since the module was partitioned, and any decorator, may tell the ranks apart."""
    is_decorated = any(frame.function and frame.function.node.decorators for frame in m.frames)
    return not is_decorated and any(m.path <= mark.path for mark in _partitions(m, module))


def is_partitioned(m: Machine, module: Obj) -> bool:
    return any(mark.setup.zero.stage == 3 for mark in _partitions(m, module))


def whole_use(m: Machine, module: Obj, how: str, site: tree.Node) -> None:
    """All of a module's weights are saved, loaded or copied."""
    found = emptiness(m, module)
    if how == "save" and any(mark.setup.zero.is_chosen for mark in _partitions(m, module)):
        return  # a script for every stage may save again, in another way, at stage 3
    if found and found[0] is not Certainty.UNSETTLED and not m.mentions(facts.words("partition-metadata")):
        m.record(WeightUse(site, m.path, how, _subject(m, module, found[0]), *found))


def call(m: Machine, module: Obj, site: tree.Node) -> None:
    """A partitioned module can be called only once an engine has put its hooks on it."""
    if not _partitions(m, module) and not (module.label.startswith("()") and m.frame.function is None):
        return
    if any(marks_above(m, module, kind) for kind in (Engine, Exposed)):
        return
    if found := emptiness(m, module):
        m.record(WeightUse(site, m.path, "call", _subject(m, module, found[0]), *found))


def _subject(m: Machine, module: Obj, certainty: Certainty) -> object:
    """One function's uses of one module are one fault; what is only possible is said once a function."""
    function = m.frame.function.node if m.frame.function else m.frame.scope.module
    return function if certainty is Certainty.UNSETTLED else (function, module)


def _partitions(m: Machine, module: Obj) -> list[Partitioned]:
    """A layer that is built later, and put into a partitioned model, stays whole."""
    root = structure.lineage(module)[0]
    marks = marks_above(m, module, Partitioned)
    return [mark for mark in marks if root.source is not Source.BUILT or root.born < mark.time]


def marks_above(m: Machine, module: Obj, kind: type[M]) -> list[M]:
    return sorted(
        (mark for each in structure.above(module) for mark in m.marks(each, kind)), key=lambda x: x.time
    )


def emptiness(
    m: Machine, module: Obj, passed: paths.Path = paths.ANYWHERE
) -> tuple[Certainty, tuple[Step, ...]] | None:
    """How surely the module's weights are empty placeholders here, and why; None if they are not."""
    marks = _partitions(m, module)
    is_gathered = _is_gathered(m, module)
    if is_gathered or depends_on_deepspeed(m, marks[0] if marks else None, passed):
        return None
    for mark in sorted(marks, key=lambda mark: mark.setup.certainty is Certainty.UNSETTLED):
        if mark.setup.zero.stage == 3:
            certainty = paths.weakest(mark.setup.certainty, paths.certainty(mark.path, m.path))
            if is_gathered is None or _needs_an_optional_key(mark):
                certainty = Certainty.UNSETTLED
            return certainty, (Step(mark.site, "partitioned from here on"), *mark.setup.zero.why)
    # The source does not settle it. A model that it builds or loads itself is whole until DeepSpeed has it.
    root = structure.above(module)[-1]
    is_foreign = module.source in (Source.GIVEN, Source.COMPUTED) or root.source is Source.GIVEN
    setups = [setup for setup in m.marks(m.world, Setup) if setup.zero.stage is not None]
    if (stated := zero_stage.setting(m)) and stated.stage == 3 and is_foreign:
        return Certainty.UNSETTLED, stated.why
    unexplained = not (setups or m.launch) and (is_foreign or _is_only_gathered(m, module))
    if (marks or unexplained) and zero_stage.hints_at_zero3(m, m.frame.scope.module.file):
        return Certainty.UNSETTLED, ()
    return None


def _needs_an_optional_key(mark: Partitioned) -> bool:
    """A part that only some checkpoints' configurations ask for is as a rule built later for the others."""
    tests = (claim for claim, truth in mark.path - mark.setup.path if truth and isinstance(claim, Obj))
    return any(each.graph is Graph.NONE and structure.MAY_BE_ABSENT in each.attrs for each in tests)


def _is_only_gathered(m: Machine, module: Obj) -> bool:
    """A loaded model in a file that gathers weights, though nothing in it turns ZeRO-3 on."""
    starts = facts.words("initialize", "zero-init", "arm-zero-init", "accelerator")
    return module.source is Source.LOADED and not m.file_has(starts)
