"""Steps that change nothing: a learning rate of zero, or updates too small for the weights' precision."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from gradlint.core.finding import Span
from gradlint.core.text import counted
from gradlint.trace.ledger import Book, Entry, grad_of, parameters_of
from gradlint.trace.log import named
from gradlint.trace.meter import Readings, sample, spread
from gradlint.trace.run import Run, Step, Watcher
from gradlint.trace.symptoms.unreached import ENOUGH_STEPS

FEW = 0.1  # of the values that have a gradient
LONG = 0.25  # of a run
MOST_SAMPLED = 32  # tensors, spread over the optimizer's
MOST_MEASURES = 24  # steps


@dataclass
class Record:
    idle_steps: int = 0  # the latest ones, with a learning rate of zero
    is_rising: bool = False  # the rate, at the latest step that was measured
    rate: float = 0.0
    shares: list[float] = field(default_factory=list)  # of the sampled values that each measured step changed
    dtype: str = ""

    @property
    def is_settled(self) -> bool:
        """One step that changes enough values rules out rounding for good."""
        return len(self.shares) >= MOST_MEASURES or max(self.shares, default=0) >= FEW


class Batch(NamedTuple):
    parameters: tuple[torch.Tensor, ...]
    before: torch.Tensor
    wanted: torch.Tensor  # which of these values have a gradient


def moves(optimizer: Optimizer) -> bool:
    return _rate(optimizer) != 0


def _rate(optimizer: Optimizer) -> float:
    """The highest learning rate. A tensor is not read, since that would wait for its device."""
    rates = (group.get("lr") for group in optimizer.param_groups if group["params"])
    return max((abs(rate) if isinstance(rate, float | int) else 1.0 for rate in rates), default=1.0)


class Updates(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._records: dict[Book, Record] = defaultdict(Record)
        # During a step: parameters with some of their old values, and the same joined for each device.
        self._samples: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._batches: list[Batch] = []

    def before_update(self, optimizer: Optimizer) -> None:
        book, self._samples, self._batches = self.ledger.book(optimizer), [], []
        is_due = self.run.is_deep and book.is_kept and moves(optimizer)
        if is_due and not self._records[book].is_settled:
            trainable = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
            chosen = trainable[:: len(trainable) // MOST_SAMPLED | 1]
            self._samples = [(each, values) for each in chosen if (values := sample(each)) is not None]

    def on_step(self, step: Step) -> None:
        if not step.book.is_kept:
            return
        record, rate = self._records[step.book], _rate(step.optimizer)
        record.idle_steps = 0 if rate else record.idle_steps + 1
        if self._samples:
            record.is_rising = rate > record.rate
        record.rate = rate
        if getattr(step.optimizer, "found_inf", None) is not None:  # it may skip this step by itself
            self._samples = []
        by_device: dict[torch.device, list[tuple[torch.Tensor, ...]]] = defaultdict(list)
        for parameter, before in self._samples:
            gradient = spread(grad_of(parameter))
            if gradient is not None and gradient.device == before.device:
                by_device[before.device].append((parameter, before, gradient))
        self._batches = [
            Batch(parameters, torch.cat(before), torch.cat(gradients) != 0)
            for parameters, before, gradients in (zip(*each, strict=True) for each in by_device.values())
        ]

    def after_update(self, optimizer: Optimizer) -> None:
        counts: list[torch.Tensor] = []
        samples, batches, self._samples, self._batches = self._samples, self._batches, [], []
        for parameters, before, wanted in batches:
            now = [
                each for each in map(spread, parameters) if each is not None and each.device == before.device
            ]
            if len(now) == len(parameters):
                counts += [wanted.sum().float(), (wanted & (torch.cat(now) != before)).sum().float()]
        if counts:
            dtype = str(samples[0][0].dtype).removeprefix("torch.")
            self.run.meter.largest(
                counts, partial(self._counted, self._records[self.ledger.book(optimizer)], dtype)
            )

    def _counted(self, record: Record, dtype: str, readings: Readings) -> None:
        if wanted := sum(each or 0 for each in readings[::2]):
            record.shares.append(sum(each or 0 for each in readings[1::2]) / wanted)
            record.dtype = dtype

    def conclude(self) -> None:
        for book, record in self._records.items():
            entries = [entry for entry in book.entries if entry.nonzero and entry not in self.log.explained]
            if entries and book.stepped_at and book.steps >= ENOUGH_STEPS:
                self._judge(book, record, entries, book.stepped_at)

    def _judge(self, book: Book, record: Record, entries: list[Entry], at: Span) -> None:
        made_at, steps = book.made_at, counted(book.steps, "step")
        way = [(made_at, "the optimizer is made here"), (at, "and steps here")]
        # A schedule that is stepped once an epoch may still be warming up when a run is cut short.
        may_rise = book.is_scheduled and self.run.is_cut_short and record.idle_steps == book.steps
        if record.idle_steps >= max(ENOUGH_STEPS, LONG * book.steps) and not may_rise:
            last = "all" if record.idle_steps == book.steps else f"the last {record.idle_steps} of"
            evidence = f"the learning rate was 0 in {last} {steps}, while {named(entries)} had gradients"
            self.log.fault("GL509", "rate", book.scheduled_at or made_at or at, evidence, None, way)
        elif len(record.shares) > 1 and max(record.shares) < FEW and not record.is_rising:
            evidence = (
                f"in each of {len(record.shares)} measured steps, at most {max(record.shares):.0%} of the "
                f"sampled {record.dtype} values that had a gradient changed"
            )
            converted_at = next((entry.converted_at for entry in entries if entry.converted_at), None)
            way = [(converted_at, f"the weights become {record.dtype} here"), *way]
            self.log.fault("GL509", "rounding", made_at or at, evidence, None, way, dtype=record.dtype)
        elif record.idle_steps < book.steps:
            return
        for entry in entries:
            entry.is_stuck = True
