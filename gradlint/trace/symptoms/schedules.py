"""Learning-rate schedulers that are never stepped, are stepped at the wrong pace, or set another's rate."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.lines.conditions import loops_around
from gradlint.trace.lines.frames import outwards
from gradlint.trace.lines.written import FramePosition, calls_of
from gradlint.trace.records.ledger import OptimizerRecord
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import OptimizerStep, Run, Watcher

FEWEST_STEPS = 8
FEWEST_BATCHES = 4  # in an epoch
SPENT = 1e-3  # of the highest rate
MOST_SCHEDULES = 64
MADE, STEPS = "the scheduler is made here", "the optimizer steps here"
COUNT_EPOCHS = (
    lr_scheduler.StepLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.CosineAnnealingLR,
)
LENGTHS = {name for fact in facts.with_effect("schedule-length") for name in fact.places("length")}


@dataclass(eq=False)
class ScheduleRecord:
    kind: type
    made_at: Span
    way: list[FramePosition]  # the user's calls that led there
    optimizer: OptimizerRecord
    before: int  # the steps that the optimizer had taken by then
    length: float  # of its own steps, after which it has nothing left to do
    full_rate: float  # the optimizer's own
    first_rate: float
    rate: float = math.nan  # the latest; like the other two, NaN if it is a tensor
    peak: float = 0.0
    steps: int = 0
    alive: int = 0  # the last of these that left a rate worth the name
    stepped_at: Span | None = None
    loops: float = 0  # around that; infinite for a framework's
    told: float = 0  # the latest epoch that it was given
    went_back: int = 0  # how often that was less than the one before
    idle: int = 0  # its latest steps, between which its optimizer took none
    needed: int = 0  # those of all its steps that followed one of its optimizer
    position: int = 0  # by its own count
    last_step: int = -1  # of its optimizer

    @property
    def updates(self) -> int:
        return self.optimizer.steps - self.before


class ScheduleWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._records: list[ScheduleRecord] = []
        self._of: WeakTable[Any, ScheduleRecord] = WeakTable()
        self._stepped: set[OptimizerRecord] = set()  # whose rate any scheduler has set, also an older one
        self._dropped: set[ScheduleRecord] = set()  # by the program, while an optimizer went on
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

    def _way(self) -> list[FramePosition]:
        return [FramePosition.of(each) for each in outwards(sys._getframe()) if self.run.frames.is_user(each)]

    def _made(self, _: None, scheduler: Any, *__: Any, **___: Any) -> None:
        self._watch_steps(type(scheduler))
        if isinstance(optimizer := scheduler.optimizer, Optimizer) and len(self._records) < MOST_SCHEDULES:
            held = self.ledger.optimizers.get(optimizer)
            if held and held.is_kept:
                rates = _rate(optimizer, "initial_lr"), _rate(optimizer)
                record = ScheduleRecord(
                    type(scheduler),
                    self.run.here(),
                    self._way(),
                    held,
                    held.steps,
                    _length(scheduler),
                    *rates,
                )
                self._of[scheduler] = record
                self._records.append(record)

    def _step(self, _: None, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        optimizer: Any = getattr(scheduler, "optimizer", None)
        if not self.run.steps or not (held := optimizer and self.ledger.optimizers.get(optimizer)):
            return
        if held.is_kept:
            self._stepped.add(held)
        if not (record := self._of.get(scheduler)):
            return
        if not record.steps:
            record.stepped_at = self.run.here()
            is_frameworks = record.stepped_at == held.stepped_at
            record.loops = math.inf if is_frameworks else sum(map(loops_around, self._way()))
        record.steps += 1
        record.needed += record.last_step != held.steps
        if isinstance(position := getattr(scheduler, "last_epoch", None), int):
            record.position = position
        record.idle, record.last_step = (record.idle + 1) * (record.last_step == held.steps), held.steps
        if args or kwargs:  # it is told the epoch
            told = (*args, *kwargs.values())[0]
            if isinstance(told, float) and type(scheduler) in COUNT_EPOCHS:
                record.went_back += told < record.told
                record.told = told
            record.length = math.inf
        record.rate = _rate(optimizer)
        if record.rate > record.peak:
            record.peak = record.rate
        if not record.rate < SPENT * record.peak:
            record.alive = record.steps

    def on_step(self, step: OptimizerStep) -> None:
        if step.record.steps == FEWEST_STEPS - 1:
            alive = [each for _, each in self._of.items()]
            self._dropped |= {each for each in self._records if each not in alive}

    def conclude(self) -> None:
        for record in self._records:
            if record.steps and record.stepped_at:
                self._judge_owner(record, record.stepped_at)
                self._judge_pace(record, record.stepped_at)
            elif record.optimizer not in self._stepped and record.updates and not self.run.is_cut_short:
                self._never_stepped(record)

    def _never_stepped(self, record: ScheduleRecord) -> None:
        """A framework, whose one call makes both passes and steps, may be waiting for the end of an epoch."""
        at = record.optimizer.stepped_at
        evidence = f"its optimizer took {counted(record.updates, 'step')}, and it took none"
        is_frameworks = any(done.span == at for done in self.ledger.passes.values())
        is_explained = any(entry.is_stuck for entry in record.optimizer.entries)
        may_come = record not in self._dropped and (is_frameworks or self._may_step(record))
        if record.updates >= FEWEST_STEPS and not (is_explained or may_come):
            self.log.fault("GL908", "never", record.made_at, evidence, None, [(at, STEPS)])
        self.log.note("GL908", Weight.SYMPTOM, evidence, record.made_at)

    def _may_step(self, record: ScheduleRecord) -> bool:
        """Whether the code that trains has a call of `step` that only a longer run may come to."""
        known = [each.stepped_at for each in self.ledger.optimizer_records]
        known += [each.stepped_at for each in self._records]
        functions = [*(each.code for each in record.way), *self.run.timeline.functions()]
        files = {each.co_filename: each for each in functions}
        lines = (self.run.frames.line(code, row) for code in files.values() for row in calls_of(code, "step"))
        unseen = (line for line in lines if not self.run.timeline.has_run(line))
        return any(not any(line.shares_a_row(each) for each in known if each) for line in unseen)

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
        rate = "" if math.isnan(record.rate) else f", and the rate ended at {record.rate:.2g}"
        evidence = f"it took {counted(record.steps, 'step')} in {record.updates} of the optimizer's{rate}"
        is_by_batch = record.steps >= 0.9 * record.updates > 1 and record.loops > 1
        is_by_epoch = record.updates >= FEWEST_BATCHES * record.steps
        has_ended = record.updates >= FEWEST_STEPS and not self.run.is_cut_short
        if record.went_back > 1 and record.told % 1:
            message = "metric"
        elif self._is_remade(record):
            message = "remade"
        elif _is_hurried(record):
            message = "extra"
        elif is_by_batch and record.steps >= FEWEST_STEPS and _ended_early(record):
            message = "by-batch"
        elif is_by_epoch and has_ended and _hardly_began(record):
            message = "by-epoch"
        elif has_ended and not record.loops and record.steps == 1 and self._came_last(record):
            message = "late"
        else:
            if is_by_batch or is_by_epoch:
                self.log.note("GL908", Weight.SYMPTOM, evidence, at)
            return
        self.log.fault("GL908", message, at, evidence, None, [(record.made_at, MADE)], [at, record.made_at])

    def _is_remade(self, record: ScheduleRecord) -> bool:
        """Its line has made several for the same weights, and each took one step, to the same rate."""
        same = [
            e
            for e in self._records
            if e.made_at == record.made_at and e.optimizer.bits == record.optimizer.bits
        ]
        return len(same) >= 3 and all(each.steps == 1 and each.rate == record.rate for each in same)

    def _came_last(self, record: ScheduleRecord) -> bool:
        """A script may be one epoch of many, and save the scheduler for the next."""
        return record.last_step == record.optimizer.steps and not calls_of(record.way[0].code, "state_dict")


def _rate(optimizer: Optimizer, key: str = "lr") -> float:
    rate = optimizer.param_groups[0].get(key, optimizer.param_groups[0].get("lr"))
    return rate if isinstance(rate, float | int) else math.nan


def _ended_early(record: ScheduleRecord) -> bool:
    """A cosine may be meant to come back once, and a last milestone may lie well before the end.

    A rate of exactly zero is GL509's.
    """
    has_died = record.rate > 0 and record.alive < 0.75 * record.steps
    return has_died or (record.steps >= 4 * record.length and record.rate != 0)


def _is_hurried(record: ScheduleRecord) -> bool:
    """Its length fits the steps that followed the optimizer's, and others took it far beyond its end."""
    fits = 0.9 * record.length <= record.needed <= 1.1 * record.length + 1
    has_overrun = record.position >= 1.5 * record.needed and record.steps >= 1.5 * record.needed
    return fits and has_overrun and record.needed > 2


def _hardly_began(record: ScheduleRecord) -> bool:
    """It is as long as the whole run has batches, or is still early in a warm-up."""
    if record.kind is lr_scheduler.OneCycleLR:
        return record.updates >= 0.9 * record.length
    is_long = record.steps >= 3 or record.first_rate == 0
    is_warming_up = is_long and record.first_rate < record.rate <= record.full_rate / 4
    return is_warming_up or (record.steps > 1 and abs(record.updates - record.length) <= record.steps / 2)


def _length(scheduler: Any) -> float:
    """The schedules of transformers and diffusers keep theirs in a partial function."""
    functions = (each for each in vars(scheduler).get("lr_lambdas", ()) if isinstance(each, partial))
    settings = {**vars(scheduler), **{key: e for each in functions for key, e in each.keywords.items()}}
    if type(scheduler) is lr_scheduler.MultiStepLR:
        return max(scheduler.milestones, default=math.inf)
    has_an_end = type(scheduler) is not lr_scheduler.StepLR and "factor" not in settings
    has_an_end &= type(scheduler) is not lr_scheduler.LinearLR
    lengths = [value for key, value in settings.items() if key in LENGTHS and isinstance(value, int | float)]
    return float(max(lengths)) if lengths and has_an_end else math.inf
