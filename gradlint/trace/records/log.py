"""The observations of one run: for each place, the one that shows most."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from gradlint.core.catalog import rule
from gradlint.core.finding import Related, Severity, Span
from gradlint.core.observation import Observation, Trace, Weight
from gradlint.core.text import counted, listed
from gradlint.trace.records.ledger import LeafEntry
from gradlint.trace.records.outline import ModelOutline

BACKWARD = "back-propagated here"
SWITCHED_OFF = "gradients are switched off here"


class ObservationLog:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.explained: set[LeafEntry] = set()  # one fault gives one finding
        self.has_news = False  # a fault has come since someone last asked
        self._kept: dict[object, Observation] = {}

    @property
    def has_fault(self) -> bool:
        """Whether a gradient is known not to arrive. A wrong one explains no other symptom."""
        return any(each.finding and each.finding.fails and each.code < "GL9" for each in self._kept.values())

    def note(
        self,
        code: str,
        weight: Weight,
        evidence: str,
        *spans: Span | None,
        through: Span | None = None,
        subject: str = "",
    ) -> None:
        """What bears on a suspicion of the linter's, and is no finding by itself."""
        self.add(Observation(code, weight, evidence, tuple(filter(None, spans)), None, through, subject))

    def fault(
        self,
        code: str,
        message: str,
        span: Span,
        evidence: str,
        severity: Severity | None = None,
        related: Iterable[tuple[Span | None, str]] = (),
        about: Iterable[Span | None] | None = None,
        **words: object,
    ) -> None:
        """A finding. `about` lists its causes, where `span` is only the nearest line that is known."""
        steps = [Related(place, says) for place, says in related if place and place != span]
        finding = rule(code).finding(message, span, severity, steps, **words)
        causes = (span,) if about is None else tuple(filter(None, about))
        finding = finding if causes else replace(finding, label="")
        self.add(Observation(code, Weight.FAULT, evidence, causes, finding))

    def add(self, observation: Observation) -> None:
        place = observation.finding.span.order[:3] if observation.finding else observation.spans[:1]
        key = observation.code, place, observation.through, observation.subject
        earlier = self._kept.get(key)
        if earlier is None or observation.rank < earlier.rank:
            self._kept[key] = observation
            self.trace.observations = list(self._kept.values())
            self.has_news |= bool(observation.finding and observation.finding.fails)

    @contextmanager
    def tentatively(self) -> Iterator[None]:
        before = dict(self._kept), set(self.explained), self.trace.observations, list(self.trace.gaps)
        try:
            yield
        finally:
            self._kept, self.explained, self.trace.observations, self.trace.gaps = before
            self.has_news = False

    def gap(self, what: str) -> None:
        if what not in self.trace.gaps:
            self.trace.gaps.append(what)


def diagnosis(steps: int) -> str:
    """The command that follows the steps up to this one closely, and sees inside compiled code."""
    return f"`gradlint run --steps {max(steps, 3)}`"


def named(entries: Iterable[LeafEntry]) -> str:
    """Such as "2 parameters (`head.weight`, `head.bias`)"."""
    entries = sorted(entries, key=lambda entry: entry.position)
    names = [entry.name for entry in entries if entry.name]
    noun = "parameter" if all(entry.is_parameter for entry in entries) else "tensor"
    return counted(len(entries), noun) + (f" ({listed(names)})" if names else "")


def part(entries: Iterable[LeafEntry]) -> str:
    """Just these, as a sentence's subject in the singular."""
    known = sorted((entry for entry in entries if entry.name), key=lambda entry: entry.position)
    outline = next((entry.outline for entry in known if entry.outline), ModelOutline())
    held, loose = [e.name for e in known if e.outline], [e.name for e in known if not e.outline]
    return outline.subject(held, loose) if known else "a part of the model"
