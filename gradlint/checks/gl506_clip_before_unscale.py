"""GL506: gradients are clipped while a GradScaler still scales them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain.marks import BackwardPass, Clipped, Scaled, Stepped, Unscaled
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL506", Need(Does.CLIP | Does.STEP))
def clip_before_unscale(t: Training) -> Iterator[Fault]:
    for clip in t.history.every(Clipped):
        steps = updates.after_clip(t, clip) if clip.is_plain else []
        for step in steps:
            yield from _still_scaled(t, clip, step, steps)


def _still_scaled(t: Training, clip: Clipped, step: Stepped, steps: list[Stepped]) -> Iterator[Fault]:
    now = clip.on(step.path)
    since, backward = _turn_began(t, now), t.last_backward(now)
    # Two tests that seem unrelated may be of one setting. Then this clipping may be the plain arm's.
    has_a_plain_arm = any(each.optimizer is step.optimizer and not each.by_scaler for each in steps)
    if has_a_plain_arm and not must(clip, step) and t.history.between(Unscaled, since, step.time):
        return
    is_unscaled = any(may(each, now) for each in t.history.between(Unscaled, since, clip.time))
    if is_unscaled or t.history.hides(Does.CLIP, backward.time if backward else 0, clip.time):
        return
    if step.by_scaler:
        found = fault("scaled", clip.site, SOMETIMES, (step.site, "they are unscaled only here"))
        unless = Does.NOTHING if backward else Does.BACKWARD  # the caller that makes the pass may unscale too
        yield replace(found, is_clear_cut=all(each.site is step.site for each in steps), unless=unless)
    for scaled in t.history.between(Scaled, backward.time if backward else 0, clip.time):
        yield fault("accelerate", clip.site, SOMETIMES, (scaled.site, "this scales the loss"))


def _turn_began(t: Training, now: Clipped) -> int:
    """With the last backward pass that it surely follows. Where each arm has its own, with the last step."""
    passes = (each for each in t.history.before(BackwardPass, now.time) if must(each, now))
    steps = t.history.before(Stepped, backward.time) if (backward := t.last_backward(now)) else iter(())
    return max(next((each.time for each in marks), 0) for marks in (passes, steps))
