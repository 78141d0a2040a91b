"""A loss function that is given the wrong kind of value, or one that was normalised along the wrong axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from torch import nn

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import CLASS_LOSSES, DISTANCES, LOSSES
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.meter import local_values
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import Run, Watcher

# These leave the kind of value as it is, and the others do if the values stay small.
KEEPS_KIND = {*graph.RESHAPES, "Slice", "Select", "Index", "IndexSelect", "Expand", "Clamp", "Mean", "Split"}
KEEPS_KIND |= {
    "UpsampleBilinear2D",
    "UpsampleNearest2D",
    "UpsampleTrilinear3D",
    "Unbind",
    "PackPaddedSequence",
}
MIXES = {"Stack", "Cat", "Add", "Mul", "Div", "NativeDropout"}
DEEPEST = 3  # mixes
SMALL = 0.0, 2.0  # the bounds of a mix of probabilities
NEGATIVE, POSITIVE = (-math.inf, 0.0), (0.0, math.inf)
SLACK = 1e-3
PROBABILITIES, LOGS = {"Softmax": "softmax", "Sigmoid": "sigmoid"}, {"LogSoftmax", "Log", "LogSigmoid"}
SCORES = {"Addmm", "Mm", "Convolution"}
TAKES_LOGITS, TAKES_LOGS = facts.words("takes-logits"), facts.words("takes-log-probabilities")
DIVERGENCES = facts.words("divergence")
# Each with the operation that must not come before it. `Categorical` takes its logits to `logsumexp`.
NORMALISES = dict.fromkeys(("softmax", "log_softmax", "gumbel_softmax", "logsumexp"), "Softmax")
NORMALISES |= dict.fromkeys(("sigmoid", "log_sigmoid"), "Sigmoid")
KEEPS_ORDER = {"softmax", "log_softmax"}  # so a second one does no harm to an accuracy
ONE_SIDED = {"Relu": "relu", "LogSoftmax": "log_softmax"}
CHOOSES = {"gather", "__getitem__", "sum"}
USED = "the loss is computed here"
Report = Callable[..., None]  # it takes the words of its message


class LossInputWatcher(Watcher):
    calls = (LOSSES - DISTANCES).union(NORMALISES, CHOOSES)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._measured: set[tuple[Span, int]] = set()
        self._layers: WeakTable[nn.Module, Span] = WeakTable()  # where each was made

    def start(self) -> None:
        for kind in (nn.Softmax, nn.LogSoftmax, nn.Sigmoid):
            self.run.after(kind, "__init__", self._made)

    def _made(self, _: None, layer: nn.Module, *__: object, **___: object) -> None:
        self._layers[layer] = self.run.here()

    def _blame(
        self, code: str, message: str, node: graph.Node, evidence: str, use: tuple[Span, str]
    ) -> Report:
        """Of a softmax or sigmoid. It may be made later, so it does not hold the graph."""
        made_at, operation = self.run.timeline.made_at(node) or use[0], graph.operation_of(node)
        calls = (
            (self.run.models.calls.get(e), at)
            for e, at in self._layers.items()
            if type(e).__name__ == operation
        )
        layer_at = next((at for each, at in calls if each and each.latest == made_at), None)
        way, about = [(layer_at, "the layer is made here"), use], [made_at, use[0], layer_at]
        return partial(self.log.fault, code, message, made_at, evidence, None, way, about)

    def on_call(self, call: TorchCall) -> None:
        if not (call.outputs and call.outputs[0].requires_grad):
            return
        at, node = self.run.timeline.latest, graph.node_of(call.operands[0].tensor)
        if at and not node and call.name in TAKES_LOGS:
            self._check_sign(call, at, at)
        if not (at and node):
            return
        if call.name in CHOOSES:
            self._check_choice(call, node, at)
        elif call.name in NORMALISES:
            self._check_repetition(call, node, at)
        else:
            self._check_kind(call, graph.behind(node, KEEPS_KIND), at)
            self._check_axis(call, node, at)
            self._check_target(call, at)

    def _check_kind(self, call: TorchCall, maker: graph.Node, at: Span) -> None:
        operation, made_at = graph.operation_of(maker), self.run.timeline.made_at(maker) or at
        takes_logs = call.name in TAKES_LOGS
        if takes_logs and call.name in CLASS_LOSSES and call.kwargs.get("reduction") == "none":
            return  # it may only pick values, in place of `gather`
        first = _normaliser(maker) if takes_logs or call.name in TAKES_LOGITS else None
        if first:
            self._check_probabilities(call, first, first is not maker, at)
        elif operation in ONE_SIDED and call.name in TAKES_LOGITS - CLASS_LOSSES:
            evidence = f"its input came from `{maker.name()}`"
            blame = self._blame("GL904", "one-sided", maker, evidence, (at, USED))
            blame(function=ONE_SIDED[operation], loss=call.name)
        elif operation in (*PROBABILITIES, "LogSoftmax"):
            if first := _first_of_two(graph.inputs_of(maker)[0]):
                self._blame_first(first, _spelt(operation), made_at)()
        elif takes_logs and operation in SCORES:
            evidence = f"the input of `{call.name}` came straight from `{maker.name()}`"
            way = [(made_at, "the scores are made here")]
            self.log.fault("GL904", "scores", at, evidence, None, way, [at, made_at], loss=call.name)
        elif takes_logs and operation not in LOGS and not _weighs_logs(maker):
            self._check_sign(call, made_at, at)

    def _check_sign(self, call: TorchCall, made_at: Span, at: Span) -> None:
        name, way = call.name, [(made_at, "its input is made here")]

        def read(highest: float) -> None:
            if highest > SLACK:
                evidence = f"its input held {highest:.2g}"
                self.log.fault("GL904", "positive", at, evidence, None, way, [at, made_at], loss=name)

        self._measure(call, 0, at, NEGATIVE, read)

    def _check_target(self, call: TorchCall, at: Span) -> None:
        """Negative labels may mark what a mask or a weight leaves out."""
        name, takes_logs = call.name, bool(call.kwargs.get("log_target"))
        message = "plain-target" if takes_logs else "log-target" if name in DIVERGENCES else "negative"

        def read(furthest: float) -> None:
            if furthest > SLACK:
                evidence = f"the target held values {'above' if takes_logs else 'below'} zero"
                self.log.fault("GL904", message, at, evidence, loss=name)

        is_whole = len(call.operands) == 2 and call.kwargs.get("reduction") != "none"
        if name in DIVERGENCES or (name in TAKES_LOGITS and is_whole):
            self._measure(call, 1, at, NEGATIVE if takes_logs else POSITIVE, read)

    def _measure(
        self,
        call: TorchCall,
        operand: int,
        at: Span,
        bounds: tuple[float, float],
        then: Callable[[float], None],
    ) -> None:
        """How far an operand's values go beyond the bounds. Once for each line."""
        if (at, operand) not in self._measured:
            self._measured.add((at, operand))
            if (values := local_values(call.operands[operand].tensor)) is not None:
                beyond = values - values.clamp(*bounds)
                if operand and call.name in CLASS_LOSSES and values.dim() > 1:
                    beyond = beyond * ((values != 0).sum(1, keepdim=True) > 1)  # or it weighs one choice
                self.run.meter.largest([beyond], lambda read: None if read[0] is None else then(read[0]))

    def _check_probabilities(self, call: TorchCall, maker: graph.Node, is_mixed: bool, at: Span) -> None:
        message = "no-log" if call.name in TAKES_LOGS else "twice"
        blame = self._blame("GL904", message, maker, f"its input came from `{maker.name()}`", (at, USED))
        report = partial(blame, function=_spelt(graph.operation_of(maker)), loss=call.name)
        if is_mixed:
            self._measure(call, 0, at, SMALL, lambda excess: None if excess else report())
        else:
            report()

    def _check_repetition(self, call: TorchCall, node: graph.Node, at: Span) -> None:
        first = _first_of_two(node)
        if graph.operation_of(first) != NORMALISES[call.name] or _is_along_another_axis(call, first):
            return
        report = self._blame_first(first, call.name, at)
        if call.name not in KEEPS_ORDER:
            report()
        elif second := graph.node_of(call.outputs[0]):
            self.run.probe(second, lambda *_: report())

    def _blame_first(self, first: graph.Node, second: str, at: Span) -> Report:
        evidence = f"the input of `{second}` came from `{first.name()}`"
        blame = self._blame("GL904", "twice", first, evidence, (at, "and normalised again here"))
        return partial(blame, function=_spelt(graph.operation_of(first)), loss=second)

    def _check_axis(self, call: TorchCall, node: graph.Node, at: Span) -> None:
        given = call.operands[0].tensor.shape
        normalises = call.name in TAKES_LOGITS and call.name in CLASS_LOSSES
        if normalises and len(given) > 1 and given[1] == 1 < given[0]:
            self._report_axis("one", node, at, f"`{call.name}` was given the shape {list(given)}")
        maker = graph.behind(node, graph.RESHAPES | {"Log"})
        if graph.operation_of(maker) not in ("Softmax", "LogSoftmax"):
            return
        shape, axis = list(internals.results_of(maker)[0].shape), internals.axis_of(maker)
        evidence = f"the softmax ran along axis {axis} of {shape}, and `{call.name}` was given {list(given)}"
        if call.name in CLASS_LOSSES:
            is_across = len(given) > 1 and shape[axis] != given[1]
        elif call.name in TAKES_LOGS and call.name not in DIVERGENCES:  # CTC has its classes last
            is_across = shape[axis] != given[-1]
        else:
            is_across = axis == 0 and len(shape) == 2 and 1 < shape[1] != shape[0] == given[0]
        if shape and shape[axis] == 1 < given.numel():
            self._report_axis("one", maker, at, evidence)
        elif is_across:
            self._report_axis("batch", maker, at, evidence)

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
            self._report_axis("batch", maker, at, evidence)

    def _report_axis(self, message: str, node: graph.Node, at: Span, evidence: str) -> None:
        if message == "one":  # that is why their gradients are zero
            self.log.explained.update(self.ledger.among(self.run.provenance.reach.of_node(node)))
        if graph.operation_of(node) in ("Softmax", "LogSoftmax"):
            self._blame("GL905", message, node, evidence, (at, USED))()
        else:
            self.log.fault("GL905", message, at, evidence)


def _spelt(operation: str) -> str:
    return PROBABILITIES.get(operation, "log_softmax")


def _first_of_two(node: graph.Node) -> graph.Node:
    """The sigmoid, or the softmax over classes, that the values come from. A temperature may follow it."""
    node = graph.behind(node, graph.RESHAPES)
    is_divided = graph.operation_of(node) == "Div" and not any(graph.sources(node)[1:])
    first = graph.behind(graph.inputs_of(node)[0], graph.RESHAPES) if is_divided else node
    if (operation := graph.operation_of(first)) not in PROBABILITIES or (is_divided and not _softens(node)):
        return None
    last = len(internals.results_of(first)[0].shape) - 1
    return first if operation == "Sigmoid" or internals.axis_of(first) in (1, last) else None


def _is_along_another_axis(call: TorchCall, first: graph.Node) -> bool:
    """As when probabilities are pooled, or normalised by rows and then by columns."""
    given, result = call.operands[0].tensor, call.outputs[0]
    if call.name == "logsumexp":
        classes: int = internals.results_of(first)[0].shape[internals.axis_of(first)]
        return result.numel() * classes != given.numel()
    second = graph.node_of(result)
    is_direct = graph.operation_of(second) == "Softmax" and graph.inputs_of(second)[0] is first
    return call.name == "softmax" and not (
        is_direct and internals.axis_of(second) == internals.axis_of(first)
    )


def _weighs_logs(node: graph.Node) -> bool:
    """As advantages do, with either sign."""
    factors = graph.inputs_of(node) if graph.operation_of(node) == "Mul" else []
    return any(graph.operation_of(graph.behind(each, KEEPS_KIND)) in LOGS for each in factors)


def _softens(division: graph.Node) -> bool:
    """A small divisor would make scores of probabilities."""
    try:
        divisor = internals.divisor_of(division)
    except RuntimeError:  # it has been freed, which the backward pass will say
        return False
    return divisor is not None and divisor.is_cpu and divisor.numel() == 1 and divisor.item() >= 1


def _normaliser(node: graph.Node, depth: int = DEEPEST) -> graph.Node:
    """The first softmax or sigmoid, if the node only mixes the results of such; else None."""
    node = graph.behind(node, KEEPS_KIND)
    if (operation := graph.operation_of(node)) in PROBABILITIES:
        return node
    if not depth or operation not in MIXES:
        return None
    found = list(takewhile(bool, (_normaliser(each, depth - 1) for each in graph.inputs_of(node))))
    return found[0] if found and len(found) == len(graph.inputs_of(node)) else None
