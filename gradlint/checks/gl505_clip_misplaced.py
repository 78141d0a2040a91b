"""GL505: gradients are clipped where no step applies them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import configured, paths, structure
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import Accumulates, BackwardPass, Clipped, Stepped, Zeroed
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Const, Obj
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework
from gradlint.core import facts


@check("GL505", in_a_framework(Does.CLIP))
def clip_misplaced(t: Training) -> Iterator[Fault]:
    for clip in t.history.every(Clipped):
        yield from _misplaced(t, clip)


def _misplaced(t: Training, clip: Clipped) -> Iterator[Fault]:
    history, backward, following = t.history, t.last_backward(clip), t.next_backward(clip)
    steps = updates.after_clip(t, clip)
    if following and following.by == "framework" and not backward:
        yield fault("before-backward", clip.site, SOMETIMES, (following.site, following.says))
    if backward and len(steps) == 1 and _clips_a_partial_sum(t, backward, clip, steps[0]):
        yield fault("partial", clip.site, SOMETIMES, (steps[0].site, "the optimizer steps only here"))
    if backward and steps:
        yield from _within_an_accumulation(t, backward, clip, steps[0])
    is_applied = any(each.optimizer.type or not backward for each in steps)
    if is_applied or history.hides(Does.BACKWARD | Does.STEP, backward.time if backward else 0):
        return
    if backward and not steps and (other := _step_for_other_weights(t, backward, clip)):
        yield fault("other", clip.site, SOMETIMES, (other.site, "this steps other parameters"))
    elif following and not steps and _is_early(t, backward, clip, following):
        yield fault("before-backward", clip.site, SOMETIMES, (following.site, following.says))
    elif backward:
        for step in history.between(Stepped, backward.time, clip.time):
            is_own = any(t.holds(step.optimizer, each) >= Holds.SOME for each in clip.modules)
            is_a_detour = bool(steps) and not must(backward, clip)  # a branch has trained by itself
            if (
                must(step, backward, clip)
                and not is_a_detour
                and (is_own or (not steps and updates.bears_on(t, step.optimizer, clip)))
            ):
                yield fault("after-step", clip.site, SOMETIMES, (step.site, updates.STEPS))
                return


def _step_for_other_weights(t: Training, backward: BackwardPass, clip: Clipped) -> Stepped | None:
    """The step that follows, if the clipped model has no part in it or in its backward pass."""
    step = next(t.history.after(Stepped, clip.time), None)
    if not (step and clip.modules and t.last_backward(step) is backward and must(step, clip)):
        return None
    sources = [each.source for each in t.attached(backward.loss) if each.source and each.effect != "given"]
    is_apart = not any(t.overlap(one, other) for one in clip.modules for other in sources)
    is_clipped_too = any(
        updates.bears_on(t, step.optimizer, each)
        for each in t.history.between(Clipped, backward.time, step.time)
    )
    return step if sources and is_apart and not is_clipped_too else None


def _is_early(t: Training, backward: BackwardPass | None, clip: Clipped, following: BackwardPass) -> bool:
    """Whether the step's backward pass is yet to come, and the gradients are cleared for it."""
    if this := t.history.round_of(clip.time):
        is_first = following.time in this and not (backward and backward.time in this)
        zeroes = t.history.between(Zeroed, this.start, this.end) if is_first else []
        if zeroes and _ends_unclipped(t, clip, following, this):
            return True
    elif not (backward or t.history.is_script or t.history.between(Clipped, following.time, float("inf"))):
        return may(clip, following)  # whatever its caller does, this pass's gradients stay unclipped
    else:
        zeroes = [] if backward else t.history.between(Zeroed, 0, clip.time)
    return any(must(each, clip, following) for each in zeroes)


def _ends_unclipped(t: Training, clip: Clipped, following: BackwardPass, this: Stretch) -> bool:
    """Whether an accumulation's last backward pass comes between the only clipping and the step."""
    steps = t.history.between(Stepped, following.time, this.end)
    is_stepped = any(
        may(each, clip, following) and updates.bears_on(t, each.optimizer, clip) for each in steps
    )
    return is_stepped and not any(may(each, clip) for each in t.history.between(Clipped, clip.time, this.end))


def _clips_a_partial_sum(t: Training, backward: BackwardPass, clip: Clipped, step: Stepped) -> bool:
    this = t.history.round_of(clip.time) or t.history.call_of(clip.time)
    if not (this and backward.time in this and clip.is_plain and must(clip, backward)):
        return False
    accumulates = not any(must(each, backward) for each in t.history.between(Zeroed, this.start, this.end))
    return accumulates and updates.counts_batches(step.path - clip.path)


def _within_an_accumulation(
    t: Training, backward: BackwardPass, clip: Clipped, step: Stepped
) -> Iterator[Fault]:
    """An accelerator accumulates, and only the program's settings decide if it clips."""
    this = t.history.round_of(backward.time, clip.time)
    tests = [each for claim, _ in clip.path - backward.path for each in paths.subjects(claim)]
    if not this or any(isinstance(each, Obj) and _tells_batches_apart(each, this) for each in tests):
        return
    for block in t.history.between(Accumulates, this.start, backward.time):
        known = configured.known(block.batches)
        if block.owner is None and must(block, backward) and not (known and known.value == Const(1)):
            way = step.site, "this steps only after the last batch"
            yield fault("partial", clip.site, SOMETIMES if known else UNSETTLED, way)


def _tells_batches_apart(subject: Obj, this: Stretch) -> bool:
    fact = facts.for_attribute(subject.label)
    return structure.lineage(subject)[0].born in this or (fact is not None and "steps" in fact.traits)
