"""What is known about a parameter at the moment its `.grad` is used."""

from __future__ import annotations

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import BackwardPass, Engine, Exposed, GradRead, GradUse, Trainable, Zeroed
from gradlint.analysis.domain.values import NONE, Grad, Node, Obj, Source, Value, options, unknown
from gradlint.analysis.libraries import freezing, kinds, partitions
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.events import Certainty, Site, Step
from gradlint.syntax import tree

TESTED = object()  # on a tensor's `.grad`: it is compared with None


def of_tensor(m: Machine, node: Node | None, site: tree.Node, is_constant: bool = False) -> Value:
    result = unknown()
    m.record(GradRead(site, m.path, node, result, is_constant=is_constant))
    return result


def compared(left: Value, right: Value) -> None:
    if right != NONE:
        return
    for each in options(left):
        if isinstance(each, Obj) and each.source is Source.COMPUTED and not each.node:
            each.attrs[TESTED] = NONE


def use(m: Machine, grad: Grad, site: tree.Node, bears_none: bool = False, only_clears: bool = False) -> None:
    parameter = grad.parameter
    is_shown, is_measured = bears_none or only_clears, getattr(site, "called", "") == "norm"
    read = GradRead(
        site,
        m.path,
        is_shown=is_shown,
        is_measured=is_measured,
        is_named=bool(parameter.name),
        taken=grad.time,
    )
    m.record(read, parameter.owner)
    passed = freezing.selection(m, parameter)
    known = passed | m.path
    is_selected = parameter.picked or any(not _guards(claim, grad) for claim, _ in passed)
    freeze, frozen = _freeze(m, parameter.owner)
    bears_none = bears_none or (paths.Guard(parameter.identity, "grad"), True) in known
    cleared_by, cleared = _cleared(m, parameter.owner, passed)
    may_be_replaced = bears_none or not grad.site.span().shares_a_row(site.span())
    if cleared_by and (
        (bears_none and only_clears) or (may_be_replaced and m.mentions(facts.words("full-gradient")))
    ):
        return  # it needs no gradient, or has a fallback for DeepSpeed
    is_tested = (paths.Guard(parameter.identity, "requires_grad"), True) in known
    m.record(
        GradUse(
            site,
            m.path,
            parameter.site,
            grad.site,
            in_loop=not parameter.name and not parameter.picked,
            bears_none=bears_none,
            trainable=is_tested or _is_plainly_trainable(m, parameter.owner),
            freeze=freeze,
            freeze_certainty=Certainty.UNSETTLED if is_selected else frozen,
            cleared_by=cleared_by,
            cleared_certainty=cleared,
            is_selected=is_selected,
            is_misguarded=(paths.Guard(parameter.identity, "itself"), True) in known,
        )
    )


def _is_plainly_trainable(m: Machine, module: Obj) -> bool:
    """Whether all of it was built in sight, where nothing has frozen it."""
    family = (*structure.above(module), *structure.below(module))
    is_touched = any(m.marks(each, kind) for each in family for kind in (Trainable, Exposed))
    return not is_touched and all(each.source is Source.BUILT for each in family)


def _guards(claim: object, grad: Grad) -> bool:
    return isinstance(claim, paths.Guard) and claim.parameter == grad.parameter.identity


def _cleared(m: Machine, module: Obj, passed: paths.Path) -> tuple[tuple[Step, ...], Certainty]:
    """Whether a DeepSpeed engine has taken the module's gradients away, and the way to that."""
    engines = [mark for each in structure.above(module) for mark in m.marks(each, Engine)]
    for engine in reversed(engines):
        passes = [each for each in m.marks(m.world, BackwardPass) if each.time > engine.time]
        stage = engine.setup.zero.stage
        if not passes or partitions.depends_on_deepspeed(m, engine, passed):
            continue
        if passes[-1].by == "tensor" and not engine.path <= m.path:
            continue  # the author's way without an engine
        if (stage or 0) >= 2:
            by_stage = Certainty.ALWAYS
        elif passes[-1].by == "accelerate" and not _is_accumulating(m):
            by_stage = Certainty.SOMETIMES
        elif passes[-1].by == "accelerate" or stage == 0:
            continue
        else:  # stage 1 keeps `.grad` between the steps of an accumulation
            by_stage = Certainty.SOMETIMES if stage or engine.setup.zero.is_chosen else Certainty.UNSETTLED
        why = Step(passes[-1].site, "DeepSpeed clears every `.grad` in this backward"), *engine.setup.zero.why
        return why, paths.weakest(by_stage, engine.setup.certainty, paths.certainty(engine.path, m.path))
    return (), Certainty.UNSETTLED


def _is_accumulating(m: Machine) -> bool:
    """Whether the path says that the last backward did not step."""
    flags = (claim for claim, truth in m.path if isinstance(claim, Obj) and not truth)
    return any(fact and "steps" in fact.traits for fact in (facts.for_attribute(f.label) for f in flags))


def _freeze(m: Machine, module: Obj) -> tuple[Site | None, Certainty]:
    """The freeze that most surely still holds for one of the module's parameters."""
    above, below = structure.above(module), structure.below(module)
    family = dict.fromkeys(each for ancestor in above for each in structure.below(ancestor))
    settings = [(each, mark) for each in family for mark in m.marks(each, Trainable)]
    escapes = [mark for each in family for mark in m.marks(each, Exposed)]
    first_backward = next(iter(m.marks(m.world, BackwardPass)), None)
    is_filled = _may_be_filled(m)
    found: list[tuple[Site | None, Certainty]] = []
    for frozen, mark in sorted(settings, key=lambda setting: -setting[1].time):
        if mark.value or not (frozen in above or frozen in below):
            continue
        thaws = [
            (each, later) for each, later in settings if later.time > mark.time and later.value is not False
        ]
        covering = {*above, *structure.above(frozen)}
        if any(
            each in covering and t.value and t.whole and t.path <= mark.path | m.path for each, t in thaws
        ):
            continue
        doubtful = (
            mark.value is None
            or is_filled
            or any(escape.time > mark.time for escape in escapes)
            or (first_backward is not None and first_backward.time < mark.time)  # an old `.grad` may remain
            or (frozen not in below and (not mark.whole or bool(thaws)))
            or _may_be_thawed(frozen, mark, thaws)
        )
        sure = paths.certainty(mark.path, m.path) if mark.whole else Certainty.SOMETIMES
        found.append((mark.site, Certainty.UNSETTLED if doubtful else sure))
    return min(found, key=lambda each: list(Certainty).index(each[1]), default=(None, Certainty.UNSETTLED))


def _may_be_filled(m: Machine) -> bool:
    """Whether a `.grad` has been assigned since the last backward pass, before this loop."""
    passes = m.marks(m.world, BackwardPass)
    if not (passes and m.frame.loops):
        return False
    since, until = passes[-1].time, m.frame.loops[-1].start.time
    return any(each.is_by_hand for each in m.history.between(Zeroed, since, until))


def _may_be_thawed(frozen: Obj, mark: Trainable, thaws: list[tuple[Obj, Trainable]]) -> bool:
    """Whether later unfreezes may, between them, have reached all that the freeze did."""
    above, below = structure.above(frozen), structure.below(frozen)
    near = [
        (each, t) for each, t in thaws if each in above or each in below or kinds.may_be_same(each, frozen)
    ]
    if not near:
        return False
    if not mark.whole or any(each not in below or thaw.value is None for each, thaw in near):
        return True
    if any(
        thaw.whole and (each is frozen or (each.parent is frozen and "?" in each.label))
        for each, thaw in near
    ):
        return True
    thawed = {each for each, _ in near}
    parts = [child for _, child in structure.children(frozen) if child.is_module]
    if parts:
        return all(thawed.intersection(structure.below(part)) for part in parts)
    return frozen.parent is not None or (frozen.source is Source.BUILT and frozen.type.startswith("torch."))
