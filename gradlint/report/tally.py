"""How many findings each rule has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gradlint.core.finding import Finding, Verdict
from gradlint.report import words


@dataclass(frozen=True)
class RuleTally:
    code: str
    name: str
    count: int
    fixable_count: int  # those with a safe fix

    @property
    def fixable(self) -> bool:
        return self.fixable_count == self.count


def by_rule(findings: Sequence[Finding]) -> list[RuleTally]:
    """The most frequent first. Refuted findings do not count."""
    counts = Counter((each.code, each.name) for each in findings if each.verdict is not Verdict.REFUTED)
    fixable = Counter(each.code for each in findings if words.has_safe_fix(each))
    tallies = [RuleTally(code, name, count, fixable[code]) for (code, name), count in counts.items()]
    return sorted(tallies, key=lambda tally: (-tally.count, tally.code))
