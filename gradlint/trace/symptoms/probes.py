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
from gradlint.trace.provenance.timeline import Place
from gradlint.trace.records.meter import Readings, are_finite, local_values
from gradlint.trace.run import Run

SAFE = ("add", "subtract", "stack", "convert", "detach")  # effects that make no NaN of finite values
MOST_PROBES = 1000  # in one step
MOST_SENTINELS = 4  # in one pass
# The nodes of operations whose value or derivative is not finite everywhere, with their names in Python.
SINGULAR = {
    f"{name.title()}Backward0": name
    for name in ("acos", "asin", "atanh", "div", "exp", "log", "log2", "log10", "pow", "reciprocal", "rsqrt")
} | {"SqrtBackward0": "sqrt", "Log1PBackward0": "log1p", "StdBackward0": "std", "Atan2Backward0": "atan2"}


@dataclass
class NonFiniteSearch:
    """What the probes saw in the passes before one step."""

    probes: int = 0
    first_nan: Span | None = None  # the first operation whose result had a NaN
    first_infinite: Span | None = None  # and the first whose gradient was not finite
    singular: tuple[Place, str] | None = None  # the cheap tier's suspect, with its node's name
    has_nan_loss: bool = False
    is_no_overflow: bool = False  # it was not float16's narrow range that a loss or a gradient left

    @property
    def cause(self) -> Span | None:
        return self.first_nan or self.first_infinite

    def line_of_singular(self, run: Run) -> Span | None:
        """If no graph like its own has been followed, it may be on a branch that has not."""
        if not self.singular:
            return None
        place, name = self.singular
        seen = (span for span, _ in run.timeline.ran.values())
        return run.timeline.usual_line(place) or run.untaken(lambda word: word == SINGULAR.get(name), seen)

    def probe_call(self, run: Run, call: TorchCall) -> None:
        if not (call.at and call.outputs and self.probes < MOST_PROBES):
            return
        node = graph.node_of(call.outputs[0])
        if node is not None and facts.of_operation(call.name) not in SAFE and not _only_views(call):
            self.probes += 1
            has_room = _has_room([call.outputs[0], *(each.tensor for each in call.operands)])
            run.meter.largest_later(call.outputs[:1], partial(self._result_read, call.at))
            run.probe(node, partial(self._flow_read, call.at, has_room))

    def probe_losses(self, run: Run, roots: list[torch.Tensor]) -> None:
        self.probes += 1
        run.meter.largest(roots, partial(self._losses_read, _has_room(roots)))

    def probe_end(self, run: Run, roots: list[torch.Tensor]) -> None:
        """What any step can afford: the few operations near the loss that have a singular point."""
        singular = [node for node in run.last_operations if _is_singular(node)][:MOST_SENTINELS]
        if not singular:
            return
        run.meter.largest(roots, self._loss_read)
        for node in dict.fromkeys(singular):
            run.probe(node, partial(self._sentinel_read, run.timeline.place_of(node), node.name()))

    def _loss_read(self, readings: Readings) -> None:
        self.has_nan_loss = any(map(math.isnan, filter(None, readings)))

    def _sentinel_read(self, at: Place, name: str, received: Readings, passed_on: Readings) -> None:
        """It may only pass on a NaN that it was given in the forward pass, but that makes no infinity."""
        if are_finite(received) and not are_finite(passed_on) and not self.singular:
            is_own = not self.has_nan_loss or any(map(math.isinf, filter(None, passed_on)))
            self.singular = (at, name) if is_own else None

    def examine(self, run: Run, roots: list[torch.Tensor]) -> None:
        """The loss is NaN, and its graph still holds what the forward pass saved. This waits for those."""
        for node in sorted(graph.walk(roots), key=internals.number_of):
            saved = {name: local_values(each) for name, each in internals.saved_tensors(node).items()}
            spoilt = [name for name, each in saved.items() if each is not None and each.isnan().any()]
            if spoilt:
                makers = [] if spoilt == ["result"] else _nearby(node)
                maker = next(filter(_is_singular, makers), node)
                self.singular = run.timeline.place_of(maker), maker.name()
                return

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


def _is_singular(node: graph.Node) -> bool:
    name = SINGULAR.get(type(node).__name__)
    return name is not None and not (name == "pow" and internals.exponent_of(node) in (1, 2, 3, 4))


def _nearby(node: graph.Node) -> list[graph.Node]:
    """The operations just before it, the nearest first."""
    numbers = graph.stems(node)
    found, layer = [], [node]
    while layer := [
        each for n in layer for each in graph.inputs_of(n) if internals.number_of(each) in numbers
    ]:
        found += layer
    return found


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
