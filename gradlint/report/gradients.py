"""Gradient sizes: by layer, on a log scale, and in words."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from gradlint.report.tree import ModelPart, Parameters

BLOCKS = "▁▂▃▄▅▆▇█"
LEAST_DECADES = 3  # on a narrower scale, noise would look like a trend
IN_A_LIST = re.compile(r"(.*?\.)??[0-9]+(?=\.)")

T = TypeVar("T")


@dataclass(frozen=True)
class Scale:
    """A logarithmic scale for gradient sizes, from 10**low to 10**high."""

    low: int
    high: int

    @classmethod
    def of(cls, parameters: Parameters) -> Scale:
        powers = [math.log10(p.gradient) for p in parameters if p.gradient and 0 < p.gradient < math.inf]
        high = math.ceil(max(powers, default=0))
        return cls(min(math.floor(min(powers, default=0)), high - LEAST_DECADES), high)

    def __str__(self) -> str:
        return f"log scale, 1e{self.low} to 1e{self.high}"

    def share(self, gradient: float | None) -> float | None:
        """From 0 to 1; None for a gradient that has no place on the scale."""
        if gradient is None or not 0 < gradient < math.inf:
            return None
        return (math.log10(gradient) - self.low) / (self.high - self.low)

    def glyph(self, gradient: float | None) -> str:
        share = self.share(gradient)
        if share is None:
            return "·" if gradient is None else "0" if gradient == 0 else "!"
        return BLOCKS[round(share * (len(BLOCKS) - 1))]

    def sparkline(self, members: Sequence[Parameters], most: int) -> str:
        """A glyph for each member; empty if none has a gradient."""
        sizes = [largest([p for member in batch for p in member]) for batch in _batches(members, most)]
        return "".join(map(self.glyph, sizes)) if any(size is not None for size in sizes) else ""


def largest(parameters: Parameters) -> float | None:
    measured = [parameter.gradient for parameter in parameters if parameter.gradient is not None]
    return math.nan if any(map(math.isnan, measured)) else max(measured, default=None)


def figure(gradient: float | None) -> str:
    return "" if gradient is None else "0" if gradient == 0 else f"{gradient:.1e}"


def layers(parameters: Parameters, most: int) -> list[ModelPart]:
    """Each member of a list of modules, and each module outside one. Beyond `most`, neighbours merge."""
    held = defaultdict(list)
    for parameter in parameters:
        listed = IN_A_LIST.match(parameter.name)
        held[listed[0] if listed else parameter.name.rpartition(".")[0] or parameter.name].append(parameter)
    return [
        ModelPart(
            " to ".join(dict.fromkeys([names[0], names[-1]])), [p for name in names for p in held[name]]
        )
        for names in _batches(list(held), most)
    ]


def _batches(items: Sequence[T], most: int) -> list[Sequence[T]]:
    size = math.ceil(len(items) / most) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]
