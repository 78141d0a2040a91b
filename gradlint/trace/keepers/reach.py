"""Which parameters a backward pass reaches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import tensors_inside
from gradlint.trace.provenance import graph
from gradlint.trace.records.ledger import LeafEntry, grad_of
from gradlint.trace.run import Run


class Reach:
    """Of one pass, and of those that reentrant checkpoints nest in it."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._bits = 0
        self._doubtful: list[torch.Tensor] = []

    def add(self, roots: list[torch.Tensor], inputs: Any) -> None:
        """Before a pass of the deep tier. `inputs` is that argument of `backward`."""
        run = self.run
        for root in roots:
            self._bits |= run.provenance.reach.of_loss(root)
        if run.is_compiled:
            self._doubtful += [node.variable for node in graph.walk(roots) if type(node) is internals.LEAF]
        given = tensors_inside(list(inputs) if isinstance(inputs, Iterator) else inputs)
        if named := {run.ledger.bit(each) for each in given if each.is_leaf}:
            self._bits &= sum(named)  # no other leaf gets a gradient

    def take(self) -> list[LeafEntry]:
        """After it. The graph may lead to a parameter that has been frozen since, which autograd passes by,
        and a compiled graph leads to all its inputs, also those that it gives no gradient."""
        run, bits, doubtful = self.run, self._bits, self._doubtful
        self._bits, self._doubtful = 0, []
        reached = (
            [entry for entry in run.ledger.among(bits) if entry.trainable or not entry.frozen] if bits else []
        )
        if not doubtful:
            return reached
        empty = {run.ledger.entry(each) for each in doubtful if grad_of(each) is None}
        return [e for e in reached if (run.arrivals.has_any([e]) if e.is_managed else e not in empty)]
