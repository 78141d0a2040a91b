"""GL506: gradients are clipped while a GradScaler still scales them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain.marks import Clipped, Scaled, Stepped, Unscaled
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL506", Need(Does.CLIP | Does.STEP))
def clip_before_unscale(t: Training) -> Iterator[Fault]:
    for clip in t.history.every(Clipped):
        steps = updates.after_clip(t, clip) if clip.is_plain else []
        for step in steps:
            yield from _still_scaled(t, clip, step, is_the_only_one=all(e.site is step.site for e in steps))


def _still_scaled(t: Training, clip: Clipped, step: Stepped, is_the_only_one: bool) -> Iterator[Fault]:
    """In a run that takes this step. Another branch may have a backward pass of its own."""
    now = clip.on(step.path)
    since = backward.time if (backward := t.last_backward(now)) else 0
    is_unscaled = any(may(each, now) for each in t.history.between(Unscaled, since, clip.time))
    if is_unscaled or t.history.hides(Does.CLIP, since, clip.time):
        return
    if step.by_scaler:
        found = fault("scaled", clip.site, SOMETIMES, (step.site, "they are unscaled only here"))
        unless = Does.NOTHING if backward else Does.BACKWARD  # the caller that makes the pass may unscale too
        yield replace(found, is_clear_cut=is_the_only_one, unless=unless)
    for scaled in t.history.between(Scaled, since, clip.time):
        yield fault("accelerate", clip.site, SOMETIMES, (scaled.site, "this scales the loss"))
