"""The live terms of a loss, read from its graph, so that it does not matter how the sum is written."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torch.autograd.function import BackwardCFunction

from gradlint.trace.hooks import internals
from gradlint.trace.provenance.graph import Node

Edge = tuple[Node, int]  # a node, and which of its operation's results is meant
SUMS = ("Add", "Sub", "Stack", "Cat")
# These are linear while only one operand has a graph.
LINEAR = (
    *("Mul", "Div", "Neg", "Rsub", "Dot", "Sum", "Mean", "Nansum", "ToCopy", "Clone", "Alias"),
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand"),
)


def summands(root: Edge) -> Iterator[Node]:
    """For each term, the node that computes it before it is weighted."""
    pending, seen = [root], {root}
    while pending:
        term = edge = pending.pop()
        while len(operands := _linear_in(edge)) == 1:
            edge = operands[0]
            term = edge if math.prod(_shape(edge)) == 1 and edge[0].next_functions else term
        if not operands:
            yield term[0]
        pending += [each for each in reversed(operands) if each not in seen]
        seen.update(operands)


def _linear_in(edge: Edge) -> list[Edge]:
    """The operands with a graph that a result is a weighted sum of; none if it is something else."""
    node, number = edge
    operands = node.next_functions
    if isinstance(node, internals.GATHER_NODE):  # `DataParallel`'s replicas all have the same terms
        return [each for each in operands[:1] if each[0] is not None]
    if isinstance(node, BackwardCFunction):  # DDP and DeepSpeed hand a model's results through one
        is_handed_on = len(operands) == len(internals.results_of(node)) and operands[number][0] is not None
        return [operands[number]] if is_handed_on and _shape(operands[number]) == _shape(edge) else []
    kind, live = node.name().partition("Backward")[0], [each for each in operands if each[0] is not None]
    if kind in SUMS:  # anything wider than a value for each sample is a residual
        return live if all(sum(size != 1 for size in _shape(each)) <= 1 for each in live) else []
    is_divisor = kind == "Div" and operands[0][0] is None
    return live if kind in LINEAR and len(live) == 1 and not is_divisor else []


def _shape(edge: Edge) -> list[int]:
    metadata = internals.results_of(edge[0])[edge[1]]
    return [0, 0] if metadata.is_nested_tensor else list(metadata.shape)
