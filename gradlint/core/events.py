"""The words that the linter and the tracer share: places, kinds of cut, and how sure a finding is."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from gradlint.core.finding import Span


class Site(Protocol):
    """A place in the source. Working out its position is costly, so it is asked for last."""

    def span(self) -> Span: ...


class CutKind(Enum):
    GENERATE = "generate"
    NO_GRAD = "no-grad"
    DETACH = "detach"
    NO_DERIVATIVE = "no-derivative"
    SAMPLE = "sample"
    METRIC = "metric"
    GATHER = "gather"
    GRADIENT = "gradient"
    INFERENCE_CALL = "inference-call"
    CHECKPOINT = "checkpoint"


class Certainty(Enum):
    ALWAYS = "always"
    SOMETIMES = "sometimes"  # on some path, or under some launch
    UNSETTLED = "unsettled"


@dataclass(frozen=True)
class Step:
    """A place on the way from a cause to its symptom."""

    site: Site
    message: str
