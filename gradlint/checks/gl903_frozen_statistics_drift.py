"""GL903: a frozen part's BatchNorm layers run in train mode."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import By, Called, Loaded, Mode, Trainable, Written
from gradlint.analysis.domain.values import Mark, Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import modes
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL903")
def frozen_statistics_drift(t: Training) -> Iterator[Fault]:
    if not (t.history.every(Trainable) and t.passes and t.is_whole_program) or modes.may_be_set_unseen(t):
        return
    parts = dict(t.history.targets(Trainable))
    for call, norm in t.history.targets(Called):
        if not (modes.keeps_statistics(norm) and t.history.round_of(call.time) and t.next_backward(call)):
            continue
        if any("train" in each.attrs for each in t.above(norm)):
            continue  # the method has been replaced, to keep the mode
        freeze = t.freeze(norm, call)
        if (
            not freeze
            or freeze.by is not By.USER
            or parts[freeze] is norm
            or _changes_later(t, norm, freeze, call)
        ):
            continue
        own = t.on(Mode, norm)  # `train()` on what only may be the same module settles nothing
        chosen = [each for each in modes.settings(t, norm, end=call.time) if may(each, call)]
        chosen = [each for each in chosen if each in own or getattr(each, "evaluates", True)]
        last = max(chosen, key=lambda each: each.time, default=None)
        if t.is_in_sight(norm) and (not last or (isinstance(last, Mode) and not last.evaluates)):
            way = (
                (last.site if last else None, "train mode is set here"),
                (norm.site, "this keeps statistics"),
            )
            yield fault("drift", freeze.site, SOMETIMES, *way, what=t.name(parts[freeze]))


def _changes_later(t: Training, norm: Obj, freeze: Trainable, call: Called) -> bool:
    """Then it is an average of another, or it is frozen only for a while."""
    changes: list[Mark] = [*t.near(Written, norm), *t.near(Loaded, norm)]
    thaws = [each for each in t.near(Trainable, norm) if each.value is not False]
    loop = t.history.loop_of(freeze.time, call.time)  # in which an earlier thaw comes again
    since = loop.start if loop else freeze.time
    is_a_twin = any(not each.is_random for each in t.near(Written, norm))
    return (
        is_a_twin
        or any(each.time > freeze.time for each in changes)
        or any(each.time > since for each in thaws)
    )
