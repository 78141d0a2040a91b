"""A part of the step that stands under a setting's test, so that a run with the other value goes without it.

A setting may be there to switch just that part off. So it counts only if the test is seen to be about
something else: both arms train, or the branch works with the very value that it tests.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import Clipped, SchedulerStepped, Stepped
from gradlint.analysis.domain.values import Mark, Obj, options
from gradlint.checks.queries import graph
from gradlint.checks.queries.moments import holds_throughout
from gradlint.checks.queries.training import Training


def is_skipped(t: Training, part: Sequence[Mark], others: Sequence[Mark], need: Mark, loop: Stretch) -> bool:
    """Whether a run can have `need` and none of `part`. `others` are all the marks of the kind of `need`."""
    for claim, truth in frozenset.intersection(*(each.path for each in part)):
        if (claim, truth) in need.path or not holds_throughout(claim, loop):
            continue
        if paths.contradicts(frozenset({(claim, not truth)}), need.path):
            continue
        has_two_arms = (claim, not truth) in need.path and any((claim, truth) in each.path for each in others)
        if has_two_arms or not _tested(claim).isdisjoint(_used_under(t, (claim, truth), loop)):
            return True
    return False


def _tested(claim: Hashable) -> set[Obj]:
    values = (each for subject in paths.subjects(claim) for each in options(subject))  # type: ignore[arg-type]
    return {each for each in values if isinstance(each, Obj)}


def _used_under(t: Training, test: tuple[Hashable, bool], loop: Stretch) -> Iterator[object]:
    """The schedulers that step there, the limits of clipping, and the factors of the loss."""
    history = t.history
    yield from (target for mark, target in history.targets(SchedulerStepped) if test in mark.path)
    steps = history.between(Stepped, loop.start, loop.end)
    stepped = (each.optimizer for each in steps if test in each.path)
    # A test of whether there is an optimizer is no slip.
    yield from (each for each in stepped if not t.is_made_or_cleared(each))
    yield from (each.limit for each in history.between(Clipped, loop.start, loop.end) if test in each.path)
    products = (each for each in graph.summands(*(b.loss for b in t.passes)) if each.effect == "scale")
    factors = (factor for each in products if test in each.path for factor in each.inputs[1:])
    yield from (each.source for each in graph.summands(*factors))
