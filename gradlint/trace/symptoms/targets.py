"""A loss whose target has a graph, so that a teacher or a critic is pulled towards what it should judge."""

from __future__ import annotations

from itertools import permutations
from typing import NamedTuple

import torch

from gradlint.core.finding import Span
from gradlint.trace.hooks.calls import DISTANCES, LOSSES, PRODUCTS
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.log import named, part
from gradlint.trace.run import Run, Watcher

SIGNS, SCALES = {*graph.RESHAPES, "Neg"}, {*graph.RESHAPES, "Mul"}
SQUARES = {"pow", "__pow__", "square"}
MADE = "the target is made here"


class Target(NamedTuple):
    """One that has a graph."""

    leaves: int
    students: int  # the leaves behind the prediction
    bootstrapped_at: Span | None  # where it is made of rewards and a network's estimate of their value


class TargetWatcher(Watcher):
    calls = LOSSES | PRODUCTS | SQUARES

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._targets: dict[Span, Target] = {}  # by loss

    def on_call(self, call: TorchCall) -> None:
        if call.name in SQUARES:
            return self._note_square(call)
        if not (call.operands[1:] and call.operands[1].alive and (at := self.run.timeline.latest)):
            return
        sides = [each.tensor for each in call.operands[:2]]
        if call.name in PRODUCTS:
            return self._note_product(sides, at) if call.operands[0].alive else None
        students, leaves = map(self.run.provenance.reach.of, sides)
        node = graph.node_of(sides[1])
        is_a_value = call.name in DISTANCES and sides[1].shape[1:].numel() == 1
        # A differential equation has that form too, and leads back to inputs that require grad.
        if is_a_value and students and _estimate(node) and not leaves & ~self.ledger.trainees:
            self._targets[at] = Target(leaves, students, self.run.timeline.made_at(node))
        else:
            self._targets[at] = Target(leaves & ~students, students, None)
            if is_a_value:
                self._note_best_value(list(map(graph.node_of, sides)), at)

    def _note_square(self, call: TorchCall) -> None:
        """A squared error that is written out."""
        if call.operands and (at := call.at):
            node = graph.node_of(call.operands[0].tensor)
            if graph.operation_of(node) == "Sub" and call.operands[0].tensor.shape[1:].numel() == 1:
                self._note_best_value(graph.sources(node), at)

    def _note_best_value(self, sides: list[graph.Node], at: Span) -> None:
        """Where the order does not tell which side is the target, the value of the best action does."""
        for prediction, target in permutations(sides):
            if prediction and graph.operation_of(graph.behind(_estimate(target), SCALES)) in ("Max", "Amax"):
                students, leaves = map(self.run.provenance.reach.of_node, (prediction, target))
                self._targets[at] = Target(leaves, students, self.run.timeline.made_at(target))

    def _note_product(self, sides: list[torch.Tensor], at: Span) -> None:
        """A cross-entropy that is written out, or a policy's gradient."""
        for logs, weights in permutations(map(graph.node_of, sides)):
            weights = graph.behind(weights, SIGNS)
            is_advantage = graph.operation_of(weights) == "Sub" and graph.sources(weights)[0] is None
            maker = graph.operation_of(graph.behind(logs, SIGNS))
            if (maker, graph.operation_of(weights)) == ("LogSoftmax", "Softmax") or (
                maker == "Gather" and is_advantage
            ):
                students, leaves = map(self.run.provenance.reach.of_node, (logs, weights))
                made_at = self.run.timeline.made_at(weights) if is_advantage else None
                self._targets[at] = Target(leaves & ~students, students, made_at)

    def conclude(self) -> None:
        for at, target in self._targets.items():
            self._judge(at, target)

    def _judge(self, at: Span, target: Target) -> None:
        """Two networks may teach each other, so one must be marked as a teacher in some other way."""
        stepped = [each for each in self.ledger.among(target.leaves) if each.nonzero and each.fed]
        if not (layers := [each.layer for each in stepped if each.layer]):
            return
        others_train = any(e.layer and e.layer.is_training for e in self.ledger.among(target.students))
        if target.bootstrapped_at:
            why = "lie behind an estimate in the target"
        elif others_train and not any(each.is_training for each in layers):
            why = "lie only behind the target, are in eval mode,"
        elif all(each.by_hand for each in stepped):
            why = "lie only behind the target, are also overwritten by hand,"
        else:
            return
        held_at = next((r.made_at for r in self.ledger.optimizer_records if stepped[0] in r.entries), None)
        way = [(target.bootstrapped_at or layers[0].called_at, MADE), (held_at, "the optimizer holds them")]
        evidence = f"{named(stepped)} {why} and were stepped"
        self.log.fault("GL907", "target", at, evidence, None, way, what=part(stepped))


def _estimate(node: graph.Node) -> graph.Node:
    """The node of `value`, if this is `reward + discount * value`; else None."""
    node = graph.behind(node, graph.RESHAPES)
    terms = graph.inputs_of(node) if graph.operation_of(node) == "Add" else []
    factors = graph.inputs_of(terms[0]) if len(terms) == 1 and graph.operation_of(terms[0]) == "Mul" else []
    return factors[0] if len(factors) == 1 else None
