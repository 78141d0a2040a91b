"""GL501: a training loop never clears its gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import BackwardPass, Stepped, Zeroed
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Graph, Mark, Obj, Source
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import hand_steps, lopsided, updates
from gradlint.checks.queries.moments import holds_throughout, may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core import facts
from gradlint.syntax import tree


@check("GL501", unless=Does.ZERO)
def missing_zero_grad(t: Training) -> Iterator[Fault]:
    for backward, read, update in hand_steps.never_cleared(t):
        way = (backward.site, backward.says), (update.site, "the update is made here")
        yield fault("by-hand", read.site, SOMETIMES, *way)
    for backward, step in t.once(updates.by_hand):
        if not facts.words("zero-grad").isdisjoint(step.optimizer.attrs):
            continue  # the method has been replaced, as by a mock
        yield from _never_cleared(t, backward, step)
        yield from _cleared_too_seldom(t, backward, step)
        if not t.history.round_of(step.time) and (message := _left_uncleared_by_a_call(t, step)):
            yield replace(
                fault(message, step.site, SOMETIMES, (backward.site, backward.says)), unless=ANYTHING
            )


def _left_uncleared_by_a_call(t: Training, step: Stepped) -> str | None:
    """A function that makes one step is called again and again. This gives the message that applies."""
    optimizer, zeroes, call = step.optimizer, t.history.every(Zeroed), t.history.call_of(step.time)
    if any(updates.may_clear(t, each, optimizer) for each in zeroes):
        return None
    if updates.may_be_done_unseen(t, Does.ZERO, optimizer, 0, float("inf")):
        return None
    if not zeroes:
        return "method" if updates.is_left_by_its_class(t, optimizer, Does.ZERO) else None
    outlives_it = call and (
        optimizer.born < call.start or optimizer.source is Source.GIVEN or optimizer.parent
    )
    clears_others = any(t.clears(zero, each) for zero in zeroes for each in t.stepping)
    is_cleared_elsewhere = updates.is_done_by_its_class(t, optimizer, Does.ZERO, only_by_name=True)
    return "one" if outlives_it and clears_others and not is_cleared_elsewhere else None


def _never_cleared(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history, optimizer = t.history, step.optimizer
    this = history.round_of(backward.time, step.time)
    if not (this and this.loop and this.repeats and this is history.round_of(step.time)):
        return
    loop, is_known = this.loop, bool(t.settings(optimizer))
    if not all(
        any(s.optimizer is optimizer for s in history.between(Stepped, each.start, each.end))
        for each in loop.rounds
    ):
        return
    if optimizer.born > loop.start and (is_known or optimizer.label.startswith("[") or not optimizer.parent):
        return  # each round has another
    zeroes = history.between(Zeroed, loop.start, loop.end)
    if zeroes := [each for each in zeroes if updates.may_clear(t, each, optimizer) and may(each, step)]:
        yield from _cleared_on_one_branch(t, backward, step, zeroes, loop)
        return
    is_shared = any(each.is_by_hand and not each.is_selective for each in history.before(Zeroed, loop.start))
    if t.has_doubts and is_shared:  # `.grad` may be a view of a buffer that the loop clears
        return
    for each in history.between(BackwardPass, this.start, step.time):

        def counts(mark: Mark, each: BackwardPass = each) -> bool:
            return may(mark, each) and must(mark, each, step)

        if may(each, step) and not updates.may_be_done_unseen(
            t, Does.ZERO, optimizer, loop.start, loop.end, counts
        ):
            is_cleared_before = any(
                updates.may_clear(t, z, optimizer) for z in history.before(Zeroed, loop.start)
            )
            if is_cleared_before and _is_picked_by_an_index(step):
                return
            is_sure = not (is_cleared_before and _may_be_the_last_round(step, each, loop))
            yield fault("missing", step.site, SOMETIMES if is_sure else UNSETTLED, (each.site, each.says))
            return


def _cleared_on_one_branch(
    t: Training, backward: BackwardPass, step: Stepped, zeroes: list[Zeroed], loop: Stretch
) -> Iterator[Fault]:
    """A setting chooses between two ways to train or to compute the loss, and only one of them clears."""
    if updates.may_be_done_unseen(t, Does.ZERO, step.optimizer, loop.start, loop.end):
        return
    found = fault("branch", step.site, SOMETIMES, (zeroes[0].site, "they are cleared only here"))
    if lopsided.is_skipped(t, zeroes, t.steps(step.optimizer), step, loop):
        yield found
        return
    for claim, truth in frozenset.intersection(*(each.path for each in zeroes)) - step.path - backward.path:
        without = step.path | {(claim, not truth)}
        if paths.contradicts(without, step.path | backward.path) or not holds_throughout(claim, loop):
            continue
        if any((claim, not truth) in each.path for each in t.attached(backward.loss)):
            yield found
            return


def _cleared_too_seldom(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    """Every batch steps, and only every n-th clears. A wrapper's `step` may wait by itself."""
    this, optimizer = updates.turn_of(t, backward, step), step.optimizer
    if not (this and must(step, backward)) or optimizer.cls or backward.by != "tensor":
        return
    whole = this.loop or this
    zeroes = [
        z for z in t.history.between(Zeroed, whole.start, whole.end) if updates.may_clear(t, z, optimizer)
    ]
    own = [each for each in zeroes if each.time in this]
    if not own or updates.may_be_done_unseen(t, Does.ZERO, optimizer, whole.start, whole.end):
        return
    takes_turns = any(updates.counts_batches(each.path - step.path) for each in t.attached(backward.loss))
    if all(updates.counts_batches(each.path - step.path) for each in own) and not takes_turns:
        yield fault("seldom", step.site, SOMETIMES, (own[0].site, "they are cleared only here"))


def _is_picked_by_an_index(step: Stepped) -> bool:
    """Then each round may step another."""
    receiver = getattr(getattr(step.site, "function", None), "value", None)
    return isinstance(receiver, tree.Subscript) and not isinstance(receiver.index, tree.Literal)


def _may_be_the_last_round(step: Stepped, backward: BackwardPass, loop: Stretch) -> bool:
    """Whether the step depends on numbers that the loop computes, such as a count, and on no remainder."""
    subjects = [each for claim, _ in step.path - backward.path for each in paths.subjects(claim)]
    unknowns = [each for each in subjects if not holds_throughout(each, loop)]
    objects = [each for each in unknowns if isinstance(each, Obj)]
    return bool(unknowns) and all(each.graph is Graph.NONE and not each.label for each in objects)
