"""A softmax that runs along another axis than the one on which its target has the classes."""

from __future__ import annotations

from functools import partial

import torch

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import CLASS_LOSSES, PRODUCTS
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.meter import Readings, local_values
from gradlint.trace.run import Run, Watcher

NORMALISING = facts.words("takes-logits") & CLASS_LOSSES  # along axis 1
SOFTMAXES = ("Softmax", "LogSoftmax")
RESIZES = {"UpsampleBilinear2D", "UpsampleNearest2D", "UpsampleTrilinear3D", "ToCopy"}
NEAR, FAR = 0.02, 0.2  # of a sum from one; bfloat16 rounds coarsely
MEETS = "it meets the target here"


class ClassAxisWatcher(Watcher):
    calls = facts.words("divergence") | NORMALISING | PRODUCTS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._measured: set[Span] = set()

    def on_call(self, call: TorchCall) -> None:
        at = self.run.timeline.latest
        if not (at and call.outputs and call.operands[1:]) or at in self._measured:
            return
        scores, target = (each.tensor for each in call.operands[:2])
        if call.name in PRODUCTS:
            if call.at and scores.requires_grad != target.requires_grad:
                self._check_overlap(*((scores, target) if scores.requires_grad else (target, scores)), at)
        elif call.name in NORMALISING:
            if scores.requires_grad and scores.dim() > 2:
                self._compare(scores, target, 1, at, at)
        elif graph.operation_of(node := graph.node_of(scores)) in SOFTMAXES:
            self._compare(scores, target, internals.axis_of(node), self.run.timeline.made_at(node) or at, at)

    def _check_overlap(self, shares: torch.Tensor, mask: torch.Tensor, at: Span) -> None:
        """As in a Dice loss. Only a convolution's channels count, since attention is masked like this too."""
        node = graph.behind(graph.node_of(shares), graph.RESHAPES)
        if graph.operation_of(node) not in SOFTMAXES or shares.numel() != mask.numel():
            return
        if graph.operation_of(graph.behind(graph.inputs_of(node)[0], RESIZES)) != "Convolution":
            return
        shape, axis = list(internals.results_of(node)[0].shape), internals.axis_of(node)
        made_at = self.run.timeline.made_at(node) or at
        if axis == shape[axis] == 1:
            self.log.explained.update(self.ledger.among(self.run.provenance.reach.of_node(node)))
            evidence = f"the softmax ran along axis 1 of {shape}"
            self.log.fault("GL905", "one", made_at, evidence, None, [(at, MEETS)], [made_at, at])
        elif axis != 1 and len(shape) > 3 and node is graph.node_of(shares):
            self._compare(shares, mask, axis, made_at, at)

    def _compare(
        self, scores: torch.Tensor, target: torch.Tensor, axis: int, made_at: Span, at: Span
    ) -> None:
        """Once for each line. The classes are on the axis along which the target sums to one."""
        self._measured.add(at)
        if type(target) is not torch.Tensor or target.dim() < 2 or target.shape != scores.shape:
            return
        if (values := local_values(target if target.is_floating_point() else target.float())) is None:
            return
        others = [each for each in sorted({1, values.dim() - 1} - {axis}) if values.shape[each] > 1]
        errors = [values.sum(each, dtype=torch.float32) - 1 for each in (axis, *others)]
        self.run.meter.largest(errors, partial(self._judge, list(values.shape), axis, others, made_at, at))

    def _judge(
        self, shape: list[int], axis: int, others: list[int], made_at: Span, at: Span, errors: Readings
    ) -> None:
        pairs = zip(others, errors[1:], strict=True)
        fits = [each for each, error in pairs if error is not None and error < NEAR]
        if fits and (errors[0] or 0) > FAR:
            evidence = (
                f"the softmax ran along axis {axis} of {shape}, and the target summed to 1 along {fits[0]}"
            )
            self.log.fault("GL905", "batch", made_at, evidence, None, [(at, MEETS)], [made_at, at])
