"""What `gradlint run` was asked to do, and doing it in one process."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING

from gradlint.cli.output import Output
from gradlint.core.finding import Finding, Span
from gradlint.core.observation import Trace
from gradlint.lint.request import Request
from gradlint.trace.lines.frames import CellFinder
from gradlint.trace.startup import AfterImport, noting_faults

if TYPE_CHECKING:
    from gradlint.trace.tracer import Tracer


class Terminated(BaseException):
    """SIGTERM, as a scheduler or launcher sends it."""


@dataclass(frozen=True)
class Job:
    """The same for all ranks."""

    request: Request
    output: Output
    steps: int | None
    start: Span


class Tracing:
    """The trace of this process. It begins once torch has been imported."""

    def __init__(self, job: Job, find_cell: CellFinder | None, on_progress: Callable[[Trace], None]) -> None:
        self.trace = Trace(start=job.start)
        self.suspected: Sequence[Finding] = ()
        self.find_cell, self._job, self._on_progress = find_cell, job, on_progress
        self._tracer: Tracer | None = None

    def around(self, work: Callable[[], object]) -> BaseException | None:
        """Gives what the work raised. After it SIGTERM is ignored: when one rank exits, a launcher terminates
        the others, which have reports to write too."""
        error = None
        signal.signal(signal.SIGTERM, _terminate)
        try:
            work()
        except BaseException as raised:
            error = raised
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self._tracer:
            self._tracer.stop(error)
        return error

    def begin(self) -> None:
        AfterImport("torch", noting_faults(self.trace.gaps)(self._start_tracer)).start()

    def abandon(self) -> None:
        """For a forked process, which has a copy of it."""
        if self._tracer:
            self._tracer.remove()

    def _start_tracer(self, torch: object) -> None:
        from gradlint.trace.tracer import Tracer

        job = self._job
        self._tracer = Tracer(
            self.suspected,
            job.steps,
            find_cell=self.find_cell,
            start=job.start,
            on_progress=self._on_progress,
        )
        self.trace = self._tracer.trace
        self._tracer.start()


def _terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated
