"""Which process reports and when, and which one's exit status tells of a fault.

Only rank 0 lints, and as a rule it reports. A rank that has crashed waits for it only for a while, since it
may be stuck in a collective, and then reports by itself. The last rank to end removes the file they share.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import click

from gradlint.cli.board import PARENT, RankNotes, RankNotesFile
from gradlint.cli.job import Job
from gradlint.confirm import judge
from gradlint.confirm.ranks import identity, merged_traces, ranks_named
from gradlint.core.finding import Finding, Verdict
from gradlint.core.observation import SPAWNED, Trace
from gradlint.core.survey import Survey
from gradlint.lint.policy import Policy
from gradlint.report import terminal

SECONDS_TO_END = 10.0  # for another rank's program, which may be stuck in a collective
SECONDS_TO_EXIT = 60.0  # for its process after that, which may be writing a checkpoint on a thread
SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "WORLD_SIZE")  # torchrun's, DeepSpeed's, and an upper bound
UNFINISHED = "{who} had not ended, and what came after step {step} is not known"
FIRST_NOTICE = 3  # steps; fewer leave too much open


class Rank:
    """This process, among those of its machine."""

    def __init__(self, job: Job, number: int | None, board: RankNotesFile | None) -> None:
        """`number` is None if no launcher gave it one."""
        self.job, self.number, self._board = job, number, board
        self._place = PARENT if number is None else number  # in the notes
        self._alone = RankNotes(joined={self._place})  # the notes, if there is no board
        self._is_one_of_several = bool(board or number) or (_variable("WORLD_SIZE") or 1) > 1
        self._is_child = False
        self._policy = Policy(job.request)
        self._policy.prepare()

    @classmethod
    def launched(cls, job: Job) -> Rank:
        number, expected = _variable("RANK"), next(filter(None, map(_variable, SIZES)), 1)
        rank = cls(job, number, None)
        if number is not None and expected > 1 and rank._open_board():
            with rank._notes() as notes:
                notes.expected = expected
        return rank

    @classmethod
    def started_by_the_program(cls, path: str, number: int) -> Rank:
        with (board := RankNotesFile(number, path)).notes() as notes:
            assert notes.job
        rank = cls(notes.job, number, board)
        rank._is_child = True
        return rank

    def _open_board(self) -> bool:
        try:
            self._board, self._is_one_of_several = RankNotesFile(self._place), True
        except OSError as error:
            click.echo(f"gradlint: rank {self.number or 0} reports by itself: {error}", err=True)
        return self._board is not None

    @contextmanager
    def _notes(self) -> Iterator[RankNotes]:
        if self._board is None:
            yield self._alone
        else:
            with self._board.notes() as notes:
                yield notes

    def share(self, survey: Survey) -> None:
        self._policy.sift(survey.findings)  # so that comments are read before the files can be edited
        with self._notes() as notes:
            notes.survey = survey

    def expect(self, children: int) -> str | None:
        """The path through which ranks that this process starts are to report, if they can."""
        if self._board is None and self._open_board():
            with self._notes() as notes:
                vars(notes).update(vars(self._alone), job=self.job)
        with self._notes() as notes:
            notes.expected += children if self._board else 0
        return self._board.path if self._board else None

    def stopped(self) -> str:
        with self._notes() as notes:
            return notes.stopped

    def tell_progress(self, trace: Trace) -> None:
        """Say what is newly confirmed, and leave all that is known where a kill cannot take it."""
        trace = self._labelled(trace)
        own = replace(trace, gaps=[*trace.gaps, UNFINISHED.format(who="the run", step=trace.steps)])
        if trace.rank:
            self.job.output.of_rank(trace.rank).draft(self._judged(Survey(), merged_traces([own])), own)
        with self._notes() as notes:
            notes.traces[self._place] = trace
            findings = self._judged(notes.survey, so_far := self._whole(notes))
            if self._is_main(notes) and notes.reported is None:
                self.job.output.draft(findings, so_far)
            for each in findings if trace.steps >= FIRST_NOTICE else ():
                if each.fails and each.verdict is Verdict.CONFIRMED and identity(each) not in notes.announced:
                    notes.announced.add(identity(each))
                    click.echo(terminal.notice(each, trace.steps), err=True)

    def leave(self, trace: Trace, stopped: str) -> None:
        """For a rank whose parent is only waiting for it, and so is sure to report."""
        self._hand_in(trace)
        with self._notes() as notes:
            notes.left.add(self._place)
            notes.stopped = notes.stopped or stopped

    def conclude(self, trace: Trace, failed: bool) -> int:
        """Report if it falls to this rank, and give its exit status."""
        self._hand_in(trace)
        has_faults = (
            self._conclude_together(self._board, failed) if self._board else self._report(self._alone)
        )
        return int(failed or (has_faults and not self._is_child))

    def _labelled(self, trace: Trace) -> Trace:
        """A child's number counts only within its machine, so its process group knows better."""
        is_known = self.number is not None and not self._is_child
        rank = self.number if is_known or trace.rank is None else trace.rank
        gaps = [gap for gap in trace.gaps if gap != SPAWNED or not (self._board and self.number is None)]
        return replace(
            trace, rank=rank if self._is_one_of_several or trace.rank is not None else None, gaps=gaps
        )

    def _hand_in(self, trace: Trace) -> None:
        trace = self._labelled(trace)
        if trace.rank and self.job.output.file:
            self.job.output.of_rank(trace.rank).write(self._judged(Survey(), merged_traces([trace])), trace)
        with self._notes() as notes:
            notes.traces[self._place] = trace
            notes.ended.add(self._place)

    def _conclude_together(self, board: RankNotesFile, failed: bool) -> bool:
        """A launcher ends all ranks when one exits with 1, so only the last to leave does so for a fault."""

        def may_go_on(notes: RankNotes) -> bool:
            if notes.reported is not None:
                return True
            if len(notes.joined) < notes.expected:
                return False
            present = board.others_alive(notes) - notes.left
            if self._place == min(notes.joined):
                return present <= notes.ended
            return not (failed and present)

        _wait(board, may_go_on, SECONDS_TO_END)
        with board.notes() as notes:
            notes.left.add(self._place)
            is_last = board.others_alive(notes) <= notes.left
            if is_last:
                board.remove()
            is_due = is_last or failed or self._place == min(notes.joined)
            has_faults = is_due and self._report(notes)
        if is_last and has_faults and not failed and not self._is_child:
            _wait(board, lambda notes: not board.others_alive(notes), SECONDS_TO_EXIT)
        return has_faults and (is_last or self._place == PARENT)

    def _report(self, notes: RankNotes) -> bool:
        """Show what no rank has shown yet, and say whether there is a fault."""
        output, trace = self.job.output, self._whole(notes)
        findings = self._judged(notes.survey, trace)
        faults = [finding for finding in findings if finding.fails]
        if self._is_main(notes) and (output.file or notes.reported is None):
            output.write(findings, trace)
        elif not output.file and (
            news := [each for each in faults if identity(each) not in (notes.reported or ())]
        ):
            output.write(news, trace)  # other machines speak only of faults
        notes.reported = {*(notes.reported or ()), *map(identity, faults)}
        return bool(faults)

    def _judged(self, survey: Survey, trace: Trace) -> list[Finding]:
        return self._policy.sift(judge(survey, trace))

    def _is_main(self, notes: RankNotes) -> bool:
        """Whether this is rank 0's machine."""
        if PARENT not in notes.joined:
            return 0 in notes.joined
        ranks = [(each.rank, max(place, 0)) for place, each in notes.traces.items() if each.rank is not None]
        return any(not rank for rank, _ in ranks) or all(rank == local for rank, local in ranks)

    def _whole(self, notes: RankNotes) -> Trace:
        trace = merged_traces([*notes.earlier, *notes.traces.values()])
        unfinished = [each for place, each in notes.traces.items() if place not in notes.ended]
        if silent := notes.joined - notes.traces.keys() - {PARENT}:
            trace.gaps.append(f"nothing had come from {ranks_named(silent)} by the time of this report")
        if unfinished:
            ranks = [each.rank for each in unfinished if each.rank is not None]
            who, step = ranks_named(ranks) if ranks else "the run", min(each.steps for each in unfinished)
            trace.gaps.append(UNFINISHED.format(who=who, step=step))
        return trace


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
