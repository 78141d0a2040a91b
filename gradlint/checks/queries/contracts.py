"""Methods that torch or a framework calls, and that do not keep their contract."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import BadHook
from gradlint.checks.faults import ALWAYS, UNSETTLED, Fault, fault
from gradlint.checks.queries.training import Training


def broken(t: Training, *ways: str) -> Iterator[Fault]:
    for mark in t.history.every(BadHook):
        if mark.how in ways:
            yield fault(mark.how, mark.site, ALWAYS if mark.is_sure else UNSETTLED, **dict(mark.words))
