"""What the tracer saw in a real run."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from gradlint.core.finding import Finding, Span


class Weight(Enum):
    """What an observation shows, strongest first."""

    FAULT = "fault"  # a finding by itself
    SYMPTOM = "symptom"  # too weak alone, but confirms what the linter suspects there
    HARMLESS = "harmless"  # refutes what the linter suspects there
    UNCLEAR = "unclear"  # the line ran, and that settles nothing


@dataclass(frozen=True)
class Observation:
    code: str
    weight: Weight
    evidence: str
    spans: tuple[Span, ...]  # the lines it speaks about; none if its cause ran before the trace
    finding: Finding | None = None  # what to report for a fault that the linter did not see
    through: Span | None = None  # a symptom counts only for a finding whose way leads through here


@dataclass(frozen=True)
class ParameterState:
    name: str
    trainable: bool
    reached: bool  # by a backward pass that was traced in depth


@dataclass
class Trace:
    observations: list[Observation] = field(default_factory=list)
    parameters: list[ParameterState] = field(default_factory=list)
    backward_passes: int = 0
    steps: int = 0
    gaps: list[str] = field(default_factory=list)  # what could not be traced
    start: Span = field(default_factory=lambda: Span(""))  # the place that a gap is reported at

    @classmethod
    def of_all(cls, traces: list[Trace]) -> Trace:
        return cls(
            observations=[each for trace in traces for each in trace.observations],
            parameters=traces[-1].parameters,
            backward_passes=sum(trace.backward_passes for trace in traces),
            steps=sum(trace.steps for trace in traces),
            gaps=[gap for trace in traces for gap in trace.gaps],
            start=traces[-1].start,
        )
