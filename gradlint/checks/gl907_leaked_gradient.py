"""GL907: a gradient that was meant for other weights is stepped."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import BackwardPass, Mode, Stepped, Zeroed
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import bootstraps, graph, loss_inputs, modes, updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check

TARGET = "the target is made here"
MOST_TURNS = 4  # the other optimizers' steps that are looked back over


@check("GL907")
def leaked_gradient(t: Training) -> Iterator[Fault]:
    yield from _left_for_another(t)
    yield from _into_a_teacher(t)
    yield from _into_its_own_target(t)


def _into_its_own_target(t: Training) -> Iterator[Fault]:
    for loss, estimate in bootstraps.attached(t):
        if estimate.source and _gets_a_gradient(t, estimate):
            network = [each for each in t.above(estimate.source) if t.held(each, t.optimizers) is Holds.ALL]
            what = t.name(network[-1] if network else estimate.source)
            yield fault("target", loss.site, SOMETIMES, (estimate.site, TARGET), what=what)


def _into_a_teacher(t: Training) -> Iterator[Fault]:
    """Two networks may teach each other, so only one that is in eval mode for good counts as a teacher."""
    for switch, teacher in t.history.targets(Mode) if t.is_whole_program else ():
        if not switch.evaluates or modes.settings(t, teacher, switch.time) or t.history.round_of(switch.time):
            continue
        for loss, prediction in t.once(loss_inputs.losses):
            targets = (node for each in loss.inputs[1:] for node in t.certain.shared(each))
            runs = (e for e in targets if modes.is_layer_of(t, e, teacher) and e.time > switch.time)
            run = next(filter(t.requires_grad, runs), None)
            is_student = any(modes.is_layer_of(t, each, teacher) for each in t.attached(prediction))
            is_student |= any(
                each.evaluates for source in t.sources(prediction) for each in t.on(Mode, source)
            )
            if run and run.source and not is_student and _is_stepped(t, run.source, loss):
                found = fault(
                    "target",
                    loss.site,
                    SOMETIMES,
                    (run.site, TARGET),
                    what=t.name(teacher),
                )
                yield replace(found, is_clear_cut=len(loss.inputs) == 2)


def _is_stepped(t: Training, teacher: Obj, loss: Node) -> bool:
    """With this loss's gradient. An optimizer that trained it earlier does no harm."""
    passes = (each for each in t.passes if loss in t.attached(each.loss))
    return any(t.held(teacher, t.consumers(each)) is Holds.ALL for each in passes)


def _left_for_another(t: Training) -> Iterator[Fault]:
    if len(t.stepping) < 2:
        return
    steps = t.once(updates.by_hand)
    for number, (own, step) in enumerate(steps):
        earlier = [*reversed(steps[:number])]
        call = None if earlier or t.history.round_of(step.time) else t.history.call_of(step.time)
        # The first step of a call follows the last one of the call before.
        before = (pair for pair in (steps[:0:-1] if call else earlier) if may(pair[1], step))
        for other, theirs in islice(before, MOST_TURNS):
            if theirs.optimizer is step.optimizer:
                break
            if found := _left_by(t, other, theirs, own, step, call):
                yield found
                break


def _left_by(
    t: Training, other: BackwardPass, theirs: Stepped, own: BackwardPass, step: Stepped, call: Stretch | None
) -> Fault | None:
    optimizer = step.optimizer
    if other.site is own.site or other.is_partial:
        return None
    if not (must(other, step) and must(theirs, step) and must(own, step)):
        return None
    if not (part := _reached_by_both(t, other, own, theirs, optimizer)):
        return None
    stretches = [(other.time, float("inf")), (call.start, step.time)] if call else [(other.time, step.time)]
    is_cleared = any(t.clears(each, optimizer) for each in t.history.every(Zeroed))  # or else it is GL501
    if not is_cleared or any(_may_be_undone(t, optimizer, *each) for each in stretches):
        return None
    way = (own.site, "their own gradient is added here"), (step.site, "and both are applied here")
    found = fault("stale", other.site, SOMETIMES, *way, what=t.name(part))
    found = replace(found, is_clear_cut=_is_its_only_pass(t, other, own, optimizer))
    return replace(found, unless=ANYTHING) if call else found


def _may_be_undone(t: Training, optimizer: Obj, start: float, end: float) -> bool:
    if any(updates.may_clear(t, each, optimizer) for each in t.history.between(Zeroed, start, end)):
        return True
    return updates.may_be_done_unseen(t, Does.ZERO | Does.FREEZE, optimizer, start, end)


def _is_its_only_pass(t: Training, other: BackwardPass, own: BackwardPass, optimizer: Obj) -> bool:
    """Then nothing that it needs is lost by clearing just before that."""
    this = t.history.round_of(other.time, own.time)
    passes = t.history.between(BackwardPass, this.start, this.end) if this else []
    return {*passes} == {other, own} and all(each.path == own.path for each in t.steps(optimizer))


def _reached_by_both(
    t: Training, other: BackwardPass, own: BackwardPass, theirs: Stepped, optimizer: Obj
) -> Obj | None:
    """A part of this optimizer's alone. The other's loss must also train something else."""
    reached = (each for each in graph.followed(other.loss) if each.source and may(each, other))
    sources = [each.source for each in reached if each.source and _gets_a_gradient(t, each)]
    if not any(t.holds(theirs.optimizer, each) >= Holds.SOME for each in sources):
        return None
    if other.retains and any(t.holds(theirs.optimizer, each) for each in t.sources(own.loss)):
        return None  # one graph is kept for two losses, which both run through both
    for each in sources:
        is_its_own = t.holds(optimizer, each) is Holds.ALL and t.holds(theirs.optimizer, each) is Holds.NO
        if is_its_own and t.reaches(own, each):
            return next(
                (holder for holder in reversed(t.above(each)) if t.holds(optimizer, holder) is Holds.ALL),
                each,
            )
    return None


def _gets_a_gradient(t: Training, node: Node) -> bool:
    if node.effect != "unknown" or not node.source:
        return t.requires_grad(node)
    is_held = t.held(node.source, t.optimizers) >= Holds.SOME
    return is_held and not (t.may_be_frozen(node.source) or t.history.hides(Does.FREEZE))
