"""How each status is marked. The glyph and the word say it all; colour only repeats them."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from gradlint.core.observation import Status

MOST_IN_A_ROW = 2


class StatusMark(NamedTuple):
    glyph: str
    ansi: str | None
    css: str  # a middle tone, which shows on white and on black


# Gravest first.
MARKS = {
    Status.NON_FINITE: StatusMark("!", "magenta", "#c850c8"),
    Status.UNREACHED: StatusMark("✗", "red", "#e5484d"),
    Status.NOT_IN_OPTIMIZER: StatusMark("▲", "yellow", "#c47500"),
    Status.NOT_UPDATED: StatusMark("≡", "yellow", "#c47500"),
    Status.ZERO: StatusMark("Ø", "yellow", "#c47500"),
    Status.NEVER_STEPPED: StatusMark("◇", "yellow", "#c47500"),
    Status.LEARNING: StatusMark("✓", "green", "#26965f"),
    Status.TRAINABLE: StatusMark("○", "green", "#26965f"),
    Status.UNKNOWN: StatusMark("?", None, "#83858f"),
    Status.FROZEN: StatusMark("■", "cyan", "#3a88cf"),
}
TROUBLE = frozenset(
    {Status.NON_FINITE, Status.UNREACHED, Status.NOT_IN_OPTIMIZER, Status.NOT_UPDATED, Status.ZERO}
)


def gravest(statuses: Counter[Status]) -> Status:
    return next(status for status in MARKS if status in statuses)


def tally(statuses: Counter[Status]) -> list[tuple[Status, str]]:
    """Each status with its count, gravest first."""
    return [(status, f"{statuses[status]:,} {status.value}") for status in MARKS if status in statuses]


def brief(statuses: Counter[Status]) -> tuple[list[tuple[Status, str]], str]:
    """A tally that fits in a row, and a count of the tensors that it leaves out."""
    if len(statuses) == 1:
        return [(status, status.value) for status in statuses], ""
    shown = tally(statuses)[:MOST_IN_A_ROW]
    rest = statuses.total() - sum(statuses[status] for status, _ in shown)
    return shown, f" +{rest:,}" if rest else ""
