"""Facts that hold only for some releases of their library."""

from __future__ import annotations

from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.core.finding import Span


def pins(m: Machine, fact: Fact) -> tuple[Span, ...] | None:
    """If the project runs such a release, the places that say so."""
    found = (m.code.pins(package, fact.versions, m.script) for package in facts.packages_of(fact))
    return next((places for places in found if places is not None), None)


def fact_for(m: Machine, qualified: str, method: str = "") -> Fact | None:
    """The fact about a call, in the release that the project runs."""
    for fact in facts.by_release(qualified, method):
        if not fact.versions or pins(m, fact) is not None:
            return fact
    return None
