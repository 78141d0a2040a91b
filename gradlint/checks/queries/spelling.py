"""What to tell the user whose name fits nothing in the model: the names that there are."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import SequenceMatcher

from gradlint.analysis.domain.names import Entry, Match

NEAR = 0.85
MOST_NAMES = 4


def nearness(one: str, other: str) -> float:
    """Case, dots and underscores do not count. Another number is another thing."""
    one, other = (re.sub(r"[._]", "", each.lower()) for each in (one, other))
    is_comparable = re.findall(r"\d+", one) == re.findall(r"\d+", other)
    return SequenceMatcher(None, one, other).ratio() if is_comparable else 0


def meant_by(match: Match) -> tuple[str, int] | None:
    """The run of segments that is spelt almost like the text, and the mask of the names that have it."""
    roster, length = match.members.roster, match.text.strip(".").count(".") + 1
    masks: dict[str, int] = {}
    for number, entry in enumerate(roster.entries):
        segments = (roster.prefixes[0] + entry.name).split(".")
        for start in range(len(segments)):
            for end in range(start + 1, min(start + length + 1, len(segments)) + 1):
                run = ".".join(segments[start:end])
                masks[run] = masks.get(run, 0) | 1 << number
    nearest = max(masks, key=lambda run: nearness(match.text, run), default="")
    return (nearest, masks[nearest]) if nearest and nearness(match.text, nearest) >= NEAR else None


def explain(match: Match) -> str:
    """Such as "no name starts with `classifier.`; the model has `body.` and `head.`"."""
    roster = match.members.roster
    names = [roster.prefixes[0] + each.name for each in roster.entries]
    if match.how != "matches" and (near := meant_by(match)):
        run, mask = near
        whole = roster.prefixes[0] + next(roster.at(mask)).name
        at = f".{whole}.".index(f".{run}.")
        start, end = whole[: at + len(run)], whole[at:]
        shown = [{"starts with": start, "ends with": end, "is": whole}.get(match.how, run)]
    else:
        shown = _outermost(names)
    return f"no name {match.how} `{match.text}`; the model has {enumerated(shown)}"


def last_names(entries: Iterable[Entry]) -> list[str]:
    return list(dict.fromkeys(each.name.rpartition(".")[2] for each in entries))


def enumerated(names: list[str]) -> str:
    """Of many, the last is kept, since a head is what is most often sought."""
    shown = [f"`{each}`" for each in names]
    if len(shown) > MOST_NAMES + 1:
        shown[MOST_NAMES - 1 : -1] = [f"{len(shown) - MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]])) or "no weights"


def _outermost(names: list[str]) -> list[str]:
    """The shortest beginnings that tell the model's parts apart."""
    for depth in range(1, 4):
        starts = [".".join(name.split(".")[:depth]) + "." * (name.count(".") >= depth) for name in names]
        if len(set(starts)) > 1:
            break
    return list(dict.fromkeys(starts))
