"""Finds the user's operation that makes a gradient non-finite, by hooks on the graph."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.meter import Readings, are_finite
from gradlint.trace.run import Run

SAFE = ("add", "subtract", "stack", "convert", "detach")  # effects that make no NaN of finite values
MOST_PROBES = 1000  # in one step


@dataclass
class NonFiniteSearch:
    """What the probes saw in the passes before one step."""

    probes: int = 0
    first_nan: Span | None = None  # the first operation whose result had a NaN
    first_infinite: Span | None = None  # and the first whose gradient was not finite
    is_no_overflow: bool = False  # it was not float16's narrow range that a loss or a gradient left

    @property
    def cause(self) -> Span | None:
        return self.first_nan or self.first_infinite

    def probe_call(self, run: Run, call: TorchCall) -> None:
        if not (call.at and call.outputs and self.probes < MOST_PROBES):
            return
        node = graph.node_of(call.outputs[0])
        if node is not None and facts.of_operation(call.name) not in SAFE and not _only_views(call):
            self.probes += 1
            has_room = _has_room([call.outputs[0], *(each.tensor for each in call.operands)])
            run.meter.largest(call.outputs[:1], partial(self._result_read, call.at))
            run.probe(node, partial(self._flow_read, call.at, has_room))

    def probe_losses(self, run: Run, roots: list[torch.Tensor]) -> None:
        self.probes += 1
        run.meter.largest(roots, partial(self._losses_read, _has_room(roots)))

    def _result_read(self, at: Span, readings: Readings) -> None:
        if readings[0] is not None and math.isnan(readings[0]):
            self.first_nan = self.first_nan or at

    def _flow_read(self, at: Span, has_room: bool, received: Readings, passed_on: Readings) -> None:
        if are_finite(received) and not are_finite(passed_on):
            if not self.first_infinite or (has_room and not self.is_no_overflow):
                self.first_infinite = at
            self.is_no_overflow |= has_room

    def _losses_read(self, has_room: bool, readings: Readings) -> None:
        has_nan = any(map(math.isnan, filter(None, readings)))
        self.is_no_overflow |= has_nan or (has_room and not are_finite(readings))


def _has_room(tensors: list[torch.Tensor]) -> bool:
    """For any usual loss scale."""
    return all(each.dtype is not torch.float16 for each in tensors)


def _only_views(call: TorchCall) -> bool:
    """Whether it shows its input's own values in another shape."""
    output = call.outputs[0]
    if not call.operands or (base := internals.base_of(output)) is None:
        return False
    source = call.operands[0].tensor
    return output is not source and (base is source or base is internals.base_of(source))
