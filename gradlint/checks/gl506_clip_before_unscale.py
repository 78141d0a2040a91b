"""GL506: gradients are clipped while a GradScaler still scales them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain.marks import Clipped, Scaled, Unscaled
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL506", Need(Does.CLIP | Does.STEP))
def clip_before_unscale(t: Training) -> Iterator[Fault]:
    for clip in t.history.every(Clipped):
        since = backward.time if (backward := t.last_backward(clip)) else 0
        is_unscaled = any(may(each, clip) for each in t.history.between(Unscaled, since, clip.time))
        if not clip.is_plain or is_unscaled or t.history.hides(Does.CLIP, since, clip.time):
            continue
        steps = updates.after_clip(t, clip)
        for step in (each for each in steps if each.by_scaler):
            found = fault("scaled", clip.site, SOMETIMES, (step.site, "they are unscaled only here"))
            yield replace(found, is_clear_cut=all(each.site is step.site for each in steps))
        if steps:
            for scaled in t.history.between(Scaled, since, clip.time):
                yield fault("accelerate", clip.site, SOMETIMES, (scaled.site, "this scales the loss"))
