"""Tracing cells as they really run: one on request, or quietly every one.

While every cell is traced, the linter runs only after one that back-propagated or failed and had a symptom.
"""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gradlint.confirm import judge
from gradlint.core.finding import KERNEL, Span, Verdict
from gradlint.core.observation import Trace, Weight
from gradlint.core.survey import Survey
from gradlint.jupyter import outdated
from gradlint.jupyter.answer import show
from gradlint.jupyter.history import CellHistory, has_code
from gradlint.trace.lines.stacks import drop_our_frames
from gradlint.trace.startup import AfterImport, handling, noting_faults

if TYPE_CHECKING:
    from gradlint.trace.tracer import Tracer


@dataclass
class CellTracing:
    """The state of the trace of the cell that is running."""

    start: Span
    survey: Survey | None  # None in a quiet run, which lints afterwards if at all
    tracer: Tracer | None = None  # None until torch is imported
    error: BaseException | None = None
    gaps: list[str] = field(default_factory=list)  # why the tracer did not start
    waiting: ExitStack = field(default_factory=ExitStack)
    thread: int = field(default_factory=threading.get_ident)


class LiveTracer:
    def __init__(self, history: CellHistory) -> None:
        self.history = history
        self.is_on = False
        self._run: CellTracing | None = None
        self._earlier: Tracer | None = None  # the last cell's, while every cell is traced

    @property
    def is_requested(self) -> bool:
        return bool(self._run and self._run.survey)

    def switch(self, on: bool) -> None:
        self.is_on = on
        if on and not self._run:
            self._begin(self.history.latest()[0], None)
        elif not on and not self.is_requested:
            self.finish()
        self._earlier = self._earlier if on else None

    def trace_this_cell(self) -> None:
        self.finish()
        self._begin(self.history.latest()[0], self.history.lint())

    def before_cell(self, info: Any) -> None:
        if info.store_history:  # not so for the code that a cell magic runs
            self.finish()
            if self.is_on and not self._run and has_code(info.raw_cell):
                self._begin(self.history.upcoming(), None)

    def after_cell(self, result: Any) -> None:
        if self._run and result and result.error_in_exec is not None:
            self._run.error = result.error_in_exec
        if not result or result.info.store_history or not self.history.is_in_a_cell:
            self.finish()

    def finish(self) -> None:
        """Take everything out of torch, and report. A subshell's thread cannot do that for another."""
        run = self._run
        if run is None or run.thread != threading.get_ident():
            return
        with _uninterrupted():
            self._run = None
            run.waiting.close()
            if run.tracer:
                run.tracer.stop(run.error)
                self._earlier = run.tracer if self.is_on else None
        trace = run.tracer.trace if run.tracer else Trace(gaps=run.gaps, start=run.start)
        self.history.note(trace)
        if run.survey:
            show(
                self.history.sift(judge(run.survey, trace)),
                trace,
                notices=outdated.notices(self.history, [trace]),
            )
        elif any(each.weight in (Weight.FAULT, Weight.SYMPTOM) for each in trace.observations):
            survey = self.history.lint() if trace.backward_passes or run.error is not None else Survey()
            findings = self.history.sift(judge(survey, trace))
            if faults := [f for f in findings if f.fails and f.verdict is Verdict.CONFIRMED]:
                show(faults, trace, notices=outdated.notices(self.history, [trace]))

    def _begin(self, number: int, survey: Survey | None) -> None:
        run = self._run = CellTracing(Span(KERNEL, number), survey)
        waiting = AfterImport("torch", noting_faults(run.gaps)(lambda _: self._start_tracer(run)))
        run.waiting.callback(waiting.stop)
        run.waiting.enter_context(_clean_tracebacks(self.history.shell))
        waiting.start()

    def _start_tracer(self, run: CellTracing) -> None:
        from gradlint.trace.tracer import Tracer

        suspected = run.survey.findings if run.survey else ()
        with _uninterrupted():
            run.tracer = Tracer(
                suspected, find_cell=self.history.find, start=run.start, earlier=self._earlier
            )
            run.tracer.start()


@contextmanager
def _clean_tracebacks(shell: Any) -> Iterator[None]:
    """IPython shows an error before it tells of the cell's end, with the tracer's frames still in it."""
    show, own = shell.showtraceback, vars(shell).get("showtraceback")

    def show_clean(*args: Any, **kwargs: Any) -> None:
        drop_our_frames(sys.exc_info()[1])
        show(*args, **kwargs)

    shell.showtraceback = show_clean
    try:
        yield
    finally:
        if shell.showtraceback is show_clean:
            del shell.showtraceback
            vars(shell).update({"showtraceback": own} if own else {})


def _uninterrupted() -> AbstractContextManager[bool]:
    """An interrupt must not leave hooks half put in or half taken out."""
    return handling(signal.SIGINT, signal.SIG_IGN)
