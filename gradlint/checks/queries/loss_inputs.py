"""The loss functions whose results are differentiated, and what each is given."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Differentiation
from gradlint.analysis.domain.values import Node
from gradlint.analysis.libraries.losses import UNREDUCED
from gradlint.checks.queries import graph
from gradlint.checks.queries.training import Training
from gradlint.core import facts

USED = "the loss is computed here"
CASTS = ("to", "float", "contiguous", "cuda", "cpu", "double")
RESHAPES = (*CASTS, "view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "index")


def trained(t: Training) -> list[Node]:
    """Every node that a gradient may reach."""
    return graph.attached(*(each.loss for each in t.history.every(Differentiation)))


def losses(t: Training) -> Iterator[tuple[Node, Node]]:
    """Each with its prediction."""
    for node in t.once(trained):
        if node.effect == "loss" and node.name and node.inputs[0].effect != "target":
            yield node, node.inputs[0]


def has(loss: Node, kind: str) -> bool:
    """Whether the loss function that made it has this property."""
    return loss.effect == "loss" and facts.property_of(loss.name.removesuffix(UNREDUCED), kind) is not None


def behind(node: Node, passed: tuple[str, ...]) -> Node:
    while node.name in passed and len(node.inputs) == 1 and not node.cut:
        node = node.inputs[0]
    return node
