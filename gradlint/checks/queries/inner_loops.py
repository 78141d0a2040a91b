"""An inner loop that adapts a copy of a model, from which nothing leads back to the original."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Copied, GradCall, GradRead, Loaded, Written, Zeroed
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training


def cut_by_a_copy(t: Training) -> Iterator[Fault]:
    """A copy that no optimizer of its own holds has a rule of its own."""
    history = t.history
    if not (history.every(Copied) and t.is_whole_program) or _moves_gradients_by_hand(t):
        return
    for copied, copy in history.targets(Copied):
        original = copied.original
        is_whole = not (copy.owners or original.owners)
        if not (is_whole and t.held(copy, t.optimizers) is Holds.ALL and _is_left_alone(t, original, copy)):
            continue
        for backward, step in t.once(updates.by_hand):
            is_outer = t.holds(step.optimizer, original) is Holds.ALL and not t.holds(step.optimizer, copy)
            is_idle = all(t.holds(step.optimizer, each) < Holds.SOME for each in t.sources(backward.loss))
            if is_outer and is_idle and may(copied, step) and t.reaches(backward, copy):
                way = (backward.site, backward.says), (step.site, "this steps the original")
                yield fault("copy", copied.site, SOMETIMES, *way, what=t.name(original))


def _moves_gradients_by_hand(t: Training) -> bool:
    history = t.history
    is_set = any(each.is_by_hand for each in history.every(Zeroed))
    return is_set or bool(history.every(GradRead) or history.every(GradCall))


def _is_left_alone(t: Training, original: Obj, copy: Obj) -> bool:
    """Whether no backward pass reaches it, and nothing else may change it."""
    is_reached = any(each.loss is None or t.reaches(each, original) for each in t.passes)
    is_changed = any(each.time > copy.born for kind in (Loaded, Written) for each in t.near(kind, original))
    return not (is_reached or is_changed) and t.is_in_sight(original) and t.is_in_sight(copy)
