"""GL906: a column of N values meets a row of N on the way to a loss."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gradlint.analysis.domain.values import Node
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import loss_inputs, written
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.syntax import tree

ARITHMETIC = ("add", "subtract", "scale")
POINTWISE = {
    "relu",
    "leakyrelu",
    "gelu",
    "silu",
    "elu",
    "tanh",
    "sigmoid",
    "softplus",
    "dropout",
    "exp",
    "abs",
}
POINTWISE |= {"neg", "detach", *loss_inputs.CASTS}
ALONG_THE_LAST_AXIS = {*POINTWISE, "softmax", "logsoftmax"}


class Shape(NamedTuple):
    """Of a value with one number for each of the samples that some layers were given."""

    is_column: bool
    made: Node
    samples: Node | None  # the input of those layers; None if it is not computed


class Shapes:
    def __init__(self) -> None:
        self._known: dict[Node, Shape | None] = {}

    def of(self, node: Node) -> Shape | None:
        if node not in self._known:
            self._known[node] = self._work_out(node)
        return self._known[node]

    def _work_out(self, node: Node) -> Shape | None:
        if written.has_one_output(node):
            return Shape(True, node, _samples(node))
        if not node.inputs:
            return None
        name, first = written.operation(node), node.inputs[0]
        if name in POINTWISE or node.effect == "target":
            return self.of(first)
        if node.effect in ARITHMETIC:
            return max(filter(None, map(self.of, node.inputs)), key=lambda each: each.is_column, default=None)
        if _drops_the_last_axis(node):
            return (
                shape._replace(is_column=False, made=node)
                if (shape := self.of(first)) and shape.is_column
                else None
            )
        scores = _before(first, {"softmax", "logsoftmax", "distribution"})
        if not written.is_linear(scores):
            return None
        if name == "gather" and getattr(written.argument(node.site, 1, "index"), "method", "") == "unsqueeze":
            return Shape(True, node, _samples(scores))
        is_categorical = (
            name in ("logprob", "entropy") and node.maker and node.maker.type.endswith(".Categorical")
        )
        is_best = name == "max" and written.axis(node) in (1, -1) and _count_arguments(node) == 1
        return Shape(False, node, _samples(scores)) if is_categorical or is_best else None


@check("GL906")
def loss_broadcasts(t: Training) -> Iterator[Fault]:
    shapes = Shapes()
    for node in sorted(t.once(loss_inputs.trained), key=lambda each: each.time):
        if len(node.inputs) == 2 and (node.effect in ARITHMETIC or loss_inputs.has(node, "distance")):
            one, other = map(shapes.of, node.inputs)
            if one and other and one.is_column != other.is_column and one.samples is other.samples:
                column, row = (one, other) if one.is_column else (other, one)
                if column.made in row.made.inputs:
                    continue  # all pairs of one thing's values
                way = (
                    (column.made.site, "this has the shape (N, 1)"),
                    (row.made.site, "and this the shape (N,)"),
                )
                found = fault("pairs", node.site, SOMETIMES, *way, column=str(int(other.is_column)))
                yield replace(found, is_clear_cut=node.effect == "loss")


def _before(node: Node, passed: set[str]) -> Node:
    while written.operation(node) in passed and node.inputs:
        node = node.inputs[0]
    return node


def _samples(layer: Node) -> Node | None:
    while written.is_linear(layer := _before(layer, ALONG_THE_LAST_AXIS)):
        if not layer.inputs:
            return None
        layer = layer.inputs[0]
    return None if layer.effect == "given" or not layer.inputs else layer


def _count_arguments(node: Node) -> int:
    return len(node.site.positional) + len(node.site.keywords) if isinstance(node.site, tree.Call) else 0


def _drops_the_last_axis(node: Node) -> bool:
    count, axis = _count_arguments(node), written.axis(node)
    if node.name in ("squeeze", "flatten") and not count:
        return True
    return (
        count == 1
        and (axis == -1 or node.name == "squeeze")
        and node.name in ("squeeze", "view", "reshape")
        and axis != 0
    )
