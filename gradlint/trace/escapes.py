"""Values that leave torch as Python numbers or NumPy arrays, and come back."""

from __future__ import annotations

import sys
from numbers import Real
from typing import Any, NamedTuple

from gradlint.trace.tags import UNTAGGED, Cut, Tag

ROUND_DIGITS = 4


class Escape(NamedTuple):
    number: float  # that left; 0 for a list or an array
    stems: frozenset[int]


class Escapes:
    """Nothing can be attached to a float, so a returning value is matched to the cuts of this pass."""

    def __init__(self) -> None:
        self.latest: dict[Cut, Escape] = {}  # since the last backward pass

    def note(self, tag: Tag, value: object) -> None:
        for cut in (cut for cut in tag.nearest if cut.upstream):
            cut.escaped = True
            self.latest.pop(cut, None)
            self.latest[cut] = Escape(float(value) if isinstance(value, float | int) else 0.0, tag.stems)

    def tag(self, value: object) -> Tag:
        """The tag of a number, list or array that may have come from one of the cuts."""
        number = _first_number(value) if self.latest else None
        if number is None:
            return UNTAGGED
        matches = [cut for cut, escape in self.latest.items() if _is_scaled(escape.number, number)]
        cut = (matches or list(self.latest))[-1]
        only = frozenset([cut])
        return Tag(only, only, only, stems=self.latest[cut].stems, witness=None if matches else number)


def _first_number(value: Any) -> float | None:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray) and value.size:
        value = value.flat[0]
    return float(value) if isinstance(value, Real) else None


def _is_scaled(left: float, returned: float) -> bool:
    """A computed float has seven digits or more, so a round ratio between two is no accident."""
    return (
        bool(returned) and not _is_round(left) and (_is_round(returned / left) or _is_round(left / returned))
    )


def _is_round(number: float) -> bool:
    return abs(float(f"{number:.{ROUND_DIGITS}g}") - number) <= 1e-12 * abs(number)
