"""A column of N values that meets a row of N, and makes N times N terms of a loss."""

from __future__ import annotations

import re

import torch

from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import DISTANCES
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.run import Run, Watcher

BROADCAST = "gradlint: broadcast"  # a key of a node's metadata
ARITHMETIC = re.compile(r"_*[ri]?(add|sub|mul|div|truediv)_*")
SHAPED_ON_PURPOSE = re.compile(r"\bNone\b|newaxis|unsqueeze|\.(view|reshape|expand)")
# What may lie between it and a loss that treats each of its values as one sample's.
ON_THE_WAY = {
    "Add",
    "Sub",
    "Rsub",
    "Mul",
    "Div",
    "Neg",
    "Pow",
    "Abs",
    "Mean",
    "Sum",
    "Exp",
    "Minimum",
    "Clamp",
}
ON_THE_WAY |= {"ToCopy", "Stack", "Sqrt"}


class BroadcastWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_marks = False

    def on_call(self, call: TorchCall) -> None:
        if len(call.operands) < 2 or not (call.outputs and call.outputs[0].requires_grad):
            return
        one, other = (each.tensor for each in call.operands[:2])
        if call.name in DISTANCES and (at := self.run.timeline.latest):
            size = one.numel() if one.dim() == 1 or one.shape[1:] == (1,) else 0
            if size > 1 and other.shape != one.shape and other.shape in ((size,), (size, 1), (size, size)):
                made_at = self.run.timeline.made_at(graph.node_of(one))
                self._report(
                    at, (list(one.shape), list(other.shape)), [(made_at, "the prediction is made here")]
                )
        elif call.at and one.dim() + other.dim() == 3 and ARITHMETIC.fullmatch(call.name):
            row, column = sorted((one, other), key=torch.Tensor.dim)
            if row.dim() == 1 and row.numel() > 1 and column.shape == (*row.shape, 1):
                self._mark(call, call.at, row, column, (list(one.shape), list(other.shape)))

    def _mark(
        self, call: TorchCall, at: Span, row: torch.Tensor, column: torch.Tensor, shapes: object
    ) -> None:
        is_meant = bool(SHAPED_ON_PURPOSE.search(at.excerpt))
        is_meant = is_meant or graph.operation_of(graph.node_of(column)) in ("Unsqueeze", "View")
        is_meant = is_meant or internals.shares_memory(row, column)  # all pairs of one thing's values
        if not is_meant and (node := graph.node_of(call.outputs[0])):
            node.metadata[BROADCAST], self._has_marks = (at, shapes), True

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        if self._has_marks:
            self._has_marks = False
            for node in graph.walk(roots, _is_per_sample):
                if BROADCAST in node.metadata:
                    at, shapes = node.metadata[BROADCAST]
                    self._report(at, shapes, [(self.run.here(), "back-propagated here")])

    def _report(self, at: Span, shapes: tuple[list[int], ...], way: list[tuple[Span | None, str]]) -> None:
        size = shapes[0][0]
        evidence = f"the shapes {shapes[0]} and {shapes[1]} gave {size} x {size} terms"
        self.log.fault("GL906", "pairs", at, evidence, None, way)


def _is_per_sample(node: graph.Node) -> bool:
    """To add two matrices, as for a table of distances, shows that pairs are meant."""
    operation = graph.operation_of(node)
    if operation not in ("Add", "Sub") or len(shape := internals.results_of(node)[0].shape) != 2:
        return operation in ON_THE_WAY
    given = [internals.results_of(each)[n].shape for each, n in node.next_functions if each is not None]
    return given != [shape, shape]
