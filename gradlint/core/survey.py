"""The linter's answer, in a form that can cross a process boundary."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from gradlint.core.finding import Finding, Span

Progress = Callable[[str, int, int], None]  # is told the stage, how much of it is done, and of how much


@dataclass
class Survey:
    findings: list[Finding] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # those named, and those below named folders
    is_repeatable: bool = True  # no accident had a part in it
    freezes: list[Span] = field(default_factory=list)  # in the order in which they run
    # For the cells of a kernel:
    training_cells: list[int] = field(default_factory=list)
    driving_cells: dict[Span, int] = field(default_factory=dict)  # a finding's span -> the cell that runs it
