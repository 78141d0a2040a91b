"""GL605: losses are summed or listed across steps with their graphs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import (
    Accumulated,
    Appended,
    BackwardPass,
    Carried,
    Differentiation,
    Returned,
    Stepped,
    Zeroed,
)
from gradlint.analysis.domain.structure import carried
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import CONSTANT, Mark, Node, Seq
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, loss_inputs, updates
from gradlint.checks.queries.moments import holds_throughout, may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL605")
def loss_summed_with_graph(t: Training) -> Iterator[Fault]:
    yield from _summed(t)
    yield from _listed(t)


def _listed(t: Training) -> Iterator[Fault]:
    """A step's loss goes into a list that outlives the step."""
    for mark in (appended := t.history.every(Appended)):
        this = t.history.round_of(mark.time) or _call_that_keeps(t, mark)
        if not (this and this.repeats and mark.list_born < (this.loop or this).start):
            continue
        if any(each.site is mark.site and each.list_born in (this.loop or this) for each in appended):
            continue  # the loop starts a new one now and then
        if this.loop and _is_one_accumulation(t, this.loop):
            continue
        for backward in t.history.between(BackwardPass, this.start, this.end):
            is_whole = backward.loss and backward.loss.time < mark.time  # so it is not made of the list
            is_kept = is_whole and _has_a_term(mark.node, backward) and not mark.node.cut
            is_regular = all(updates.is_periodic(claim) for claim, _ in mark.path - backward.path)
            if is_kept and not backward.retains and is_regular:
                yield _kept("listed", mark, backward, this)


def _is_one_accumulation(t: Training, loop: Stretch) -> bool:
    """Its passes add up to one gradient, since nothing in it steps or clears."""
    is_reset = any(t.history.between(kind, loop.start, loop.end) for kind in (Stepped, Zeroed))
    return not (is_reset or t.history.hides(Does.STEP | Does.ZERO, loop.start, loop.end))


def _has_a_term(kept: Node, backward: BackwardPass) -> bool:
    """Whether it is one, or the output of which one is a field."""
    kept, terms = loss_inputs.behind(kept, loss_inputs.CASTS), graph.summands(backward.loss)
    is_a_term = kept in terms and kept.is_term and (kept.effect != "unknown" or kept is backward.loss)
    return is_a_term or any(
        each.site is kept.site and each.inputs == (kept,) and each.effect == "loss" for each in terms
    )


def _call_that_keeps(t: Training, mark: Appended) -> Stretch | None:
    """That of the unit's method, if its object has the loss in that list when it ends."""
    held = t.history.instance.attrs.values() if t.history.instance else ()
    lists = (each for each in held if isinstance(each, Seq) and each.cells.born == mark.list_born)
    return t.history.call_of(mark.time) if carried(lists) else None


def _kept(message: str, mark: Mark, backward: BackwardPass, this: Stretch) -> Fault:
    """Where the loop is out of sight, it may start anew at each step."""
    found = fault(message, mark.site, SOMETIMES, (backward.site, backward.says))
    return found if this.loop else replace(found, unless=ANYTHING)


def _summed(t: Training) -> Iterator[Fault]:
    for mark in t.history.every(Accumulated):
        this = _round(t, mark)
        if not this or any(
            mark.node in t.attached(each.loss)
            for each in t.history.every(Differentiation)
            if not isinstance(each, Returned)
        ):
            continue
        if (
            _lasts_one_accumulation(t, mark, this)
            or _is_made_anew(mark, this)
            or _ends_with_its_loop(t, mark, this)
        ):
            continue
        for backward in t.history.between(BackwardPass, this.start, this.end):
            summands = graph.summands(mark.node)  # an unknown method may make a number of a loss
            shared = (n for n in t.certain.shared(mark.node, backward.loss) if n.is_term and n in summands)
            whole = (each for each in summands if _is_the_loss(t, each, backward))
            if may(backward, mark) and any(each.time in this for each in chain(shared, whole)):
                yield _kept("summed", mark, backward, this)


def _lasts_one_accumulation(t: Training, mark: Accumulated, this: Stretch) -> bool:
    """Only some batches step, and only some start the sum anew."""
    joins = (each for each in mark.node.inputs if each.effect == "join")
    is_restarted = any(CONSTANT in each.inputs for each in joins)
    steps = t.history.between(Stepped, this.start, this.end)
    return is_restarted and any(updates.counts_batches(each.path - mark.path) for each in steps)


def _ends_with_its_loop(t: Training, mark: Accumulated, this: Stretch) -> bool:
    """That goes over the slices of one batch. The sum begins with it, or on a branch for the first slice."""
    loop, backward = this.loop, t.last_backward(mark)
    if not (loop and backward and _is_one_accumulation(t, loop) and any(t.history.after(Stepped, loop.end))):
        return False
    sums = (each for each in graph.summands(mark.node) if each.site is mark.site)
    is_on_a_branch = not all(holds_throughout(claim, loop) for claim, _ in mark.path - backward.path)
    return is_on_a_branch or all(each.time in loop for each in sums)


def _is_made_anew(mark: Accumulated, this: Stretch) -> bool:
    """A branch of this round has replaced the sum. The old one is left only if no branch is taken."""
    joins = (each for each in mark.node.inputs if each.effect == "join" and each.time in this)
    for ways in map(graph.ways, joins):
        is_the_sum = any(each.site is mark.site for each in ways)
        made = (each for each in ways if each.time in this)
        if is_the_sum and any(all(n.site is not mark.site for n in graph.behind(each)) for each in made):
            return True
    return False


def _is_the_loss(t: Training, node: Node, backward: BackwardPass) -> bool:
    """Or the loss but for a factor. The node of an unknown call does not tell its results apart."""
    loss = backward.loss
    if loss and loss.effect == "scale" and loss.inputs[:1] == (node,):
        calls = (each for each in t.attached(loss) if each.effect != "given" and each.source)
        loss = node if set(calls) <= set(t.attached(node)) else loss
    is_computed = node is loss and node.effect in ("scale", "add", "subtract", "join")
    return not node.cut and (is_computed or node.site is backward.site)


def _round(t: Training, mark: Accumulated) -> Stretch | None:
    """That of the training loop, even where the sum is made in a loop over the losses of one step."""
    this, backward = t.history.round_of(mark.time), t.last_backward(mark)
    outer = t.history.round_of(mark.time, backward.time) if backward else None
    if isinstance(mark, Carried) and not outer:
        return t.history.call_of(mark.time)
    if not (this and outer) or t.history.between(BackwardPass, this.start, this.end):
        return this
    goes_on = any(each.site is mark.site and each.time < outer.start for each in graph.summands(mark.node))
    return outer if goes_on else this
