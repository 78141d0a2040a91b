"""The linter's answer, in a form that can cross a process boundary."""

from __future__ import annotations

from dataclasses import dataclass, field

from gradlint.core.finding import Finding, Span


@dataclass
class Survey:
    findings: list[Finding] = field(default_factory=list)
    files: int = 0
    freezes: list[Span] = field(default_factory=list)  # in the order in which they run
    # For the cells of a kernel:
    training_cells: list[int] = field(default_factory=list)
    driving_cells: dict[Span, int] = field(default_factory=dict)  # a finding's span -> the cell that runs it
