"""GL505: gradients are clipped where no step applies them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import BackwardPass, Clipped, Stepped, Zeroed
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.training import Holds, Training
from gradlint.checks.registry import check, in_a_framework


@check("GL505", in_a_framework(Does.CLIP))
def clip_misplaced(t: Training) -> Iterator[Fault]:
    for clip in t.history.every(Clipped):
        yield from _misplaced(t, clip)


def _misplaced(t: Training, clip: Clipped) -> Iterator[Fault]:
    history, backward = t.history, t.last_backward(clip)
    since = backward.time if backward else 0
    following = t.next_backward(clip)
    steps = updates.after_clip(t, clip)
    if following and following.by == "framework" and not backward:
        yield fault("before-backward", clip.site, SOMETIMES, (following.site, following.says))
    if backward and len(steps) == 1 and _clips_a_partial_sum(t, backward, clip, steps[0]):
        yield fault("partial", clip.site, SOMETIMES, (steps[0].site, "the optimizer steps only here"))
    if any(each.optimizer.type or not backward for each in steps) or history.hides(
        Does.BACKWARD | Does.STEP, since
    ):
        return
    is_after_unknown = bool(steps)
    for step in history.between(Stepped, since, clip.time) if backward else ():
        is_own = any(t.holds(step.optimizer, each) >= Holds.SOME for each in clip.modules)
        if (
            backward
            and must(step, backward, clip)
            and (is_own or (not is_after_unknown and updates.bears_on(t, step.optimizer, clip)))
        ):
            yield fault("after-step", clip.site, SOMETIMES, (step.site, updates.STEPS))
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
            yield fault("before-backward", clip.site, SOMETIMES, (following.site, following.says))


def _clips_a_partial_sum(t: Training, backward: BackwardPass, clip: Clipped, step: Stepped) -> bool:
    this = t.history.round_of(clip.time)
    if not (this and backward.time in this and clip.is_plain and must(clip, backward)):
        return False
    accumulates = not any(must(each, backward) for each in t.history.between(Zeroed, this.start, this.end))
    return accumulates and any(updates.is_periodic(claim) for claim, _ in step.path - clip.path)
