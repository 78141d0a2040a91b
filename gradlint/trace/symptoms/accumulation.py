"""Accumulated losses that are not divided by their number, or are divided by it twice."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from functools import partial

import torch

from gradlint.core import facts
from gradlint.core.finding import Severity, Span
from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import OptimizerStep, Run, Watcher

MINDS_SCALE = facts.words("minds-scale")
MEANS = {"Mean", "NllLoss", "MseLoss", "BinaryCrossEntropyWithLogits", "BinaryCrossEntropy"}
OFTEN_HALVED = {"Mean", "MseLoss"}  # as squared errors are


class AccumulationWatcher(Watcher):
    """Adam ignores the scale. Under SGD the rate may allow for a sum, but nobody means to divide twice."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        # By backward pass:
        self._divisions: dict[Span, list[tuple[Span | None, float | None]]] = defaultdict(list)
        self._means: dict[Span, str | None] = {}  # the operation before the divisions, if it takes a mean

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        if not self.run.is_deep or len(roots) != 1 or (at := self.run.here()) in self._means:
            return
        node = graph.node_of(roots[0])
        while graph.operation_of(node) == "Div" and not any(graph.sources(node)[1:]):
            then = partial(self._divided, at, self.run.timeline.made_at(node))
            with suppress(RuntimeError):  # it has been freed, which the backward pass will say
                self.run.meter.largest([internals.divisor_of(node)], then)
            node = graph.sources(node)[0]
        operation = graph.operation_of(node)
        self._means[at] = operation if operation in MEANS and not internals.is_summed(node) else None

    def _divided(self, backward: Span, at: Span | None, readings: Readings) -> None:
        self._divisions[backward].append((at, readings[0]))

    def on_step(self, step: OptimizerStep) -> None:
        for done, count in step.record.pending.items() if self.run.is_deep else ():
            if count > 1:
                is_plain = type(step.optimizer).__name__ in MINDS_SCALE
                step.on_measured.append(partial(self._judge, done.span, count, is_plain))

    def _judge(self, at: Span, count: int, minds_the_scale: bool, _: Readings) -> None:
        divisions = [span for span, divisor in self._divisions[at] if divisor == count]
        is_felt = minds_the_scale and bool(self._means.get(at))
        if len(divisions) > 1:
            is_felt = is_felt and not (len(divisions) == count == 2 and self._means[at] in OFTEN_HALVED)
            evidence = f"a step applied {count} passes, each divided by {count} twice"
            severity, way = None if is_felt else Severity.NOTE, [(at, "and again for this pass")]
            self.log.fault("GL911", "twice", divisions[-1] or at, evidence, severity, way)
        elif is_felt and not self._divisions[at]:
            evidence = f"a step of SGD applied the sum of {count} passes"
            self.log.fault("GL911", "undivided", at, evidence, Severity.NOTE)
