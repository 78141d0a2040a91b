"""The first gradient that is not finite. In the first steps, hooks on the graph find the operation."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace import graph
from gradlint.trace.intercept import Call
from gradlint.trace.ledger import Entry, grad_of, parameters_of
from gradlint.trace.log import BACKWARD, named
from gradlint.trace.meter import Readings
from gradlint.trace.run import Run, Step, Watcher

SAFE = ("add", "subtract", "stack", "convert", "detach")  # effects that make no NaN of finite values
PROBED_STEPS = 3
MOST_PROBES = 1000  # in one step
MOST_SKIPS = 24  # by then a scaler has halved its scale to far below one


class NonFinite(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._first_nan: Span | None = None  # of this step: the first operation whose result had a NaN
        self._first_infinite: Span | None = None  # and the first whose gradient was not finite
        self._probes = self._skips = 0
        self._is_reported = False

    def start(self) -> None:
        self.run.before(torch.amp.GradScaler, "step", self._attempting)

    def on_call(self, call: Call) -> None:
        if not (
            call.at and call.outputs and self.run.trace.steps < PROBED_STEPS and self._probes < MOST_PROBES
        ):
            return
        node = graph.node_of(call.outputs[0])
        if node is not None and facts.of_operation(call.name) not in SAFE and not _only_views(call):
            self._probes += 1
            self.run.meter.largest(call.outputs[:1], partial(self._result_read, call.at))
            self.run.probe(node, partial(self._flow_read, call.at))

    def _result_read(self, at: Span, readings: Readings) -> None:
        if readings[0] is not None and math.isnan(readings[0]):
            self._first_nan = self._first_nan or at

    def _flow_read(self, at: Span, received: Readings, passed_on: Readings) -> None:
        if all(map(_is_finite, received)) and not all(map(_is_finite, passed_on)):
            self._first_infinite = self._first_infinite or at

    def _attempting(self, scaler: object, optimizer: Any, *_: Any, **__: Any) -> None:
        """A scaler skips steps while it seeks its scale. If it finds none, the scale is not the cause."""
        self._skips += 1
        if self._skips == MOST_SKIPS:
            parameters = parameters_of(optimizer)
            then = partial(self._judge, list(map(self.ledger.entry, parameters)), *self._now())
            self.run.meter.largest(list(map(grad_of, parameters)), then)

    def on_step(self, step: Step) -> None:
        self._probes = self._skips = 0
        step.on_measured.append(partial(self._judge, step.entries, *self._now()))

    def _now(self) -> tuple[int, Span]:
        return self.run.trace.steps + 1, self.run.backward_at

    def _judge(self, entries: list[Entry], step: int, backward: Span, readings: Readings) -> None:
        cause, self._first_nan, self._first_infinite = self._first_nan or self._first_infinite, None, None
        if self._is_reported or all(map(math.isfinite, filter(None, readings))):
            return
        self._is_reported = True
        spoilt = {
            entry: value for entry, value in zip(entries, readings, strict=True) if not _is_finite(value)
        }
        value = "NaN" if any(math.isnan(each or 0) for each in spoilt.values()) else "infinite"
        evidence = f"at step {step}, the gradient of {named(spoilt)} was {value}"
        self.log.explained.update(entries)
        message = "operation" if cause else "backward"
        self.log.fault("GL111", message, cause or backward, evidence, None, [(backward, BACKWARD)], step=step)


def _only_views(call: Call) -> bool:
    """Whether it shows its input's own values in another shape."""
    output = call.outputs[0]
    if not call.operands or (base := output._base) is None:
        return False
    source = call.operands[0].tensor
    return output is not source and (base is source or base is source._base)


def _is_finite(reading: float | None) -> bool:
    return reading is None or math.isfinite(reading)
