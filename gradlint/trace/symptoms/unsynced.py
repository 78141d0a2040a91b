"""Steps that come while DDP or FSDP still holds the gradients back for an accumulation."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradlint.core.finding import Span
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, tree
from gradlint.trace.hooks.calls import tensors_in
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, OptimizerRecord, bits_of, is_deepspeeds
from gradlint.trace.records.log import named
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import OptimizerStep, Run, Watcher

STEPS = "the optimizer steps here"
FEWEST_STEPS = 2


@dataclass(eq=False)
class Averaging:
    """How one DDP wrapper has fared in the deep tier."""

    leaves: int
    off_at: Span | None = None  # where it was last told not to average
    will_average: bool | None = None  # in the next backward pass; None with no forward pass since the last
    held_back_at: Span | None = None  # what kept its latest backward pass from being averaged
    has_averaged: bool = False
    early_steps: Counter[tuple[Span, Span | None]] = field(default_factory=Counter)  # by that line and theirs


class UnaveragedWatcher(Watcher):
    """DDP, whose ranks then each step with a gradient of their own."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._of: WeakTable[DistributedDataParallel, Averaging] = WeakTable()
        self._all: list[Averaging] = []
        self._exchanges = False  # the program sends more than scalars by itself, as local SGD does

    def start(self) -> None:
        self.run.after(DistributedDataParallel, "__init__", self._wrapped)
        self.run.before(DistributedDataParallel, "__setattr__", self._set)
        self.run.before(*internals.STARTS_DDP_FORWARD, self._called)
        for name in internals.CHECK_WHAT_IS_SENT if torch.distributed.is_available() else ():
            self.run.before(torch.distributed.distributed_c10d, name, self._sending)

    def _wrapped(self, _: None, model: DistributedDataParallel, *__: Any, **___: Any) -> None:
        if model.process_group.size() > 1:
            self._of[model] = record = Averaging(bits_of(map(self.ledger.enlist, tree.parameters(model))))
            self._all.append(record)

    def _set(self, model: DistributedDataParallel, name: str, value: object) -> None:
        if name == "require_backward_grad_sync" and not value and (record := self._of.get(model)):
            record.off_at = self.run.frames.here()

    def _called(self, model: DistributedDataParallel, *_: Any, **__: Any) -> None:
        if self.run.is_deep and torch.is_grad_enabled() and (record := self._of.get(model)):
            record.will_average = record.will_average or bool(model.require_backward_grad_sync)

    def _sending(self, tensors: object, *_: Any) -> None:
        if self.run.trace.backward_passes and not self._exchanges:
            self._exchanges = any(t.is_floating_point() and t.numel() > 1 for t in tensors_in([tensors]))

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        for record in self._all if done.reached else ():
            if record.leaves & (done.reached or 0):
                record.has_averaged |= bool(record.will_average)
                record.held_back_at = record.off_at if record.will_average is False else None
                record.will_average = None

    def on_step(self, step: OptimizerStep) -> None:
        for record in self._all if self.run.is_deep and step.record.pending else ():
            if record.held_back_at and record.leaves & step.record.bits:
                record.early_steps[record.held_back_at, step.record.stepped_at] += 1

    def conclude(self) -> None:
        """Local SGD never lets DDP average, and a run that is cut short may not have come to its own sum."""
        for each in () if self._exchanges else self._all:
            for (off_at, stepped_at), count in each.early_steps.items():
                if count >= FEWEST_STEPS and (each.has_averaged or not self.run.is_cut_short):
                    evidence = (
                        f"{counted(count, 'step')} came after a backward pass that DDP had not averaged"
                    )
                    self.log.fault("GL913", "unaveraged", off_at, evidence, None, [(stepped_at, STEPS)])


class UndeliveredWatcher(Watcher):
    """FSDP, whose optimizer then gets no gradient at all."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._off_at: Span | None = None
        self._empty_steps: Counter[OptimizerRecord] = Counter()
        self._gathered: dict[OptimizerRecord, list[LeafEntry]] = {}  # copies that it holds in place of shards

    def start(self) -> None:
        self.run.after_import("torch.distributed.fsdp", self._patch)

    def _patch(self, module: Any) -> None:
        self.run.before(module.FSDPModule, "set_requires_gradient_sync", self._switching)

    def _switching(self, _: object, requires_gradient_sync: bool, **__: Any) -> None:
        self._off_at = None if requires_gradient_sync else self.run.frames.here()

    def on_step(self, step: OptimizerStep) -> None:
        if step.record.holds_copies or step.is_late or not (step.shards and any(step.fed)):
            return
        if self._off_at and all(each is None for each in step.shards):
            self._empty_steps[step.record] += 1
        # Under FSDP 1, a rank may hold no part of a parameter that got a gradient.
        elif self.run.is_deep and not any(map(internals.is_flattened, step.parameters)):
            rows = zip(step.entries, step.parameters, step.fed, step.shards, strict=True)
            self._gathered[step.record] = [
                entry
                for entry, parameter, is_fed, given in rows
                if is_fed
                and given is None
                and type(parameter) is torch.nn.Parameter
                and not is_deepspeeds(parameter)
            ]

    def conclude(self) -> None:
        for record, count in self._empty_steps.items():
            if self._off_at and count == record.steps >= FEWEST_STEPS:
                fed = [entry for entry in record.entries if entry.fed]
                self._report("GL509", "held-back", self._off_at, record, fed)
        for record, entries in self._gathered.items():
            if entries and record.span:
                self._report("GL805", "gathered", record.span, record, entries)

    def _report(
        self, code: str, message: str, at: Span, record: OptimizerRecord, lost: list[LeafEntry]
    ) -> None:
        evidence = f"{named(lost)} got gradients, and the optimizer found none"
        self.log.fault(code, message, at, evidence, None, [(record.stepped_at, STEPS)])
        for entry in lost:
            entry.is_stuck = True
