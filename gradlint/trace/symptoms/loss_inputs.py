"""A loss function that is given the wrong kind of value, or one that was normalised along the wrong axis."""

from __future__ import annotations

from functools import partial

from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import CLASS_LOSSES, DISTANCES, LOSSES
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.meter import Readings, local_values
from gradlint.trace.run import Watcher

RESHAPES = {
    "View",
    "UnsafeView",
    "ReshapeAlias",
    "Permute",
    "Transpose",
    "T",
    "Squeeze",
    "Unsqueeze",
    "Clone",
}
RESHAPES |= {"ToCopy", "Alias"}
PICKS = {"Slice", "Select", "Index"}
PROBABILITIES, SCORES = {"Softmax": "softmax", "Sigmoid": "sigmoid"}, {"Addmm", "Mm", "Convolution"}
TAKES_LOGITS, TAKES_LOGS = ("cross_entropy", "binary_cross_entropy_with_logits"), ("nll_loss", "kl_div")
USED = "the loss is computed here"


class LossInputWatcher(Watcher):
    def on_call(self, call: TorchCall) -> None:
        if (
            call.name == "gather"
            and call.at
            and any(type(each) is int and each in (1, -1) for each in call.args[1:2])
        ):
            self._check_choice(call, call.at)
        if call.name not in LOSSES or call.name in DISTANCES or not (at := self.run.timeline.latest):
            return
        if (
            call.outputs
            and call.outputs[0].requires_grad
            and (node := graph.node_of(call.operands[0].tensor))
        ):
            self._check_kind(call, _behind(node, RESHAPES | PICKS), at)
            self._check_axis(call, node, at)
            if call.name == "kl_div" and (target := local_values(call.operands[1].tensor)) is not None:
                takes_logs = bool(call.kwargs.get("log_target"))
                outside = target.clamp(min=0) if takes_logs else target.clamp(max=0)
                self.run.meter.largest([outside], partial(self._target_read, takes_logs, at))

    def _check_kind(self, call: TorchCall, maker: graph.Node, at: Span) -> None:
        operation, made_at = graph.operation_of(maker), self.run.timeline.made_at(maker) or at
        evidence = f"the input of `{call.name}` came straight from `{maker.name()}`"
        only_picks = (
            call.name == "nll_loss" and call.kwargs.get("reduction") == "none"
        )  # in place of `gather`
        if operation in PROBABILITIES and not only_picks and call.name in (*TAKES_LOGITS, *TAKES_LOGS):
            message = "twice" if call.name in TAKES_LOGITS else "no-log"
            words = {"function": PROBABILITIES[operation], "loss": call.name}
            self.log.fault("GL904", message, made_at, evidence, None, [(at, USED)], [made_at, at], **words)
        elif operation in SCORES and call.name in TAKES_LOGS and not only_picks:
            way = [(made_at, "the scores are made here")]
            self.log.fault("GL904", "scores", at, evidence, None, way, [at, made_at], loss=call.name)

    def _target_read(self, takes_logs: bool, at: Span, readings: Readings) -> None:
        if (readings[0] or 0) > 1e-3:
            evidence = f"the target held values {'above' if takes_logs else 'below'} zero"
            self.log.fault("GL904", "plain-target" if takes_logs else "log-target", at, evidence)

    def _check_axis(self, call: TorchCall, node: graph.Node, at: Span) -> None:
        given = call.operands[0].tensor.shape
        if call.name == "cross_entropy" and len(given) > 1 and given[1] == 1 < given[0]:
            self._report_axis("one", node, at, at, f"`cross_entropy` was given the shape {list(given)}")
        maker = _behind(node, RESHAPES | {"Log"})
        if graph.operation_of(maker) not in ("Softmax", "LogSoftmax"):
            return
        shape, axis = list(internals.results_of(maker)[0].shape), internals.axis_of(maker)
        made_at = self.run.timeline.made_at(maker) or at
        evidence = f"the softmax ran along axis {axis} of {shape}, and `{call.name}` was given {list(given)}"
        if call.name in CLASS_LOSSES:
            is_across = len(given) > 1 and shape[axis] != given[1]
        else:
            is_across = axis == 0 and len(shape) == 2 and shape[0] != shape[1] and shape[0] == given[0]
        if shape and shape[axis] == 1 < given.numel():
            self._report_axis("one", maker, made_at, at, evidence)
        elif is_across:
            self._report_axis("batch", maker, made_at, at, evidence)

    def _check_choice(self, call: TorchCall, at: Span) -> None:
        """One class is picked for each sample, as a policy's action is."""
        maker = _behind(graph.node_of(table := call.operands[0].tensor), {"Log"})
        if graph.operation_of(maker) in ("Softmax", "LogSoftmax") and table.dim() == 2 and call.outputs:
            is_one_each = call.outputs[0].shape == (len(table), 1) and table.shape[0] != table.shape[1]
            if is_one_each and internals.axis_of(maker) == 0:
                evidence = f"the softmax ran along axis 0 of {list(table.shape)}, and `gather` along axis 1"
                self._report_axis("batch", maker, self.run.timeline.made_at(maker) or at, at, evidence)

    def _report_axis(self, message: str, node: graph.Node, made_at: Span, at: Span, evidence: str) -> None:
        if message == "one":  # that is why their gradients are zero
            self.log.explained.update(self.ledger.among(self.run.provenance.reach.of_node(node)))
        self.log.fault("GL905", message, made_at, evidence, None, [(at, USED)], [made_at, at])


def _behind(node: graph.Node, passed: set[str]) -> graph.Node:
    while graph.operation_of(node) in passed and (inputs := graph.inputs_of(node)):
        node = inputs[0]
    return node
