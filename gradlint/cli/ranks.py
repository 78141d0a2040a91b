"""Under a launcher: which rank reports, and which one's exit status tells of a fault."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace

import click

from gradlint.cli.board import RankNotes, RankNotesFile
from gradlint.cli.output import Output
from gradlint.confirm import judge
from gradlint.core.finding import Finding, Span
from gradlint.core.observation import Observation, Trace
from gradlint.core.survey import Survey
from gradlint.lint.policy import Policy

SECONDS_TO_END = 10.0  # for another rank's program, which may be stuck in a collective
SECONDS_TO_EXIT = 60.0  # for its process after that, which may be writing a checkpoint on a thread
SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "WORLD_SIZE")  # torchrun's, DeepSpeed's, and an upper bound


class Rank:
    """This process, among those of its machine. With no launcher it is rank 0, and alone."""

    def __init__(self, output: Output, policy: Policy) -> None:
        self.number = _variable("RANK") or 0
        self._output, self._policy, self._survey = output, policy, Survey()
        self._expected = next(filter(None, map(_variable, SIZES)), 1)
        self._board = None
        if self._expected > 1 and _variable("RANK") is not None:
            try:
                self._board = RankNotesFile(self.number)
            except OSError as error:
                click.echo(f"gradlint: rank {self.number} reports by itself: {error}", err=True)

    def share(self, survey: Survey) -> None:
        self._survey = survey
        self._policy.sift(survey.findings)  # so that comments are read before the files can be edited
        if self._board:
            with self._board.notes() as notes:
                notes.survey = survey

    def conclude(self, trace: Trace, failed: bool) -> int:
        """Report if it falls to this rank, and give its exit status."""
        if self.number and (file := self._output.file):
            own = replace(self._output, file=file.with_stem(f"{file.stem}.rank{self.number}"))
            own.write(self._policy.sift(judge(Survey(), trace)), trace)
        if self._board:
            return int(self._conclude_together(self._board, trace, failed) or failed)
        alone = RankNotes(joined={self.number}, survey=self._survey, traces={self.number: trace})
        return int(self._report(alone) or failed)

    def _conclude_together(self, board: RankNotesFile, trace: Trace, failed: bool) -> bool:
        """A launcher ends all ranks when one exits with 1, so only the last to leave does so for a fault."""

        def may_go_on(notes: RankNotes) -> bool:
            if notes.reported is not None:
                return True
            if len(notes.joined) < self._expected:
                return False
            present = board.others_alive(notes) - notes.left
            if self.number == min(notes.joined):
                return present <= notes.traces.keys()
            return not (failed and present)

        with board.notes() as notes:
            notes.traces[self.number] = trace
        _wait(board, may_go_on, SECONDS_TO_END)
        with board.notes() as notes:
            notes.left.add(self.number)
            is_last = board.others_alive(notes) <= notes.left
            if is_last:
                board.remove()
            is_due = is_last or failed or self.number == min(notes.joined)
            has_faults = is_due and self._report(notes)
        if is_last and has_faults and not failed:
            _wait(board, lambda notes: not board.others_alive(notes), SECONDS_TO_EXIT)
        return is_last and has_faults

    def _report(self, notes: RankNotes) -> bool:
        """Show what no rank has shown yet, and say whether there is a fault."""
        trace = _merged(notes)
        findings = self._policy.sift(judge(notes.survey, trace))
        faults = [finding for finding in findings if finding.fails]
        is_main = 0 in notes.joined  # other machines speak only of faults
        if self._output.file:
            if is_main:
                self._output.write(findings, trace)
        elif notes.reported is None and is_main:
            self._output.write(findings, trace)
        elif news := [fault for fault in faults if _identity(fault) not in (notes.reported or ())]:
            self._output.write(news, trace)
        notes.reported = {*(notes.reported or ()), *map(_identity, faults)}
        return bool(faults)


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _wait(board: RankNotesFile, is_over: Callable[[RankNotes], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with board.notes() as notes:
            if is_over(notes):
                return
        time.sleep(0.1)


def _identity(finding: Finding) -> tuple[str, Span]:
    return finding.code, finding.span


def _merged(notes: RankNotes) -> Trace:
    """The ranks' traces as one run. What several of them saw counts once, in the lowest rank's words."""
    traces = dict(sorted(notes.traces.items()))
    observations: dict[object, Observation] = {}
    for rank, trace in traces.items():
        for each in trace.observations:
            about = (
                _identity(each.finding)
                if each.finding
                else (each.code, each.spans, each.through, each.subject)
            )
            evidence = f"on rank {rank}, {each.evidence}" if rank else each.evidence
            observations.setdefault((each.weight, about), replace(each, evidence=evidence))
    gaps = [gap for trace in traces.values() for gap in trace.gaps]
    if missing := sorted(notes.joined - traces.keys()):
        gaps.append(f"nothing had come from rank {' or '.join(map(str, missing))} by the time of this report")
    return replace(
        max(traces.values(), key=lambda trace: bool(trace.parameters)),
        observations=list(observations.values()),
        backward_passes=max(trace.backward_passes for trace in traces.values()),
        steps=max(trace.steps for trace in traces.values()),
        ran=[span for trace in traces.values() for span in trace.ran],
        gaps=list(dict.fromkeys(gaps)),
        is_judged=any(trace.is_judged for trace in traces.values()),
    )
