"""A loss function that is given the wrong kind of value, or one that was normalised along the wrong axis."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import takewhile

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import CLASS_LOSSES, DISTANCES, LOSSES
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.meter import Readings, local_values
from gradlint.trace.run import Run, Watcher

# These leave the kind of value as it is, and the others do if the values stay small.
KEEPS_KIND = {*graph.RESHAPES, "Slice", "Select", "Index", "IndexSelect", "Expand", "Clamp", "Mean", "Split"}
KEEPS_KIND |= {"UpsampleBilinear2D", "UpsampleNearest2D", "UpsampleTrilinear3D", "Unbind"}
MIXES = {"Stack", "Cat", "Add", "Mul", "Div", "NativeDropout"}
DEEPEST, LARGEST = 3, 2.0
PROBABILITIES, LOGS = {"Softmax": "softmax", "Sigmoid": "sigmoid"}, {"LogSoftmax", "Log", "LogSigmoid"}
SCORES = {"Addmm", "Mm", "Convolution"}
TAKES_LOGITS, TAKES_LOGS = facts.words("takes-logits"), facts.words("takes-log-probabilities")
DIVERGENCES = facts.words("divergence")
# Each with the operation that must not come before it. `Categorical` takes its logits to `logsumexp`.
NORMALISES = {"log_softmax": "Softmax", "logsumexp": "Softmax", "sigmoid": "Sigmoid"}
CHOOSES = {"gather", "__getitem__", "sum"}
WATCHED = {*(LOSSES - DISTANCES), *NORMALISES, *CHOOSES}
USED = "the loss is computed here"
Report = Callable[[], None]


class LossInputWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._measured: set[Span] = set()

    def on_call(self, call: TorchCall) -> None:
        if call.name not in WATCHED or not (call.outputs and call.outputs[0].requires_grad):
            return
        at, node = self.run.timeline.latest, graph.node_of(call.operands[0].tensor)
        if not (at and node):
            return
        if call.name in CHOOSES:
            self._check_choice(call, node, at)
        elif call.name in NORMALISES:
            self._check_repetition(_under_a_temperature(node), NORMALISES[call.name], call.name, at)
        else:
            self._check_kind(call, graph.behind(node, KEEPS_KIND), at)
            self._check_axis(call, node, at)
            if call.name in DIVERGENCES and (target := local_values(call.operands[1].tensor)) is not None:
                takes_logs = bool(call.kwargs.get("log_target"))
                outside = target.clamp(min=0) if takes_logs else target.clamp(max=0)
                self.run.meter.largest([outside], partial(self._target_read, takes_logs, at))

    def _check_kind(self, call: TorchCall, maker: graph.Node, at: Span) -> None:
        operation, made_at = graph.operation_of(maker), self.run.timeline.made_at(maker) or at
        takes_logs = call.name in TAKES_LOGS
        if takes_logs and call.name in CLASS_LOSSES and call.kwargs.get("reduction") == "none":
            return  # it may only pick values, in place of `gather`
        first = _normaliser(maker) if takes_logs or call.name in TAKES_LOGITS else None
        if first is maker:
            self._report_for(call.name, first, at)()
        elif first:
            self._measure(call, at, LARGEST, self._report_for(call.name, first, at), None)
        elif operation in (*PROBABILITIES, "LogSoftmax"):
            first = _under_a_temperature(graph.inputs_of(maker)[0])
            self._check_repetition(first, operation.removeprefix("Log"), _spelt(operation), made_at)
        elif takes_logs and operation in SCORES:
            evidence = f"the input of `{call.name}` came straight from `{maker.name()}`"
            self._report_scores(call.name, made_at, at, evidence)
        elif takes_logs and operation not in LOGS:
            evidence = f"the input of `{call.name}` held values above zero, as no log-probability is"
            self._measure(
                call, at, 1e-3, None, partial(self._report_scores, call.name, made_at, at, evidence)
            )

    def _measure(
        self, call: TorchCall, at: Span, limit: float, below: Report | None, above: Report | None
    ) -> None:
        """The input's highest value, once for each line."""

        def read(readings: Readings) -> None:
            if readings[0] is not None and (report := above if readings[0] > limit else below):
                report()

        if at not in self._measured and (values := local_values(call.operands[0].tensor)) is not None:
            self._measured.add(at)
            self.run.meter.largest([values.clamp(min=0)], read)

    def _report_for(self, name: str, maker: graph.Node, at: Span) -> Report:
        """Of probabilities. It may be made later, so it does not hold the graph."""
        made_at, message = self.run.timeline.made_at(maker) or at, "no-log" if name in TAKES_LOGS else "twice"
        evidence = f"the input of `{name}` came from `{maker.name()}`"
        words = {"function": PROBABILITIES[graph.operation_of(maker)], "loss": name}
        return lambda: self.log.fault(
            "GL904", message, made_at, evidence, None, [(at, USED)], [made_at, at], **words
        )

    def _check_repetition(self, first: graph.Node, operation: str, second: str, at: Span) -> None:
        if graph.operation_of(first) != operation:
            return
        shape = internals.results_of(first)[0].shape
        if operation == "Sigmoid" or internals.axis_of(first) in (1, len(shape) - 1):
            made_at = self.run.timeline.made_at(first) or at
            evidence = f"the input of `{second}` came straight from `{first.name()}`"
            way = [(at, "and normalised again here")]
            words = {"function": PROBABILITIES[operation], "loss": second}
            self.log.fault("GL904", "twice", made_at, evidence, None, way, [made_at, at], **words)

    def _report_scores(self, name: str, made_at: Span, at: Span, evidence: str) -> None:
        way = [(made_at, "the scores are made here")]
        self.log.fault("GL904", "scores", at, evidence, None, way, [at, made_at], loss=name)

    def _target_read(self, takes_logs: bool, at: Span, readings: Readings) -> None:
        if (readings[0] or 0) > 1e-3:
            evidence = f"the target held values {'above' if takes_logs else 'below'} zero"
            self.log.fault("GL904", "plain-target" if takes_logs else "log-target", at, evidence)

    def _check_axis(self, call: TorchCall, node: graph.Node, at: Span) -> None:
        given = call.operands[0].tensor.shape
        normalises = call.name in TAKES_LOGITS and call.name in CLASS_LOSSES
        if normalises and len(given) > 1 and given[1] == 1 < given[0]:
            self._report_axis("one", node, at, at, f"`{call.name}` was given the shape {list(given)}")
        maker = graph.behind(node, graph.RESHAPES | {"Log"})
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

    def _check_choice(self, call: TorchCall, node: graph.Node, at: Span) -> None:
        """One class is picked for each sample, as a policy's action is, or a sum weighs their logarithms."""
        table, result = call.operands[0].tensor, call.outputs[0]
        if (
            table.dim() != 2
            or not 1 < table.shape[1] != len(table)
            or result.shape not in ((len(table),), (len(table), 1))
        ):
            return
        if call.name == "sum":
            factors = graph.inputs_of(node) if graph.operation_of(node) == "Mul" else []
            node = factors[0] if len(factors) == 1 and graph.operation_of(factors[0]) in LOGS else None
        elif len(call.operands) < 2:
            return  # a whole column
        # `Categorical` divides by a sum, clamps, and takes the logarithm.
        maker = graph.behind(node, {"Log", "Clamp", "Div", "Expand"})
        if graph.operation_of(maker) in ("Softmax", "LogSoftmax") and internals.axis_of(maker) == 0:
            evidence = f"the softmax ran along axis 0 of {list(table.shape)}, and the choice along axis 1"
            self._report_axis("batch", maker, self.run.timeline.made_at(maker) or at, at, evidence)

    def _report_axis(self, message: str, node: graph.Node, made_at: Span, at: Span, evidence: str) -> None:
        if message == "one":  # that is why their gradients are zero
            self.log.explained.update(self.ledger.among(self.run.provenance.reach.of_node(node)))
        self.log.fault("GL905", message, made_at, evidence, None, [(at, USED)], [made_at, at])


def _spelt(operation: str) -> str:
    return PROBABILITIES.get(operation, "log_softmax")


def _under_a_temperature(node: graph.Node) -> graph.Node:
    node = graph.behind(node, graph.RESHAPES)
    is_divided = graph.operation_of(node) == "Div" and not any(graph.sources(node)[1:])
    divisor = internals.divisor_of(node) if is_divided else None
    is_softened = divisor is not None and divisor.is_cpu and divisor.numel() == 1 and divisor.item() >= 1
    return graph.behind(graph.inputs_of(node)[0], graph.RESHAPES) if is_softened else node


def _normaliser(node: graph.Node, depth: int = DEEPEST) -> graph.Node:
    """The first softmax or sigmoid, if the node only mixes the results of such; else None."""
    node = graph.behind(node, KEEPS_KIND)
    if (operation := graph.operation_of(node)) in PROBABILITIES:
        return node
    if not depth or operation not in MIXES:
        return None
    found = list(takewhile(bool, (_normaliser(each, depth - 1) for each in graph.inputs_of(node))))
    return found[0] if found and len(found) == len(graph.inputs_of(node)) else None
