"""A path is what has been assumed, at the branches still open, to get here.

A cut, a freeze or a partition remembers the path that it happened on, which decides between an error, a
warning and nothing. Guards such as `p.grad is not None` are assumptions too.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gradlint.core.events import Certainty

Path = frozenset[tuple[Hashable, bool]]
ANYWHERE: Path = frozenset()
TRAINING = "training"  # `module.training` and grad mode, taken to be the same everywhere


class Equals(NamedTuple):
    subject: Hashable
    constant: Hashable


class Guard(NamedTuple):
    """A test of one parameter."""

    parameter: Hashable
    about: str  # "grad" for `.grad is not None`, "itself" for `is not None`, or "requires_grad"


class Both(NamedTuple):
    """Two tests joined by `and`."""

    left: Hashable
    right: Hashable


class Contains(NamedTuple):
    subject: Hashable
    word: str
    match: Hashable = None  # where the subject is the name of a model's member: which names pass


class Within(NamedTuple):
    """A test of whether a parameter belongs to one of these modules."""

    modules: tuple[Hashable, ...]


class TermFilter(NamedTuple):
    """A test by which a loop may pick the terms of a loss from among other values."""

    test: Hashable


class Exists(NamedTuple):
    """A test for a file. Each may have another outcome."""

    path: str
    test: object


class DeepSpeedTest:
    """Marks a branch that the author wrote with DeepSpeed in mind."""


def contradicts(one: Path, other: Path) -> bool:
    for claim, truth in one:
        if (claim, not truth) in other:
            return True
        if truth and type(claim) is Equals:
            for rival, holds in other:
                if holds and type(rival) is Equals and rival.subject == claim.subject and rival != claim:
                    return True
    return False


def may_contradict(one: Path, other: Path) -> bool:
    """Whether each compares something with the same text, to opposite ends. That may be one setting."""

    def texts(path: Path) -> set[tuple[str, bool]]:
        compared = ((getattr(c.constant, "value", None), truth) for c, truth in path if type(c) is Equals)
        return {(text, truth) for text, truth in compared if isinstance(text, str)}

    return not texts(other).isdisjoint((text, not truth) for text, truth in texts(one))


def subjects(claim: object) -> Iterator[object]:
    """Everything that a claim is about."""
    parts = (claim.if_true,) if hasattr(claim, "if_true") else claim
    if isinstance(parts, (tuple, frozenset)):
        for part in parts:
            yield from subjects(part)
    else:
        yield claim


def certainty(earlier: Path, now: Path) -> Certainty:
    """Whether what happened on the earlier path must have happened on the way here."""
    return Certainty.ALWAYS if earlier <= now else Certainty.SOMETIMES


def weakest(*levels: Certainty) -> Certainty:
    return max(levels, key=list(Certainty).index)


REMAINDER, PARITY = "%", "% 2"  # the labels of values that make a test periodic
