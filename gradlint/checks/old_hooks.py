"""GL107, GL108 and GL508: a method that torch or a framework calls does not keep its contract."""

from collections.abc import Iterator

from gradlint.analysis.domain.marks import BadHook
from gradlint.checks.queries.common import ALWAYS, UNSETTLED, fault
from gradlint.checks.queries.training import Training
from gradlint.core.events import Fault

CODES = {"too-few": "GL107", "never-called": "GL108", "no-loss": "GL508", "no-backward": "GL508"}


def review(t: Training) -> Iterator[Fault]:
    for mark in t.history.every(BadHook):
        certainty = ALWAYS if mark.is_sure else UNSETTLED
        yield fault(CODES[mark.how], mark.how, mark.site, certainty, **dict(mark.words))
