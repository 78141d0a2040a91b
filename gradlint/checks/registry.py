"""How a check makes itself known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import Fault
from gradlint.checks.queries.training import Training

Find = Callable[[Training], Iterable[Fault]]


class Need(NamedTuple):
    """What a unit must do for a rule to find anything in it. One that may back-propagate is always judged."""

    itself: Does = Does.NOTHING  # all of this, in its own code
    anywhere: Does = Does.NOTHING  # and all of this, there or in what it calls
    only_in: str | None = None  # the name of a method; empty for a top level


class Check(NamedTuple):
    find: Find
    needs: tuple[Need, ...]  # any one will do
    unless: Does  # for all its faults; see `Fault`


CHECKS: dict[str, Check] = {}


def check(code: str, *needs: Need, unless: Does = Does.NOTHING) -> Callable[[Find], Find]:
    return lambda find: CHECKS.setdefault(code, Check(find, needs, unless)).find


def in_a_framework(does: Does) -> Need:
    """The backward pass is the framework's."""
    return Need(anywhere=Does.FRAMEWORK | does)
