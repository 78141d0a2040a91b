"""GL504: an optimizer never steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.joins import ONE_OF_MANY
from gradlint.analysis.domain.marks import (
    BackwardPass,
    BadHook,
    Clipped,
    Engine,
    GradRead,
    HandedOver,
    Stepped,
    Written,
    Zeroed,
)
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import NONE, Mark, Obj, options
from gradlint.analysis.libraries import kinds, tensors
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import lopsided, updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core import facts


@check("GL504", unless=Does.STEP)
def missing_step(t: Training) -> Iterator[Fault]:
    for mark in t.history.every(BadHook):
        if mark.how == "no-step":
            yield fault("manual", mark.site, SOMETIMES, *((each.site, each.says) for each in t.passes[-1:]))
    if t.history.every(Engine) or t.reads_tensor_gradients or t.uses("hooks-gradients"):
        return
    yield from _forgotten(t)
    yield from _under_a_setting(t)
    for optimizer, zero in _cleared_in_vain(t):
        if not facts.words("step").isdisjoint(optimizer.attrs):
            continue  # the method has been replaced
        this = t.history.round_of(zero.time)
        start, end = (this.start, this.end) if this else (0, float("inf"))
        for backward in t.history.between(BackwardPass, start, end):
            if (
                may(backward, zero)
                and updates.is_plain(t, backward)
                and not _is_a_trial(t, optimizer, backward)
                and _is_wasted(t, optimizer, zero, backward)
            ):
                made = t.settings(optimizer)[:1]
                way = (backward.site, backward.says), (zero.site, zero.says)
                is_sure = (
                    (this and this.repeats)
                    or t.is_whole_program
                    or (
                        _is_set_by_its_class(t, optimizer)
                        and updates.is_left_by_its_class(t, optimizer, Does.STEP)
                    )
                )
                if not is_sure and updates.is_done_by_its_class(t, optimizer, Does.STEP):
                    break  # the method may be the step's closure
                found = fault(
                    "missing", made[0].site if made else zero.site, SOMETIMES if is_sure else UNSETTLED, *way
                )
                yield found if this else replace(found, unless=ANYTHING)
                break


def _forgotten(t: Training) -> Iterator[Fault]:
    """An optimizer is made and its model trained, and nothing steps or clears it."""
    for optimizer in t.optimizers:
        if optimizer in t.stepping or t.is_cleared(optimizer) or not _is_surely_one(t, optimizer):
            continue
        is_left = _is_set_by_its_class(t, optimizer) and updates.is_left_by_its_class(t, optimizer, Does.STEP)
        if not (is_left or t.is_whole_program):
            continue
        if updates.may_be_done_unseen(t, Does.STEP, optimizer, 0, float("inf")) or t.history.every(GradRead):
            continue
        made = t.settings(optimizer)[0]
        for backward in (each for each in t.passes if updates.is_plain(t, each) and may(each, made)):
            this, sources = t.history.round_of(backward.time), t.sources(backward.loss)
            trained = [each for each in sources if t.holds(optimizer, each) >= Holds.SOME]
            starved = [each for each in trained if not (t.held(each, t.stepping) or t.may_be_frozen(each))]
            serves_others = any(
                e.type == tensors.LEAF or t.held(e, t.stepping) >= Holds.SOME for e in sources
            )
            if (t.stepping or (this and this.repeats)) and starved and (is_left or not serves_others):
                yield fault("missing", made.site, SOMETIMES, (backward.site, backward.says))
                break


def _under_a_setting(t: Training) -> Iterator[Fault]:
    steps = [step for _, step in t.once(updates.by_hand)]
    for backward in (each for each in t.passes if updates.is_plain(t, each) and not each.is_partial):
        this = updates.turn_of(t, backward)
        own = [each for each in steps if this and this.loop and each.time in this.loop]
        if not (this and this.loop and own) or any(each.time > this.loop.end for each in steps):
            continue
        if t.history.every(GradRead) or any(
            updates.may_be_done_unseen(t, Does.STEP, each.optimizer, this.start, this.end) for each in own
        ):
            continue
        if lopsided.is_skipped(t, own, t.passes, backward, this.loop):
            made = [(each.site, "it is made here") for each in t.settings(own[0].optimizer)[:1]]
            yield fault(
                "branch", backward.site, SOMETIMES, (own[0].site, "the optimizer steps only here"), *made
            )


def _is_surely_one(t: Training, optimizer: Obj) -> bool:
    """By its class, or since it is made of parameters and nothing at all steps."""
    is_exact = all(not each.is_open for each in t.settings(optimizer)) and not t.history.is_closed
    return bool(t.settings(optimizer)) and (kinds.is_optimizer(optimizer) or (is_exact and not t.stepping))


def _is_set_by_its_class(t: Training, optimizer: Obj) -> bool:
    """Else the class is a mixin, and what it clears may be a model that another class steps."""
    holder = t.history.instance
    return holder is not None and any(optimizer in options(each) for each in holder.attrs.values())


def _cleared_in_vain(t: Training) -> Iterator[tuple[Obj, Zeroed]]:
    """Optimizers that never step. One of unknown make is told by being cleared, and by computing nothing."""
    idle = [each for each in t.optimizers if not t.steps(each)]
    seen = set()
    for zero in t.history.every(Zeroed):
        subject = zero.subject
        cleared = [each for each in idle if t.clears(zero, each) and kinds.is_optimizer(each)]
        if subject and not (
            cleared or subject.is_module or subject.cls or t.steps(subject) or updates.is_called(t, subject)
        ):
            cleared = [subject]
        for optimizer in cleared:
            if (optimizer, zero.site) not in seen:
                seen.add((optimizer, zero.site))
                yield optimizer, zero


def _is_a_trial(t: Training, optimizer: Obj, backward: BackwardPass) -> bool:
    """A function only tries a pass with its caller's optimizer, as to see whether a batch fits in memory."""
    return backward.is_tried and not t.settings(optimizer)


def _is_wasted(t: Training, optimizer: Obj, zero: Zeroed, backward: BackwardPass) -> bool:
    """Whether nothing else applies or reads the gradients that the optimizer clears."""
    this = t.history.round_of(zero.time)
    start, end = (this.loop.start, this.loop.end) if this and this.loop else (0, float("inf"))
    sources = t.sources(backward.loss)
    trained = [each for each in sources if t.holds(optimizer, each)]
    is_read = any(t.near(GradRead, each) for each in trained)
    is_only_measured = t.history.between(Clipped, start, end) and not t.history.between(Written, start, end)
    if zero.subject is not optimizer and any(each.type == tensors.LEAF for each in sources):
        return False  # the pass is for an input
    if (sources and not trained) or (is_read and not is_only_measured):
        return False
    rivals = t.stepping if _may_be_applied(t, backward) else [o for o in t.stepping if not t.is_cleared(o)]
    if any(_may_stand_in(t, each, optimizer, trained) for each in rivals):
        return False

    def counts(mark: Mark) -> bool:
        return may(mark, backward) and (must(mark, zero, backward) or not must(zero, backward))

    if this and not is_only_measured and updates.may_be_read_unseen(t, optimizer, backward.time, this.end):
        return False
    is_taken_over = any(each.may_do is ANYTHING for each in t.on(HandedOver, optimizer))
    return not (
        is_taken_over
        or updates.may_be_done_unseen(t, Does.STEP | Does.READ_GRAD, optimizer, start, end, counts)
    )


def _may_be_applied(t: Training, backward: BackwardPass) -> bool:
    """Not if each optimizer is cleared ahead of its step, and this pass never comes in between."""
    return any(t.steps(each) for each in t.consumers(backward)) or not all(
        _clears_first(t, step) for each in t.stepping if t.is_cleared(each) for step in t.steps(each)
    )


def _clears_first(t: Training, step: Stepped) -> bool:
    this = t.history.round_of(step.time) or t.history.call_of(step.time)
    zeroes = t.history.between(Zeroed, this.start, step.time) if this else []
    return any(each.subject is step.optimizer and must(each, step) for each in zeroes)


def _may_stand_in(t: Training, stepped: Obj, idle: Obj, trained: list[Obj]) -> bool:
    """Whether what is stepped may be the idle optimizer itself, its wrapper, or one for the same weights."""
    if stepped in t.above(idle) or idle in t.above(stepped) or stepped.is_module:
        return True
    if any(ONE_OF_MANY in structure.lineage(each)[0].attrs for each in (stepped, idle)):
        return True
    is_cleared = t.is_cleared(stepped)
    if t.settings(stepped) and (kinds.is_optimizer(stepped) or is_cleared):
        is_exact = t.settings(idle) and not any(each.is_open for each in t.settings(stepped))
        return not is_exact or all(t.holds(stepped, each) for each in trained)
    if "[?" in stepped.label + idle.label or is_cleared:
        return True
    made_of = structure.lineage(stepped)[0].attrs.get(structure.HOLDS, NONE)
    return any(step.by_scaler for step in t.steps(stepped)) or (
        t.has_doubts and not {idle, *trained}.isdisjoint(flattened([made_of]))
    )
