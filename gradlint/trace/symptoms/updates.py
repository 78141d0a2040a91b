"""Steps that change nothing: a learning rate of zero, or updates too small for the weights' precision."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeGuard

import torch
from torch.optim import Optimizer

from gradlint.core.finding import Span
from gradlint.core.text import counted
from gradlint.trace.records.ledger import (
    BackwardRecord,
    LeafEntry,
    OptimizerRecord,
    grad_of,
    is_torchs_own,
    parameters_of,
)
from gradlint.trace.records.log import named
from gradlint.trace.records.meter import Readings, sample, spread
from gradlint.trace.run import OptimizerStep, Run, Watcher
from gradlint.trace.symptoms import rounding
from gradlint.trace.symptoms.unreached import ENOUGH_STEPS

FEW = 0.1  # of the values that have a gradient
LONG = 0.25  # of a run
MOST_SAMPLED = 12  # tensors, spread over the optimizer's
MOST_MEASURES = 24  # steps


@dataclass
class UpdateStats:
    """One optimizer's learning rate, and how much its measured steps changed the weights."""

    idle_steps: int = 0  # the latest ones, with a learning rate of zero
    is_rising: bool = False  # the rate, at the latest step that was measured
    rate: float = 0.0
    next_rate: float = 0.0  # the highest since the last step, as ZeRO steps one group at a time
    shares: list[float] = field(default_factory=list)  # of the sampled values that each measured step changed
    dtype: str = ""
    loses_nothing: bool = False  # it rounds at random, or keeps what rounding takes

    @property
    def is_settled(self) -> bool:
        """One step that changes enough values rules out rounding for good."""
        return self.loses_nothing or len(self.shares) >= MOST_MEASURES or max(self.shares, default=0) >= FEW


class WeightSamples(NamedTuple):
    """Values sampled before a step from the parameters on one device."""

    parameters: tuple[torch.Tensor, ...]
    before: torch.Tensor
    wanted: torch.Tensor  # which of these values have a gradient
    sizes: list[int]  # of each parameter's share in those two


def moves(optimizer: Optimizer) -> bool:
    return _rate(optimizer) != 0


def _rate(optimizer: Optimizer) -> float:
    """The highest learning rate."""
    rates = (group.get("lr") for group in optimizer.param_groups if group["params"])
    return max((abs(float(rate)) if _is_readable(rate) else 1.0 for rate in rates), default=1.0)


def _is_readable(rate: object) -> TypeGuard[float]:
    """A look at a tensor on another device would wait for it."""
    if type(rate) is torch.Tensor:
        return rate.is_cpu and rate.numel() == 1 and not rate.requires_grad
    return isinstance(rate, float | int)


class UpdateWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._stats: dict[OptimizerRecord, UpdateStats] = defaultdict(UpdateStats)
        # During a step: parameters with some of their old values, and the same joined for each device.
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._batches: list[WeightSamples] = []
        self._overflow: torch.Tensor | None = None
        self._draws: list[object] | None = None  # noted only for a step whose updates seem to be lost

    def before_update(self, optimizer: Optimizer) -> None:
        record = self.ledger.optimizer_record(optimizer)
        self._samples, self._batches, self._draws = [], [], None
        if not record.is_kept:
            return
        stats, rate = self._stats[record], _rate(optimizer)
        stats.next_rate = max(stats.next_rate, rate) if record.holds_copies else rate
        if self.run.is_deep and rate and not stats.is_settled:
            trainable = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
            chosen = trainable[:: len(trainable) // MOST_SAMPLED | 1]
            self._samples = [(each, values) for each in chosen if (values := sample(each)) is not None]
            if stats.shares and not is_torchs_own(optimizer):
                self._draws = self._draws_now()

    def _draws_now(self) -> list[object]:
        return [
            self.run.draws,
            *rounding.random_state(dict.fromkeys(each.device for _, each in self._samples)),
        ]

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        self._draws = self._draws and self._draws_now()  # those of a closure are the model's

    def on_step(self, step: OptimizerStep) -> None:
        if not step.record.is_kept:
            return
        stats, self._overflow = self._stats[step.record], step.overflow
        step.on_measured.append(partial(_note_rate, stats, stats.next_rate, bool(self._samples)))
        stats.next_rate = 0.0
        by_device: dict[torch.device, list[tuple[torch.Tensor, ...]]] = defaultdict(list)
        for parameter, before in self._samples:
            gradient = spread(grad_of(parameter))
            if gradient is not None and gradient.device == before.device:
                by_device[before.device].append((parameter, before, gradient))
        self._batches = [
            WeightSamples(
                parameters, torch.cat(before), torch.cat(gradients) != 0, [each.shape[0] for each in before]
            )
            for parameters, before, gradients in (zip(*each, strict=True) for each in by_device.values())
        ]

    def after_update(self, optimizer: Optimizer) -> None:
        counts: list[torch.Tensor] = []
        for parameters, before, wanted, _ in self._batches:
            now = [
                each for each in map(spread, parameters) if each is not None and each.device == before.device
            ]
            if len(now) == len(parameters):
                counts += [wanted.sum().float(), (wanted & (torch.cat(now) != before)).sum().float()]
        if counts:
            stats = self._stats[self.ledger.optimizer_record(optimizer)]
            dtype = str(self._samples[0][0].dtype).removeprefix("torch.")
            self.run.meter.largest([self._overflow, *counts], partial(_note_share, stats, dtype))
            if self._draws:
                self._examine(optimizer, stats)
        self._samples, self._batches, self._overflow, self._draws = [], [], None, None

    def _examine(self, optimizer: Optimizer, stats: UpdateStats) -> None:
        stats.loses_nothing |= self._draws != self._draws_now()
        samples = [
            each
            for parameters, before, wanted, sizes in self._batches
            for each in zip(parameters, before.split(sizes), wanted.split(sizes), strict=True)
        ]
        narrowest = min(parameter.itemsize for parameter, _, _ in samples)
        samples = [each for each in samples if each[0].itemsize == narrowest]
        self.run.meter.largest(
            rounding.keeps_remainders(optimizer, samples), partial(_note_remainders, stats)
        )

    def conclude(self) -> None:
        for entry in self.ledger.entries:
            entry.is_stuck = False
        for record, stats in self._stats.items():
            entries = [entry for entry in record.entries if entry.nonzero and entry not in self.log.explained]
            if entries and record.stepped_at and record.updates >= ENOUGH_STEPS:
                self._judge(record, stats, entries, record.stepped_at)

    def _judge(self, record: OptimizerRecord, stats: UpdateStats, entries: list[LeafEntry], at: Span) -> None:
        made_at, steps = record.made_at, counted(record.updates, "step")
        way = [(made_at, "the optimizer is made here"), (at, "and steps here")]
        # A schedule that is stepped once an epoch may still be warming up when a run is cut short.
        may_rise = record.is_scheduled and self.run.is_cut_short and stats.idle_steps == record.updates
        if stats.idle_steps >= max(ENOUGH_STEPS, LONG * record.updates) and not may_rise:
            last = "all" if stats.idle_steps == record.updates else f"the last {stats.idle_steps} of"
            evidence = f"the learning rate was 0 in {last} {steps}, while {named(entries)} had gradients"
            self.log.fault("GL509", "rate", record.scheduled_at or made_at or at, evidence, None, way)
        elif (
            len(stats.shares) > 1 and max(stats.shares) < FEW and not (stats.is_rising or stats.loses_nothing)
        ):
            evidence = (
                f"in each of {len(stats.shares)} measured steps, at most {max(stats.shares):.0%} of the "
                f"sampled {stats.dtype} values that had a gradient changed"
            )
            converted_at = next((entry.converted_at for entry in entries if entry.converted_at), None)
            way = [(converted_at, f"the weights become {stats.dtype} here"), *way]
            self.log.fault("GL509", "rounding", made_at or at, evidence, None, way, dtype=stats.dtype)
        elif stats.idle_steps < record.updates:
            return
        for entry in entries:
            entry.is_stuck = True


def _note_rate(stats: UpdateStats, rate: float, is_measured: bool, readings: Readings) -> None:
    stats.idle_steps = 0 if rate else stats.idle_steps + 1
    if is_measured:
        stats.is_rising = rate > stats.rate
    stats.rate = rate


def _note_share(stats: UpdateStats, dtype: str, readings: Readings) -> None:
    overflow, *counts = (each or 0.0 for each in readings)
    if not overflow and (wanted := sum(counts[::2])):
        stats.shares.append(sum(counts[1::2]) / wanted)
        stats.dtype = dtype


def _note_remainders(stats: UpdateStats, readings: Readings) -> None:
    stats.loses_nothing |= all(readings)
