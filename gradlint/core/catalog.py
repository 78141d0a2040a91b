"""The rules: every word that a finding says, read from rules/GL*.toml."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from gradlint.core import data, selection
from gradlint.core.events import CutKind
from gradlint.core.finding import MOST_RELATED, Finding, Related, Severity, Span

CUT_CODES = {
    CutKind.DETACH: "GL101",
    CutKind.NO_DERIVATIVE: "GL102",
    CutKind.SAMPLE: "GL103",
    CutKind.METRIC: "GL104",
    CutKind.GATHER: "GL105",
    CutKind.GRADIENT: "GL109",
    CutKind.GENERATE: "GL201",
    CutKind.NO_GRAD: "GL202",
    CutKind.INFERENCE_CALL: "GL203",
    CutKind.CHECKPOINT: "GL706",
}


@dataclass(frozen=True)
class Rule:
    """A file rules/CODE-name.toml, whose keys are these fields. A code and a name never change meaning."""

    code: str
    name: str
    severity: Severity  # the gravest that it is reported with
    found_by: list[str]  # "linter", "tracer"
    summary: str  # its line in `gradlint rules`
    explanation: str  # for `gradlint explain`
    messages: dict[str, str]  # what a finding may say, by a name that the check chooses
    help: str = ""
    helps: dict[str, str] = field(default_factory=dict)  # for the messages that need another
    fixes: dict[str, str] = field(default_factory=dict)  # what each of its fixes does
    deliberate: str = ""  # when the pattern is meant, and what is therefore not reported
    label: str = ""  # beside the carets under the cause
    flagged: list[str] = field(default_factory=list)  # whole faulty programs, which the tests lint and run
    accepted: list[str] = field(default_factory=list)  # correct ones, likewise
    traced: list[str] = field(default_factory=list)  # found by the tracer alone, where `flagged` may not be

    def finding(
        self,
        message: str,
        span: Span,
        severity: Severity | None = None,
        related: Iterable[Related] = (),
        **words: object,
    ) -> Finding:
        """A finding with the named one of this rule's messages, filled in with `words`."""
        return Finding(
            code=self.code,
            name=self.name,
            severity=severity or self.severity,
            message=self.messages[message].format(**words),
            span=span,
            label=self.label,
            help=self.helps.get(message, self.help).format(**words),
            related=tuple(dict.fromkeys(related))[:MOST_RELATED],
        )


@cache
def rules() -> dict[str, Rule]:
    return {code: rule(code) for code in selection.names()}


@cache
def rule(code: str) -> Rule:
    table = data.read(data.RULES / f"{code}-{selection.names()[code]}.toml")
    return Rule(**{**table, "severity": Severity(table["severity"])})
