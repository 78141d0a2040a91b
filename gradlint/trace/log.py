"""The observations of one run: for each place, the one that shows most."""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.core.catalog import rule
from gradlint.core.finding import Related, Severity, Span
from gradlint.core.observation import Observation, Trace, Weight

STRENGTH = {weight: -position for position, weight in enumerate(Weight)}


class Log:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self._kept: dict[object, Observation] = {}

    def note(
        self, code: str, weight: Weight, evidence: str, *spans: Span, through: Span | None = None
    ) -> None:
        self.add(Observation(code, weight, evidence, spans, through=through))

    def fault(
        self,
        code: str,
        message: str,
        span: Span,
        evidence: str,
        severity: Severity | None = None,
        related: Iterable[tuple[Span | None, str]] = (),
        about: tuple[Span, ...] | None = None,
        **words: object,
    ) -> None:
        steps = [Related(place, says) for place, says in related if place and place != span]
        finding = rule(code).finding(message, span, severity, steps, **words)
        self.add(Observation(code, Weight.FAULT, evidence, (span,) if about is None else about, finding))

    def add(self, observation: Observation) -> None:
        key = observation.code, observation.spans[:1], observation.through
        earlier = self._kept.get(key)
        if earlier is None or STRENGTH[observation.weight] > STRENGTH[earlier.weight]:
            self._kept[key] = observation
            self.trace.observations = list(self._kept.values())

    def gap(self, what: str) -> None:
        if what not in self.trace.gaps:
            self.trace.gaps.append(what)
