"""A column of N values that meets a row of N, and makes N times N terms of a loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import DISTANCES, LIKELIHOODS
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.run import Run, Watcher

BROADCAST = "gradlint: broadcast"  # a key of a node's metadata
OPERATORS = ("add", "sub", "mul", "div", "truediv")
ARITHMETIC = {
    form.format(each) for each in OPERATORS for form in ("{}", "{}_", "r{}", "__{}__", "__r{}__", "__i{}__")
}
# A mean of all pairs' products, or of their squared differences, needs no pairs. So nobody means those.
SEPARABLE = {"Mean", "Sum", "Neg", "Pow"}
# What may lie between it and a loss that treats each of its values as one sample's.
ON_THE_WAY = {*SEPARABLE, "Add", "Sub", "Rsub", "Mul", "Div", "Abs", "Exp", "Minimum", "Maximum", "Clamp"}
ON_THE_WAY |= {"ToCopy", "Stack", "Sqrt", "MseLoss", "SmoothL1Loss", "HuberLoss"}
POINTWISE = {*ON_THE_WAY, "Relu", "Softplus", "Sigmoid", "LogSigmoid", "Log", "Log1P", "Where"}
POINTWISE |= {"Cosh", "Norm", "LinalgVectorNorm"}
NEAR = 3  # operations


class Broadcast(NamedTuple):
    at: Span
    shapes: tuple[list[int], list[int]]
    is_on_the_way: Callable[
        [graph.Node], bool
    ]  # what it may go through to the loss, and be no table of pairs
    target_at: Span | None = None  # where an operand has been broadcast before


class BroadcastWatcher(Watcher):
    calls = DISTANCES | LIKELIHOODS | ARITHMETIC

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._ways: dict[Callable[[graph.Node], bool], None] = {}  # of the marks since the last backward pass
        self._targets: dict[torch.Size, Broadcast] = {}  # likewise, of those with no graph

    def on_call(self, call: TorchCall) -> None:
        if len(call.operands) < 2 or not call.outputs:
            return
        one, other, result = call.operands[0].tensor, call.operands[1].tensor, call.outputs[0]
        if call.name not in ARITHMETIC:
            if result.requires_grad and one.shape != other.shape and (at := self.run.timeline.latest):
                is_separable = call.name == "mse_loss" and not (result.dim() or _is_shaped(one))
                self._check_loss(one, other, is_separable, at)
        elif call.at and one.dim() != other.dim():
            self._check_pair(call.name, one, other, result, call.at)
        elif call.at and one.numel() == other.numel() < result.numel():
            self._check_transposed(one, other, result, call.at)
        elif call.at and self._targets and one.shape != other.shape:
            self._check_target(one, other, result, call.at)

    def _check_loss(
        self, prediction: torch.Tensor, target: torch.Tensor, is_separable: bool, at: Span
    ) -> None:
        size = torch.broadcast_shapes(prediction.shape, target.shape).numel()
        is_square = size == prediction.numel() ** 2 and target.shape == (prediction.numel(),) * 2
        is_crossed = prediction.numel() == target.numel() and (
            is_separable or prediction.dim() != target.dim()
        )
        is_wider = target.dim() == 2 and prediction.shape == (len(target), 1)
        if size > prediction.numel() > 1 and (is_crossed or is_square or is_wider):
            made_at = self.run.timeline.made_at(graph.node_of(prediction))
            earlier = self._targets.get(target.shape)
            found = Broadcast(at, (list(prediction.shape), list(target.shape)), bool, earlier and earlier.at)
            message = "pairs" if is_crossed or is_square else "wider"
            self._report(found, (made_at, "the prediction is made here"), message)

    def _check_pair(
        self, name: str, one: torch.Tensor, other: torch.Tensor, result: torch.Tensor, at: Span
    ) -> None:
        row, column = sorted((one, other), key=torch.Tensor.dim)
        if not row.numel() == column.numel() < result.numel():
            return self._check_target(one, other, result, at)
        is_shaped = _is_shaped(column)
        if len(row) != len(column) or internals.shares_memory(row, column) or (is_shaped and row.dim() > 1):
            return  # an outer product, all pairs of one thing's values, or a table of distances
        # A prediction that meets constants, but for a sum, is compared with its targets.
        is_compared = row.requires_grad != column.requires_grad and "add" not in name
        way = _is_separable if is_shaped else _is_pointwise if is_compared else _is_per_sample
        found = Broadcast(at, (list(one.shape), list(other.shape)), way)
        if result.requires_grad:
            self._mark(result, found)
        else:
            self._targets[result.shape] = found

    def _check_transposed(
        self, one: torch.Tensor, other: torch.Tensor, result: torch.Tensor, at: Span
    ) -> None:
        """Such as (N, 1) and (1, N). That is also how pairs are written on purpose, as for quantiles."""
        prediction, target = (one, other) if one.requires_grad else (other, one)
        if not (target.requires_grad or _is_shaped(prediction) or internals.shares_memory(one, other)):
            self._mark(result, Broadcast(at, (list(one.shape), list(other.shape)), _is_squared_error))

    def _check_target(self, one: torch.Tensor, other: torch.Tensor, result: torch.Tensor, at: Span) -> None:
        """A prediction for each sample meets a target that has been broadcast."""
        prediction, target = sorted((one, other), key=torch.Tensor.numel)
        earlier = self._targets.get(target.shape)
        if earlier and prediction.requires_grad and list(prediction.shape) in earlier.shapes:
            shapes = list(one.shape), list(other.shape)
            self._mark(result, Broadcast(at, shapes, earlier.is_on_the_way, earlier.at))

    def _mark(self, result: torch.Tensor, found: Broadcast) -> None:
        if node := graph.node_of(result):
            node.metadata[BROADCAST], self._ways[found.is_on_the_way] = found, None

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        self._targets.clear()
        while self._ways:
            way, _ = self._ways.popitem()
            for node in graph.walk(roots, way):
                if (found := node.metadata.get(BROADCAST)) and found.is_on_the_way is way:
                    self._report(found, (self.run.here(), "back-propagated here"))

    def _report(self, found: Broadcast, step: tuple[Span | None, str], message: str = "pairs") -> None:
        one, other = found.shapes
        evidence = f"the shapes {one} and {other} became {list(torch.broadcast_shapes(one, other))}"
        way = [(found.target_at, "the target is broadcast here"), step]
        self.log.fault("GL906", message, found.at, evidence, None, way, [found.at, found.target_at])


def _is_shaped(column: torch.Tensor) -> bool:
    """Whether it has only just been given its axis of one value, by a view of something that had none."""
    node = graph.node_of(column)
    for _ in range(NEAR):
        if graph.operation_of(node) == "Unsqueeze":
            return True
        node = next(iter(graph.inputs_of(node)), None) if graph.operation_of(node) in ON_THE_WAY else None
    base = internals.base_of(column)
    return base is not None and base.numel() == column.numel() and 1 not in base.shape


def _is_separable(node: graph.Node) -> bool:
    """The loss's own terms may be weighted and added."""
    is_scalar = not graph.is_leaf(node) and not internals.results_of(node)[0].shape
    operation = graph.operation_of(node)
    return (is_scalar and operation in ON_THE_WAY) or BROADCAST in node.metadata or operation in SEPARABLE


def _is_squared_error(node: graph.Node) -> bool:
    """With nothing between the square and its mean, where weights or a choice among the pairs would be."""
    operation = graph.operation_of(node)
    if BROADCAST in node.metadata:
        return operation == "Sub"
    return operation == "Pow" or (operation in ON_THE_WAY and not internals.results_of(node)[0].shape)


def _is_pointwise(node: graph.Node) -> bool:
    return graph.operation_of(node) in POINTWISE


def _is_per_sample(node: graph.Node) -> bool:
    """To add two matrices, as for a table of distances, shows that pairs are meant."""
    operation = graph.operation_of(node)
    if operation not in ("Add", "Sub") or len(shape := internals.results_of(node)[0].shape) != 2:
        return operation in ON_THE_WAY
    given = [internals.results_of(each)[n].shape for each, n in node.next_functions if each is not None]
    return given != [shape, shape]
