"""Accumulated losses that are not divided by their number, or are divided by it twice."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from functools import partial

import torch

from gradlint.core.finding import Severity, Span
from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import OptimizerStep, Run, Watcher

MEANS = {"Mean", "NllLoss", "MseLoss", "BinaryCrossEntropyWithLogits", "BinaryCrossEntropy"}


class AccumulationWatcher(Watcher):
    """Both only scale the gradient, which Adam ignores and a rate may allow for. So these are notes."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._divisions: dict[Span, list[tuple[Span | None, float | None]]] = defaultdict(
            list
        )  # by backward pass
        self._is_a_mean: dict[Span, bool] = {}

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        if not self.run.is_deep or len(roots) != 1 or (at := self.run.here()) in self._is_a_mean:
            return
        node = graph.node_of(roots[0])
        while graph.operation_of(node) == "Div" and not any(graph.sources(node)[1:]):
            then = partial(self._divided, at, self.run.timeline.made_at(node))
            with suppress(RuntimeError):  # it has been freed, which the backward pass will say
                self.run.meter.largest([internals.divisor_of(node)], then)
            node = graph.sources(node)[0]
        self._is_a_mean[at] = node is graph.node_of(roots[0]) and graph.operation_of(node) in MEANS

    def _divided(self, backward: Span, at: Span | None, readings: Readings) -> None:
        self._divisions[backward].append((at, readings[0]))

    def on_step(self, step: OptimizerStep) -> None:
        for done, count in step.record.pending.items() if self.run.is_deep else ():
            if count > 1:
                is_plain = type(step.optimizer) is torch.optim.SGD
                step.on_measured.append(partial(self._judge, done.span, count, is_plain))

    def _judge(self, at: Span, count: int, minds_the_scale: bool, _: Readings) -> None:
        divisions = [span for span, divisor in self._divisions[at] if divisor == count]
        if len(divisions) > 1:
            evidence = f"a step applied {count} passes, each divided by {count} twice"
            self.log.fault(
                "GL911",
                "twice",
                divisions[-1] or at,
                evidence,
                Severity.NOTE,
                [(at, "and again for this pass")],
            )
        elif self._is_a_mean.get(at) and minds_the_scale:
            self.log.fault(
                "GL911", "undivided", at, f"a step of SGD applied the sum of {count} passes", Severity.NOTE
            )
