"""The steps of a training loop, and what comes between them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import BackwardPass, Clipped, Engine, Stepped
from gradlint.analysis.domain.values import Obj
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training

STEPS = "the optimizer steps here"


def is_out_of_sight(t: Training, optimizer: Obj, start: float, end: float) -> bool:
    """Whether unknown code had the optimizer, or what it holds, in this stretch."""
    return any(
        start < mark.time < end
        and (target in t.above(optimizer) or (target.is_module and t.holds(optimizer, target)))
        for mark, target in t.history.targets(t.exposure)
    )


def is_periodic(claim: object) -> bool:
    return any(isinstance(each, Obj) and each.label == paths.REMAINDER for each in paths.subjects(claim))


def bears_on(t: Training, optimizer: Obj, clip: Clipped) -> bool:
    return not clip.modules or any(t.holds(optimizer, each) for each in clip.modules)


def by_hand(t: Training) -> Iterator[tuple[BackwardPass, Stepped]]:
    """The steps that the program makes itself, each with the backward pass before it."""
    if not t.history.every(Engine):
        for step in t.history.every(Stepped):
            backward = t.last_backward(step)
            if backward and backward.by in ("tensor", "accelerate") and not step.optimizer.is_module:
                yield backward, step


def after_clip(t: Training, clip: Clipped) -> list[Stepped]:
    """The steps that apply the clipped gradients."""
    following = t.next_backward(clip)
    steps = t.history.between(Stepped, clip.time, following.time if following else float("inf"))
    return [each for each in steps if may(each, clip) and bears_on(t, each.optimizer, clip)]
