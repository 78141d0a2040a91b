"""gradlint from Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gradlint.confirm import judge
from gradlint.core.catalog import rule
from gradlint.core.finding import Finding
from gradlint.core.observation import ParameterState, Trace
from gradlint.core.survey import Survey
from gradlint.lint import isolated
from gradlint.lint.policy import Policy, nothing_checked
from gradlint.lint.request import Request
from gradlint.trace import require_torch
from gradlint.trace.startup import own_fault

if TYPE_CHECKING:
    from gradlint.trace.tracer import Tracer

PathLike = str | os.PathLike[str]
# The last is entered around each watched block, so that `pytest --gradlint` leaves the block to its test.
around_watches: list[Callable[[], AbstractContextManager[None]]] = [nullcontext]


def check(paths: PathLike | Iterable[PathLike]) -> list[Finding]:
    """Lint files and folders, as the `gradlint` command does."""
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    request = Request([Path(path) for path in listed])
    if not request.paths:
        return []
    policy = Policy(request)
    policy.prepare()
    survey = isolated.lint(request)
    return nothing_checked(request, survey) or policy.sift(survey.findings, survey.files)


@dataclass
class Report:
    """What `watch` saw. It is filled in when the block ends."""

    findings: list[Finding] = field(default_factory=list)
    parameters: list[ParameterState] = field(default_factory=list)
    _trace: Trace | None = field(default=None, repr=False)

    def assert_healthy(self) -> None:
        """Raise AssertionError if there was a fault, or if too little was traced to tell."""
        if self._trace is None:
            raise AssertionError("the report is ready only after the `with gradlint.watch()` block")
        if any(finding.fails for finding in self.findings) or self._trace.gaps or not self._trace.is_judged:
            raise AssertionError(str(self))

    def __str__(self) -> str:
        from click import unstyle

        from gradlint.report import terminal

        return unstyle(terminal.without_picture(self.findings, self._trace))


class TrainingStopped(RuntimeError):
    """A callback has stopped a job, because of these `findings`."""

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


@contextmanager
def watch() -> Iterator[Report]:
    """Trace a block as it really runs."""
    with watching(policy_of()) as (report, _):
        yield report


@contextmanager
def watching(policy: Policy) -> Iterator[tuple[Report, Tracer]]:
    require_torch()
    from gradlint.trace.tracer import Tracer

    with around_watches[-1]():
        report, tracer = Report(), Tracer()
        try:
            with tracer:
                yield report, tracer
        finally:
            tracer.remove()  # an interrupt may have come just as the block was left
            report.parameters, report._trace = tracer.trace.parameters, tracer.trace
            report.findings = findings_of(tracer.trace, policy)


def policy_of(*paths: Path, cells: dict[int, str] | None = None) -> Policy:
    """The settings, comments and baselines of their projects, or else of the current folder's."""
    policy = Policy(Request(list(paths), cells=cells or {}))
    policy.prepare()
    return policy


def findings_of(trace: Trace, policy: Policy) -> list[Finding]:
    try:
        return policy.sift(judge(Survey(), trace))
    except Exception as error:
        trace.gaps.append(gap := own_fault(error))
        return [rule("GL005").finding("gap", trace.start, gap=gap)]
