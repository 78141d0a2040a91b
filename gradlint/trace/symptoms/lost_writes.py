"""A write to a weight that DeepSpeed drops: inside a read-only gather, or beside its own master copy."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.trace.hooks import tree
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import is_deepspeeds
from gradlint.trace.records.meter import Readings, sample
from gradlint.trace.run import Run, Watcher

MOST_WRITES = 16


class WeightWrite(NamedTuple):
    """A write to a weight, kept to see whether it lasts."""

    span: Span
    parameter: Any  # held only until the next backward pass after a step
    values: torch.Tensor  # a sample of what it wrote; of this rank's partition under ZeRO-3
    steps: int


class LostWriteWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._writes: list[WeightWrite] = []
        self._lines = [span for finding in run.flagged("GL802") for span in finding.spans[:1]]

    def on_write(self, call: TorchCall) -> None:
        at, target = call.at, call.operands[0]
        if not (at and any(map(at.shares_a_row, self._lines))) or len(self._writes) >= MOST_WRITES:
            return
        parameter: Any = (
            target.tensor if isinstance(target.tensor, Parameter) else self._holder(target.tag.alias)
        )
        values = sample(getattr(parameter, "ds_tensor", parameter))
        if values is not None and is_deepspeeds(parameter):
            self._writes.append(WeightWrite(at, parameter, values, self.run.trace.steps))

    def _holder(self, entry: object) -> Parameter | None:
        held = (each for root in self.run.models.all() for each in tree.parameters(root)) if entry else ()
        return next((each for each in held if self.ledger.entry(each) is entry), None)

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        self._check()

    def conclude(self) -> None:
        self._check()
        if not self.run.is_going_on:
            self._writes.clear()
        self.run.meter.flush()

    def _check(self) -> None:
        waiting = []
        for write in self._writes:
            is_partitioned = hasattr(write.parameter, "ds_id")
            if not is_partitioned and self.run.trace.steps == write.steps:
                waiting.append(write)
            elif (now := sample(getattr(write.parameter, "ds_tensor", write.parameter))) is not None:
                self.run.meter.largest(
                    [now - write.values, now], partial(self._compared, write.span, is_partitioned)
                )
        self._writes = waiting

    def _compared(self, at: Span, is_partitioned: bool, readings: Readings) -> None:
        change, size = (each or 0.0 for each in readings)
        if is_partitioned and not change:
            self.log.note(
                "GL802", Weight.SYMPTOM, "after the gather, this rank's partition was as before the write", at
            )
        elif not is_partitioned and change > size / 4:
            evidence = f"one step later the weight was up to {change:.3g} away from what had been written"
            self.log.note("GL802", Weight.SYMPTOM, evidence, at)
