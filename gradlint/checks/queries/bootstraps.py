"""A regression towards `reward + discount * value`, where one network gives the value and the prediction."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from gradlint.analysis.domain.values import Node
from gradlint.checks.queries import graph, loss_inputs
from gradlint.checks.queries.training import Training


class Bootstrap(NamedTuple):
    loss: Node
    estimate: Node  # the network's call behind the target, which has kept its graph


def attached(t: Training) -> Iterator[Bootstrap]:
    for loss in t.once(loss_inputs.trained):
        for prediction, target in permutations(_sides(loss), 2):
            for estimate in _estimates(target):
                own = _last_calls(prediction)
                if estimate not in own and any(each.source is estimate.source for each in own):
                    yield Bootstrap(loss, estimate)


def _sides(node: Node) -> tuple[Node, ...]:
    """What it measures the distance of, as a loss function or as a squared difference."""
    if loss_inputs.has(node, "distance"):
        sides = tuple(each.inputs[0] if each.effect == "target" else each for each in node.inputs)
    else:
        base = node.inputs[0] if node.name in ("pow", "square") and node.inputs else None
        sides = base.inputs if base and base.effect == "subtract" and not base.cut else ()
    return sides if len(sides) == 2 else ()


def _estimates(target: Node) -> Iterator[Node]:
    for way in graph.ways(target):
        total = loss_inputs.behind(way, loss_inputs.RESHAPES)
        terms = [each for each in total.inputs if _last_calls(each)] if total.effect == "add" else []
        if not total.cut and len(terms) == 1 and terms[0].name == "mul":
            yield from _last_calls(terms[0])


def _last_calls(root: Node) -> list[Node]:
    def is_a_call(node: Node) -> bool:
        return node.effect == "layer" or bool(node.effect == "unknown" and node.source and node.inputs)

    return [each for each in graph.attached_up_to(root, is_a_call) if is_a_call(each)]
