"""GL913: under DDP, weights or their rate are changed on one rank, or train outside the wrapper."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import (
    Collective,
    Loaded,
    Scheduled,
    SchedulerStepped,
    Wrapped,
    Written,
)
from gradlint.analysis.domain.values import Mark, Obj
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import wrappers
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL913")
def ranks_drift_apart(t: Training) -> Iterator[Fault]:
    for wrap, model in wrappers.of_kind(t, "ddp"):
        yield from _on_one_rank(t, wrap, model)
        yield from _outside(t, wrap, model)


def _on_one_rank(t: Training, wrap: Wrapped, model: Obj) -> Iterator[Fault]:
    stepping = [each for each in t.stepping if t.holds(each, model) >= Holds.SOME]
    schedulers = [each for made, each in t.history.targets(Scheduled) if made.optimizer in stepping]
    weights: list[Mark] = [
        mark
        for kind in (Written, Loaded)
        for mark, part in t.history.targets(kind)
        if model in t.above(part) and t.held(part, stepping) >= Holds.SOME
    ]
    rates: list[Mark] = [mark for each in schedulers for mark in t.on(SchedulerStepped, each)]
    for message, changes in (("one-rank", weights), ("one-rate", rates)):
        lone = [each for each in changes if each.time > wrap.time and _is_on_some_ranks(each, wrap, changes)]
        for change in lone[:1]:
            backward = t.trained_after(change, model)
            if backward and message == "one-rank" and _is_wrapped_again(t, model, change, backward):
                continue
            if backward and not (paths.contradicts(wrap.path, change.path) or _may_share(t, change.time)):
                # A second change may undo the first, as when an average is swapped in for validation.
                certainty = SOMETIMES if len({each.site for each in lone}) == 1 else UNSETTLED
                yield fault(message, change.site, certainty, (wrap.site, wrappers.WRAPPED))


def _is_wrapped_again(t: Training, model: Obj, change: Mark, backward: Mark) -> bool:
    """A new wrapper sends the first rank's weights to the others."""
    wraps = (wrap for wrap, wrapped in wrappers.of_kind(t, "ddp") if wrapped is model)
    return any(change.time < each.time < backward.time for each in wraps)


def _is_on_some_ranks(change: Mark, wrap: Wrapped, alike: list[Mark]) -> bool:
    return any(
        wrappers.tells_ranks_apart(claim) and not any((claim, not truth) in each.path for each in alike)
        for claim, truth in change.path - wrap.path
    )


def _may_share(t: Training, since: int) -> bool:
    """Whether the program passes weights or gradients between the ranks itself."""
    calls = t.history.after(Collective, since)
    return not t.is_whole_program or any(
        each.is_on_weights or each.name.startswith("broadcast") for each in calls
    )


def _outside(t: Training, wrap: Wrapped, model: Obj) -> Iterator[Fault]:
    """It may be each rank's own share, as of a very large classifier."""
    backward = t.trained_after(wrap, model)
    if not backward or _may_share(t, wrap.time):
        return
    for node in t.attached(backward.loss):
        part = node.source
        if not (part and t.requires_grad(node) and t.held(part, t.stepping) is Holds.ALL):
            continue
        if t.is_in_sight(part) and not t.near(Wrapped, part) and not t.near(Wrapped, t.above(part)[-1]):
            whole = t.above(part)[-1]
            way = (part.site, "it is made here"), (wrap.site, wrappers.WRAPPED)
            yield fault("outside", whole.site, UNSETTLED, *way)
