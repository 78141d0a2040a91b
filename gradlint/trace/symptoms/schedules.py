"""Learning-rate schedulers that are never stepped, are stepped at the wrong pace, or set another's rate."""

from __future__ import annotations

import linecache
import math
import sys
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.lines.conditions import loops_around
from gradlint.trace.lines.frames import outwards
from gradlint.trace.lines.written import FramePosition
from gradlint.trace.records.ledger import OptimizerRecord
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import Run, Watcher

FEWEST_STEPS = 8
SPENT = 1e-3  # of the first rate
MOST_SCHEDULES = 64
MADE, STEPS = "the scheduler is made here", "the optimizer steps here"


@dataclass(eq=False)
class ScheduleRecord:
    kind: type
    made_at: Span
    optimizer: OptimizerRecord
    before: int  # the steps that the optimizer had taken by then
    length: float  # of its own steps, after which it has nothing left to do
    steps: int = 0
    stepped_at: Span | None = None
    is_in_an_inner_loop: bool = False
    idle: int = 0  # its latest steps, between which its optimizer took none
    last_step: int = -1  # of its optimizer
    rate: float | None = None

    @property
    def updates(self) -> int:
        return self.optimizer.steps - self.before


class ScheduleWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._records: list[ScheduleRecord] = []
        self._of: WeakTable[Any, ScheduleRecord] = WeakTable()
        self._stepped: set[OptimizerRecord] = set()  # whose rate any scheduler has set, also an older one
        self._patched: set[type] = set()

    def start(self) -> None:
        for kind in (LRScheduler, lr_scheduler.ReduceLROnPlateau):
            self.run.after(kind, "__init__", self._made)
        for composite in (LRScheduler, lr_scheduler.SequentialLR, lr_scheduler.ChainedScheduler):
            self._watch_steps(composite)

    def _watch_steps(self, kind: type) -> None:
        owner = next(each for each in kind.__mro__ if "step" in vars(each))
        if owner not in self._patched:
            self._patched.add(owner)
            self.run.after(owner, "step", self._step)

    def _made(self, _: None, scheduler: Any, *__: Any, **___: Any) -> None:
        self._watch_steps(type(scheduler))
        if isinstance(scheduler.optimizer, Optimizer) and len(self._records) < MOST_SCHEDULES:
            held = self.ledger.optimizers.get(scheduler.optimizer)
            if held and held.is_kept:
                record = ScheduleRecord(
                    type(scheduler), self.run.here(), held, held.steps, _length(scheduler)
                )
                self._of[scheduler] = record
                self._records.append(record)

    def _step(self, _: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        optimizer = getattr(scheduler, "optimizer", None)
        if not self.run.steps or not (held := optimizer and self.ledger.optimizers.get(optimizer)):
            return
        self._stepped.update([held] * held.is_kept)
        if not (record := self._of.get(scheduler)):
            return
        if not record.steps:
            way = [
                FramePosition.of(each) for each in outwards(sys._getframe()) if self.run.frames.is_user(each)
            ]
            record.stepped_at = self.run.here()
            record.is_in_an_inner_loop = (
                sum(map(loops_around, way)) > 1 or ".step(" not in record.stepped_at.line
            )
        record.steps += 1
        record.idle, record.last_step = (record.idle + 1) * (record.last_step == held.steps), held.steps
        record.length = math.inf if args or kwargs else record.length  # it is told the epoch
        rate = optimizer.param_groups[0]["lr"] if optimizer else None
        record.rate = rate if isinstance(rate, float) else None

    def conclude(self) -> None:
        for record in self._records:
            if record.steps and record.stepped_at:
                self._judge_owner(record, record.stepped_at)
                self._judge_pace(record, record.stepped_at)
            elif record.optimizer not in self._stepped and record.updates and not self.run.is_cut_short:
                self._never_stepped(record)

    def _never_stepped(self, record: ScheduleRecord) -> None:
        """A framework may be waiting for the end of an epoch."""
        at, evidence = (
            record.optimizer.stepped_at,
            f"its optimizer took {counted(record.updates, 'step')}, and it took none",
        )
        is_explained = any(entry.is_stuck for entry in record.optimizer.entries)
        if (
            record.updates >= FEWEST_STEPS
            and at
            and ".step(" in at.line
            and not (is_explained or _may_step(record))
        ):
            self.log.fault("GL908", "never", record.made_at, evidence, None, [(at, STEPS)])
        self.log.note("GL908", Weight.SYMPTOM, evidence, record.made_at)

    def _judge_owner(self, record: ScheduleRecord, at: Span) -> None:
        own = record.optimizer
        others = [each for each in self.ledger.optimizer_records if each.steps and not each.is_scheduled]
        twins = [
            each for each in self._records if (each.optimizer, each.kind) == (own, record.kind) and each.steps
        ]
        if record.idle and (heirs := [each for each in others if each.bits & own.bits]):
            evidence = (
                f"its optimizer was idle for its last {record.idle + 1} steps, while another had the weights"
            )
        elif record in twins[1:] and twins[0].before == record.before and (heirs := others):
            evidence = f"two of `{record.kind.__name__}` set one optimizer's rate, and none set another's"
        else:
            return
        way = [
            (heirs[0].made_at, "the optimizer with no scheduler is made here"),
            (at, "the scheduler steps here"),
        ]
        self.log.fault("GL908", "other", record.made_at, evidence, None, way)

    def _judge_pace(self, record: ScheduleRecord, at: Span) -> None:
        rate = "" if record.rate is None else f", and the rate ended at {record.rate:.2g}"
        evidence = f"it took {counted(record.steps, 'step')} in {record.updates} of the optimizer's{rate}"
        is_by_batch = record.steps >= 0.9 * record.updates > 1 and record.is_in_an_inner_loop
        if record.kind is lr_scheduler.OneCycleLR:
            if (
                record.updates >= max(0.9 * record.length, 4 * record.steps, FEWEST_STEPS)
                and record.length < math.inf
            ):
                self.log.fault("GL908", "by-epoch", at, evidence, None, [(record.made_at, MADE)])
        elif is_by_batch and record.steps >= max(2 * record.length, FEWEST_STEPS):
            self.log.fault(
                "GL908", "by-batch", at, evidence, None, [(record.made_at, MADE)], [at, record.made_at]
            )
        elif is_by_batch:
            self.log.note("GL908", Weight.SYMPTOM, evidence, at)


def _may_step(record: ScheduleRecord) -> bool:
    """Whether its file has a step for it, which a longer run may come to."""
    name = record.made_at.line.partition("=")[0].strip()
    return any(
        f"{name}.step(" in line.partition("#")[0] for line in linecache.getlines(record.made_at.filename)
    )


def _length(scheduler: Any) -> float:
    """A cosine may be meant to come back once, and a last milestone may lie well before the end."""
    kind, gamma = type(scheduler), getattr(scheduler, "gamma", 1)
    decays = math.log(SPENT, gamma) if isinstance(gamma, float) and 0 < gamma < 1 else math.inf
    match kind:
        case lr_scheduler.ExponentialLR:
            return decays
        case lr_scheduler.StepLR:
            return decays * float(scheduler.step_size)
        case lr_scheduler.MultiStepLR:
            return 4.0 * max(scheduler.milestones, default=math.inf)
        case lr_scheduler.CosineAnnealingLR:
            return 2.0 * float(scheduler.T_max)
        case lr_scheduler.OneCycleLR:
            return float(scheduler.total_steps)
    return math.inf
