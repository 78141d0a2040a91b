"""A training job under a callback: when it is judged, who is told, and how all its ranks stop together."""

from __future__ import annotations

import sys
import textwrap
from abc import ABC, abstractmethod
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import click
import torch.distributed as dist
from IPython.core.getipython import get_ipython

from gradlint.api import TrainingStopped, findings_of, policy_of
from gradlint.confirm.ranks import identity, merged_traces
from gradlint.core.finding import Finding, Severity
from gradlint.core.observation import TRACED_STATUSES, Trace
from gradlint.jupyter.history import CellHistory
from gradlint.report import terminal
from gradlint.trace import require_torch
from gradlint.trace.lines.stacks import drop_our_frames
from gradlint.trace.run import DEEP_STEPS
from gradlint.trace.tracer import Tracer

StopOn = Literal["error", "warning", "never"]
Shared = TypeVar("Shared")
FINDINGS = "gradlint/findings"
FINDINGS_FILE = f"{FINDINGS}.txt"
STEPS_PER_EXCHANGE = 16  # between ranks, since each makes the host wait for the device
MOST_EARLY_STEPS = 32  # of the framework's, all of which a scaler may skip


class JobCallback:
    """What the callbacks have in common. A copy, as for a spawned process, leaves the running job behind."""

    def __init__(self, stop_on: StopOn = "error") -> None:
        """`stop_on` is the mildest confirmed fault that stops the job."""
        if stop_on not in get_args(StopOn):
            raise ValueError(f'`stop_on` must be "error", "warning" or "never", not {stop_on!r}')
        require_torch()
        self.stop_on = stop_on

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not isinstance(value, Job)}


class Job(ABC):
    """One call of `train` or `fit`. All ranks must call `after_step`, `check` and `finish` together."""

    def __init__(self, stop_on: StopOn, ranks: int, is_main: bool) -> None:
        self._stop_on, self._is_main = stop_on, is_main
        self._ranks = ranks if dist.is_available() and dist.is_initialized() else 1
        script = getattr(sys.modules["__main__"], "__file__", "")
        history = CellHistory(shell) if (shell := get_ipython()) else None
        self._find_cell = history.find if history else None
        self._policy = policy_of(Path.cwd(), Path(script), cells=history.texts() if history else None)
        self.cleanup = ExitStack()
        self.tracer: Tracer | None = None
        self._steps = 0
        self._news: Trace | None = None  # that the other ranks have not heard
        self._own = Trace()
        self._by_rank: dict[int, Trace] = {}
        self._told: set[object] | None = None  # None until the first verdict
        self._codes: set[str] = set()

    @property
    @abstractmethod
    def step(self) -> int:
        """As the framework counts, so with the steps before a resumed checkpoint."""

    @abstractmethod
    def log_counts(self, counts: dict[str, int]) -> None: ...

    @abstractmethod
    def log_text(self, text: str) -> None: ...

    @abstractmethod
    def log_failure(self) -> None:
        """The job is about to be stopped."""

    def start(self) -> None:
        """If it is being traced already, all is forgotten but the lines that made its parts."""
        if earlier := self.tracer:
            earlier.stop()
        self.tracer = Tracer(find_cell=self._find_cell, earlier=earlier, on_progress=self._hear)
        self.tracer.run.has_visits, self._news = False, None
        self.tracer.start()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps == DEEP_STEPS or self._steps.bit_count() == 1:
            self.check()
        elif self.tracer and (self._ranks == 1 or not self._steps % STEPS_PER_EXCHANGE):
            self._judge()

    def check(self) -> None:
        """Judge it on all that has happened up to now, as before a checkpoint."""
        if self.tracer and self._steps:
            self._hear(self.tracer.so_far())
            self._judge()

    def finish(self) -> None:
        if (trace := self.close()) and self._steps:
            self._hear(trace)
            self._judge()

    def close(self, error: BaseException | None = None) -> Trace | None:
        """Take the hooks out. It does no harm to do so twice."""
        self.cleanup.close()
        tracer, self.tracer = self.tracer, None
        if tracer:
            tracer.stop(error)
        return tracer.trace if tracer else None

    def crash(self, error: BaseException) -> None:
        """Each rank speaks for itself, since the others may never come to a collective."""
        trace = self.close(error)
        drop_our_frames(error)
        if not trace or not isinstance(error, Exception) or isinstance(error, TrainingStopped):
            return
        findings = findings_of(trace := merged_traces([trace]), self._policy)
        if faults := [each for each in self._untold(findings) if each.fails]:
            self._say(faults, trace)
            # Python shows it below the traceback, where the user looks first.
            vars(error).setdefault("__notes__", []).append(click.unstyle(terminal.concise(faults, trace)))
            if self._is_main:
                self._log(findings, trace, with_text=True)

    def _hear(self, trace: Trace) -> None:
        """The first steps leave too much open, so in them only what cannot be overturned counts."""
        if self.tracer and self._is_early(trace):
            trace = replace(trace, observations=list(self.tracer.trace.observations))
        elif not trace.steps:  # as when DeepSpeed skips them all
            trace = replace(
                trace, gaps=[*trace.gaps, "the job has gone on, and no optimizer was seen to step"]
            )
        self._news = trace

    def _is_early(self, trace: Trace) -> bool:
        return trace.steps < DEEP_STEPS and self._steps < MOST_EARLY_STEPS and not trace.has_finished

    def _judge(self) -> None:
        if (trace := self._exchange()) is None:
            return
        findings = findings_of(trace, self._policy)
        if self._is_main:
            self._publish(findings, trace)
        # No rank leaves before the first has logged, since a launcher would then end that one too.
        if faults := next(filter(None, self._gather(list(filter(self._stops, findings)))), None):
            if self._is_main:
                self.log_failure()
            text = click.unstyle(terminal.full(list(dict.fromkeys([*faults, *findings])), trace))
            raise TrainingStopped(f"gradlint stopped the job after step {self.step}\n\n{text}", faults)

    def _stops(self, finding: Finding) -> bool:
        is_grave = self._stop_on == "warning" or finding.severity.value == self._stop_on
        return finding.fails and is_grave

    def _exchange(self) -> Trace | None:
        """What all ranks have seen, with this one's picture, or None if none of them has news."""
        news, self._news = self._news, None
        if news:
            self._own, faults = news, [each for each in news.observations if each.finding]
            news = replace(news, observations=faults, parameters=[], terms=[], ran=[])
        if not (heard := {rank: each for rank, each in enumerate(self._gather(news)) if each}):
            return None
        self._by_rank |= heard
        whole = merged_traces(list(self._by_rank.values()))
        return replace(whole, parameters=self._own.parameters, terms=self._own.terms)

    def _gather(self, own: Shared) -> list[Shared]:
        every = [own] * self._ranks
        if self._ranks > 1:
            dist.all_gather_object(every, own)
        return every

    def _publish(self, findings: list[Finding], trace: Trace) -> None:
        is_stopping = any(map(self._stops, findings))
        if self._is_early(trace) and not is_stopping:
            return
        untold = self._untold(findings)
        has_news = bool(untold) or self._told is None
        self._told = {*(self._told or ()), *map(identity, findings)}
        if has_news and not is_stopping:  # or else the exception says it
            self._say(untold, trace)
        self._log(findings, trace, with_text=has_news or trace.has_finished)

    def _untold(self, findings: list[Finding]) -> list[Finding]:
        return [each for each in findings if identity(each) not in (self._told or ())]

    def _say(self, findings: list[Finding], trace: Trace) -> None:
        gap = "\n\n" if findings else " "
        text = f"gradlint, after step {self.step}:{gap}{terminal.without_picture(findings, trace)}"
        click.echo(f"\n{text}", err=True)  # a progress bar may be on the line

    def _log(self, findings: list[Finding], trace: Trace, with_text: bool) -> None:
        faults = [each for each in findings if each.fails]
        severities, codes = Counter(each.severity for each in faults), Counter(each.code for each in faults)
        statuses = Counter(each.status for each in trace.parameters)
        self._codes.update(codes)  # one that is cleared later goes back to zero
        counts = {
            **{f"{each.value}s": severities[each] for each in (Severity.ERROR, Severity.WARNING)},
            **{code: codes[code] for code in sorted(self._codes)},
            **{f"parameters/{each.name.lower()}": statuses[each] for each in TRACED_STATUSES},
        }
        self.log_counts({f"gradlint/{name}": count for name, count in counts.items()})
        if with_text:
            self.log_text(click.unstyle(terminal.full(findings, trace)))


def as_markdown(text: str) -> str:
    """A block of code, in which nothing is markup."""
    return textwrap.indent(text, "    ")
