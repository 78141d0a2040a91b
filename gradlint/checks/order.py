"""GL501 to GL507: backward, clipping, the step and `zero_grad` are in the wrong order, or one is missing."""

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import (
    Accumulates,
    BackwardPass,
    Clipped,
    Engine,
    Escaped,
    GradRead,
    Scaled,
    Spent,
    Stepped,
    Unscaled,
    Written,
    Zeroed,
)
from gradlint.analysis.domain.values import Obj
from gradlint.checks.queries.common import ALWAYS, SOMETIMES, UNSETTLED, Moment, fault, may, must
from gradlint.checks.queries.training import Holds, Training
from gradlint.core.events import Fault

STEPS = "the optimizer steps here"
NEVER = float("inf")


def review(t: Training) -> Iterator[Fault]:
    for step in t.history.every(Stepped) if not t.history.every(Engine) else ():
        backward = _last_backward(t, step)
        if backward and backward.by in ("tensor", "accelerate") and not step.optimizer.is_module:
            yield from _never_cleared(t, backward, step)
            yield from _cleared_too_soon(t, backward, step)
            yield from _accumulation(t, backward, step)
    yield from _never_stepped(t)
    for clip in t.history.every(Clipped):
        yield from _clipping(t, clip)
    for spent in t.history.every(Spent):
        way = (spent.made, "it is made here"), (spent.first.site, "and used up here")
        yield fault("GL507", "spent", spent.site, ALWAYS if must(spent.first, spent) else SOMETIMES, *way)


def _last_backward(t: Training, now: Moment) -> BackwardPass | None:
    return next((each for each in reversed(t.passes) if each.time < now.time and may(each, now)), None)


def _is_out_of_sight(t: Training, optimizer: Obj, start: float, end: float) -> bool:
    """Whether unknown code had the optimizer, or what it holds, in this stretch."""
    return any(
        start < mark.time < end
        and (target in t.above(optimizer) or (target.is_module and t.holds(optimizer, target)))
        for mark, target in t.history.targets(Escaped)
    )


def _never_cleared(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history, optimizer = t.history, step.optimizer
    this = history.round_of(backward.time, step.time)
    if not (this and this.loop and this is history.round_of(step.time) and history.is_complete):
        return
    loop, is_known = this.loop, bool(t.settings(optimizer))
    rounds = [each for each in history.rounds if each.loop is loop]
    if not this.repeats or not all(any(s.time in each for s in t.steps(optimizer)) for each in rounds):
        return
    if optimizer.born > loop.start and (is_known or optimizer.label.startswith("[")):
        return
    zeroes = history.between(Zeroed, loop.start, loop.end) if is_known else history.every(Zeroed)
    is_hidden = _is_out_of_sight(t, optimizer, loop.start if is_known else 0, loop.end)
    if not (is_hidden or any(t.may_clear(each, optimizer) and may(each, step) for each in zeroes)):
        certainty = SOMETIMES if is_known else UNSETTLED
        yield fault("GL501", "missing", step.site, certainty, (backward.site, backward.says))


def _cleared_too_soon(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history, optimizer = t.history, step.optimizer
    zeroes = history.between(Zeroed, backward.time, step.time)
    is_applied = any(backward.time < each.time < step.time for each in t.steps(optimizer))
    if is_applied or any(each.subject is None for each in zeroes):  # gradients may be set by hand
        return
    if _is_out_of_sight(t, optimizer, backward.time, step.time) or not history.is_complete:
        return
    for zero in zeroes:
        this = history.round_of(zero.time, step.time)
        is_same_round = not this or backward.time in this or len(t.steps(optimizer)) == 1
        if is_same_round and t.clears(zero, optimizer) and must(zero, backward, step):
            way = (backward.site, backward.says), (step.site, STEPS)
            yield fault("GL502", "between", zero.site, ALWAYS, *way)


def _accumulation(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history = t.history
    this = history.round_of(backward.time)
    if not this or history.between(GradRead, this.start, this.end):
        return
    if any(each.loop is this.loop and each.start > this.start for each in history.rounds):
        return  # a flag that guards `zero_grad` has its first value in the first round
    blocks = history.between(Accumulates, this.start, backward.time)
    for zero in history.between(Zeroed, this.start, this.end):
        if not (t.clears(zero, step.optimizer) and must(zero, backward)):
            continue
        way = (backward.site, backward.says), (step.site, STEPS)
        if step.time in this and any(_is_periodic(claim) for claim, _ in step.path - backward.path):
            if all(may(each, step) for each in t.steps(step.optimizer) if each.time in this):
                yield fault("GL503", "periodic", zero.site, SOMETIMES, *way)
        elif step.time in this and blocks and blocks[-1].time < zero.time < backward.time:
            yield fault("GL503", "accelerate", zero.site, SOMETIMES, *way)
        elif step.time in this and blocks and zero.subject and zero.subject.is_module:
            yield fault("GL503", "model", zero.site, SOMETIMES, *way)
        elif this.loop and this.repeats and step.time > this.loop.end and zero.time < backward.time:
            is_stepped_inside = history.between(Stepped, this.loop.start, this.loop.end)
            if not is_stepped_inside and history.round_of(step.time, backward.time):
                yield fault("GL503", "inner-loop", zero.site, SOMETIMES, *way)


def _is_periodic(claim: object) -> bool:
    return any(isinstance(each, Obj) and each.label == paths.REMAINDER for each in paths.subjects(claim))


def _never_stepped(t: Training) -> Iterator[Fault]:
    stepped = [each for each in t.optimizers if t.steps(each)]
    if not t.is_whole_program or not all(map(t.settings, stepped)):
        return
    for optimizer in t.optimizers:
        if optimizer in stepped or t.on(Escaped, optimizer) or not (settings := t.settings(optimizer)):
            continue
        zeroes = [each for each in t.history.every(Zeroed) if t.clears(each, optimizer)]
        for zero in zeroes:
            this = t.history.round_of(zero.time)
            for backward in t.history.between(BackwardPass, this.start, this.end) if this else ():
                trained = [
                    each for each in t.sources(backward.loss) if t.holds(optimizer, each) >= Holds.SOME
                ]
                is_updated = any(
                    t.held(each, stepped)
                    or t.near(GradRead, each)
                    or (t.near(Written, each) and not t.is_fresh(each))
                    for each in trained
                )
                if trained and not is_updated and not t.reads_tensor_gradients:
                    way = (backward.site, backward.says), (zero.site, zero.says)
                    yield fault("GL504", "missing", settings[0].site, SOMETIMES, *way)
                    break


def _clipping(t: Training, clip: Clipped) -> Iterator[Fault]:
    history, backward = t.history, _last_backward(t, clip)
    since = backward.time if backward else 0
    following = next((each for each in t.passes if each.time > clip.time and may(each, clip)), None)
    until = following.time if following else NEVER
    steps = [
        each
        for each in history.between(Stepped, clip.time, until)
        if may(each, clip) and _bears_on(t, each.optimizer, clip)
    ]
    if clip.is_plain and not any(may(each, clip) for each in history.between(Unscaled, since, clip.time)):
        for step in (each for each in steps if each.by_scaler):
            way = step.site, "they are unscaled only here"
            is_alone = all(each.site is step.site for each in steps)
            yield replace(fault("GL506", "scaled", clip.site, SOMETIMES, way), is_clear_cut=is_alone)
        for scaled in history.between(Scaled, since, clip.time) if steps else ():
            yield fault("GL506", "accelerate", clip.site, SOMETIMES, (scaled.site, "this scales the loss"))
    if following and following.by == "framework" and not backward:
        yield fault("GL505", "before-backward", clip.site, SOMETIMES, (following.site, following.says))
    if backward and len(steps) == 1 and _clips_a_partial_sum(t, backward, clip, steps[0]):
        yield fault(
            "GL505", "partial", clip.site, SOMETIMES, (steps[0].site, "the optimizer steps only here")
        )
    if any(each.optimizer.type or not backward for each in steps) or not history.is_complete:
        return
    is_after_unknown = bool(steps)
    for step in history.between(Stepped, since, clip.time) if backward else ():
        is_own = any(t.holds(step.optimizer, each) >= Holds.SOME for each in clip.modules)
        if (
            backward
            and must(step, backward, clip)
            and (is_own or (not is_after_unknown and _bears_on(t, step.optimizer, clip)))
        ):
            yield fault("GL505", "after-step", clip.site, SOMETIMES, (step.site, STEPS))
            return
    this = history.round_of(clip.time)
    if (
        following
        and this
        and following.time in this
        and not steps
        and not (backward and backward.time in this)
    ):
        zeroes = history.between(Zeroed, this.start, this.end)
        if any(must(each, clip, following) for each in zeroes):
            yield fault("GL505", "before-backward", clip.site, SOMETIMES, (following.site, following.says))


def _clips_a_partial_sum(t: Training, backward: BackwardPass, clip: Clipped, step: Stepped) -> bool:
    this = t.history.round_of(clip.time)
    if not (this and backward.time in this and clip.is_plain and must(clip, backward)):
        return False
    accumulates = not any(must(each, backward) for each in t.history.between(Zeroed, this.start, this.end))
    return accumulates and any(_is_periodic(claim) for claim, _ in step.path - clip.path)


def _bears_on(t: Training, optimizer: Obj, clip: Clipped) -> bool:
    return not clip.modules or any(t.holds(optimizer, each) for each in clip.modules)
