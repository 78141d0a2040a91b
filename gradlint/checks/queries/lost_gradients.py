"""Whether a cut leaves the loss, one term of it, or a module without a gradient.

Cuts are everywhere in correct code. One counts only if something that is being trained lies behind it.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import (
    BackwardPass,
    Differentiation,
    Returned,
    SumReturned,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node
from gradlint.checks.faults import UNSETTLED, Fault
from gradlint.checks.queries import forwards, graph
from gradlint.checks.queries.dead_losses import WholeLoss
from gradlint.checks.queries.dead_terms import Terms
from gradlint.checks.queries.loss_review import Blame
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.starved_parts import Parts
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, in_a_framework
from gradlint.core.events import CutKind

NEEDS = (
    in_a_framework(Does.CUT | Does.FORWARD),
    Need(Does.SUM | Does.CUT, Does.REDUCE),
    Need(Does.SUM | Does.REDUCE, Does.CUT),
    *forwards.NEEDS,
)


def blamed_on(t: Training, kind: CutKind | None) -> Iterator[Fault]:
    return (found for cause, found in t.once(_review) if cause is kind)


def _review(t: Training) -> Iterator[Blame]:
    for mark in t.history.every(Differentiation):
        if mark.loss and isinstance(mark, BackwardPass | Returned):
            yield from _of_one_loss(t, mark, mark.loss)
    sums = {each.site: each for each in t.history.every(SumReturned)}.values()
    judged = set(graph.behind(*(each.loss for each in t.passes))) if sums else set()
    for each in sums:
        if each.node not in judged and any(
            node.cut and node.cut.kind is CutKind.DETACH for node in graph.summands(each.node)
        ):
            says = f"returned from `{each.function}`"
            returned = Returned(each.site, each.path, each.node, says, is_hook=each.function == "forward")
            found = _of_one_loss(t, returned, each.node)
            yield from (blame for blame in found if blame[1].certainty is not UNSETTLED)
    yield from forwards.review(t)


def _of_one_loss(t: Training, mark: Differentiation, root: Node) -> Iterator[Blame]:
    whole, parts, is_backward = WholeLoss(t, mark, root), Parts(t, mark, root), isinstance(mark, BackwardPass)
    if not (cuts := graph.boundary(root)):
        if is_backward:
            yield from whole.forced()
    elif whole.learns(root):
        terms = Terms(t, mark, root)
        yield from terms.dead_terms()
        if is_backward:
            yield from whole.dead_on_a_branch()
            yield from terms.gathered_terms()
            yield from parts.starved()
            yield from parts.samples()
            yield from whole.forced_prediction()
            yield from whole.forced()
    elif is_backward and any(may(each, mark) for each in cuts):
        yield from whole.dead_loss()
