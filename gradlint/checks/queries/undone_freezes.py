"""A freeze that is undone before anything has come of it."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import By, Filtered, Listed, Optimizes, Trainable
from gradlint.analysis.domain.values import Mark
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.training import Training


def at_once(t: Training) -> Iterator[Fault]:
    own = [(mark, part) for mark, part in t.history.targets(Trainable) if mark.by is By.USER]
    for thaw, model in own:
        if not (thaw.value and thaw.whole and t.trained_after(thaw, model)):
            continue
        if any(mark.time > thaw.time and not mark.value and model in t.above(part) for mark, part in own):
            continue
        for freeze, part in own:
            is_undone = freeze.value is False and freeze.time < thaw.time and must(thaw, freeze)
            if is_undone and model in t.above(part) and _follows_directly(t, freeze, thaw):
                yield fault("undone", freeze.site, SOMETIMES, (thaw.site, "all of them are unfrozen here"))


def _follows_directly(t: Training, freeze: Trainable, thaw: Trainable) -> bool:
    """In one function, or in passing while the optimizer's groups are made.

    A model's own freeze is a default, which its user may lift. The thaw lists the parameters once.
    """
    between = t.history.between(Mark, freeze.time, thaw.time)
    listings = {each.site for each in between if isinstance(each, Listed)}
    optimizers = t.history.between(Optimizes, thaw.time, float("inf"))[:1]
    is_in_passing = not freeze.whole and any(_share_a_function(thaw, each) for each in optimizers)
    return (
        freeze.site is not thaw.site
        and (_share_a_function(freeze, thaw) or is_in_passing)
        and all(isinstance(each, (Listed, Filtered, Trainable)) for each in between)
        and len(listings) <= 1
    )


def _share_a_function(one: Mark, other: Mark) -> bool:
    return getattr(one.site, "origin", one) is getattr(other.site, "origin", other)
