"""GL513: a GradScaler takes part in only some of the backward pass, the step and the update."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import (
    BackwardPass,
    GradRead,
    LossScaled,
    ScaleUpdated,
    Stepped,
    Unscaled,
    Zeroed,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj
from gradlint.analysis.libraries import kinds
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core import facts
from gradlint.syntax import tree


@check("GL513", Need(Does.BACKWARD | Does.STEP))
def scaler_left_out(t: Training) -> Iterator[Fault]:
    if not (t.history.every(LossScaled) or any(each.scaler for each in t.history.every(Stepped))):
        return
    for backward, step in t.once(updates.by_hand):
        if backward.by != "tensor":
            continue
        if step.scaler:
            yield from _never_scaled(t, step, step.scaler)
            yield from _never_updated(t, backward, step, step.scaler)
        elif not step.by_scaler and t.is_made_or_cleared(step.optimizer) and _is_written_out(step):
            yield from _stepped_twice(t, step)
            yield from _still_scaled(t, backward, step)


def _stepped_twice(t: Training, plain: Stepped) -> Iterator[Fault]:
    for other in t.steps(plain.optimizer):
        if not (other.scaler and (must(other, plain) or must(plain, other))):
            continue
        first, second = sorted((other, plain), key=lambda each: each.time)
        backward = t.last_backward(second.on(first.path))
        if backward and backward.time < first.time and not _may_be_cleared(t, backward, second):
            yield fault("twice", plain.site, SOMETIMES, (other.site, "the scaler steps it here"))


def _may_be_cleared(t: Training, backward: BackwardPass, step: Stepped) -> bool:
    stretch = backward.time, step.time
    return bool(t.history.between(Zeroed, *stretch)) or t.history.hides(Does.BACKWARD | Does.ZERO, *stretch)


def _still_scaled(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    """A program that also steps through the scaler may keep the plain step for when that is off."""
    history = t.history
    passes = _applied_by(t, step)
    scalings = [*filter(None, (_scaling_of(t, each) for each in passes))]
    plain = (each for each in passes if scalings and not _scaling_of(t, each))
    if not scalings or any(may(each, scalings[-1]) for each in plain):
        return
    if any(each.by_scaler for each in t.steps(step.optimizer)):
        return
    this = history.round_of(backward.time)
    if (
        this
        and step.time not in this
        and any(e.scaler for e in history.between(Stepped, backward.time, this.end))
    ):
        return  # the loop has stepped, so what comes after it is a scheduler
    since = min(scalings[-1].time, backward.time)
    if any(history.between(kind, since, step.time) for kind in (Unscaled, GradRead)):
        return  # it may be unscaled by hand
    if updates.may_be_done_unseen(t, Does.CLIP | Does.READ_GRAD, step.optimizer, since, step.time):
        return
    if _is_a_scaler(t, scalings[-1].scaler):
        yield fault("scaled", step.site, SOMETIMES, (scalings[-1].site, "the loss is scaled here"))


def _never_scaled(t: Training, step: Stepped, scaler: Obj) -> Iterator[Fault]:
    """Beside a scaled pass, a plain one may be for when the scaler is off, or for another optimizer."""
    passes, since = _applied_by(t, step), _last_reset(t, step)
    plain = [each for each in passes if not _may_be_scaled(t, each)]
    if plain != passes:
        is_sure = any(_scaling_of(t, each) and must(each, step) for each in passes)
        plain = [each for each in plain if is_sure and _serves_only(t, each, step)]
    own = {each.site for each in t.history.every(LossScaled)}
    is_lent = any(since < each.time < step.time and each.site not in own for each in t.on(t.exposure, scaler))
    if plain and not (is_lent or t.history.hides(Does.BACKWARD, since, step.time)):
        way = step.site, "the scaler divides the gradients here"
        yield fault("unscaled", plain[-1].site, SOMETIMES, way)


def _serves_only(t: Training, backward: BackwardPass, step: Stepped) -> bool:
    """Whether its gradients are for no other optimizer, and are not read or cleared on the way."""
    is_used = any(t.history.between(kind, backward.time, step.time) for kind in (GradRead, Zeroed))
    steps = t.history.between(Stepped, backward.time, t.end_of_turn(step))
    others = (each for each in steps if not each.by_scaler and t.is_made_or_cleared(each.optimizer))
    return not (backward.is_partial or is_used or any(others))


def _never_updated(t: Training, backward: BackwardPass, step: Stepped, scaler: Obj) -> Iterator[Fault]:
    this = t.history.round_of(backward.time, step.time)
    if not (this and this.repeats and kinds.is_scaler(scaler)) or scaler.born in this:
        return
    others = (method for method, _ in updates.methods_not_run(t))
    if any(each.has(facts.words("update-scale")) or updates.passes_itself_on(each) for each in others):
        return  # the loop may go over optimizers, within one step of the caller's
    is_first = not any(each.scaler is scaler for each in t.history.between(Stepped, this.start, step.time))
    is_seldom = all(updates.counts_batches(each.path - step.path) for each in t.history.every(ScaleUpdated))
    is_every_batch = not (updates.counts_batches(step.path - backward.path) and t.history.every(ScaleUpdated))
    if is_first and is_seldom and is_every_batch and not t.on(t.exposure, scaler):
        yield fault("update", step.site, SOMETIMES)


def _applied_by(t: Training, step: Stepped) -> list[BackwardPass]:
    passes = t.history.between(BackwardPass, _last_reset(t, step), step.time)
    return [each for each in passes if may(each, step)]


def _last_reset(t: Training, step: Stepped) -> int:
    zeroes = (each for each in t.history.every(Zeroed) if t.clears(each, step.optimizer))
    marks = (*zeroes, *t.steps(step.optimizer))
    return max((each.time for each in marks if each.time < step.time and must(each, step)), default=0)


def _scaling_of(t: Training, backward: BackwardPass) -> LossScaled | None:
    last = next(t.history.before(LossScaled, backward.time), None)
    is_its_own = last and (last.loss is backward.loss or last.site in [*tree.calls(backward.site)])
    return last if last and is_its_own and must(last, backward) else None


def _may_be_scaled(t: Training, backward: BackwardPass) -> bool:
    since = earlier.time if (earlier := t.last_backward(backward)) else 0
    behind = t.attached(backward.loss)
    scalings = (each for each in t.history.before(LossScaled, backward.time) if may(each, backward))
    return (
        not backward.is_of_a_scalar
        or any(each.time > since or each.loss in behind for each in scalings)
        or any(each.name == "scale" and each.effect == "unknown" for each in behind)
    )


def _is_a_scaler(t: Training, value: Obj) -> bool:
    """By its class or its `step`. Beside autocast, its scaling of a loss is enough."""
    is_stepping = any(each.scaler is value for each in t.history.every(Stepped))
    return kinds.is_scaler(value) or is_stepping or (t.uses("autocasts") and not (value.cls or value.type))


def _is_written_out(step: Stepped) -> bool:
    """A framework that steps, as Trainer does, uses its own scaler."""
    return isinstance(step.site, tree.Call) and step.site.called in facts.words("step")
