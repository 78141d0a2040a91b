"""A step that is written twice, as with and without a scaler, and a setting that chooses between the two.

What one arm does can hide that the other lacks it. So each is also judged as a run of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from gradlint.analysis.domain.history import History, Stretch
from gradlint.analysis.domain.marks import BackwardPass, Stepped
from gradlint.analysis.domain.paths import Path
from gradlint.analysis.domain.values import Mark
from gradlint.checks.queries.moments import holds_throughout, may
from gradlint.core.events import Site

JUDGED = ("GL501", "GL502", "GL504", "GL505", "GL511")
MOST_ARMS = 4


def of(history: History) -> Iterator[tuple[Site, History]]:
    """A line of each arm, and what a run that takes it does."""
    found: dict[Path, Site] = {}
    for one, other in _twins(history):
        if len(found) < MOST_ARMS and one.site not in found.values():
            found.setdefault(one.path - other.path, one.site)
            found.setdefault(other.path - one.path, other.site)
    return ((site, history.assuming(path)) for path, site in found.items())


def _twins(history: History) -> Iterator[tuple[Mark, Mark]]:
    """Two backward passes or two steps, of which every turn of a loop takes the same one."""
    for kind in (BackwardPass, Stepped):
        turns: dict[Stretch | None, dict[Site, Mark]] = {}
        for mark in history.every(kind):
            turns.setdefault(history.round_of(mark.time), {}).setdefault(mark.site, mark)
        for this, marks in turns.items():
            for one, other in combinations(marks.values(), 2):
                whole = this.loop if this else history.call_of(one.time)
                tests = (claim for claim, _ in one.path ^ other.path)
                if whole and not may(one, other) and all(holds_throughout(each, whole) for each in tests):
                    yield one, other
