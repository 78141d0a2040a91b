"""GL904: a loss function is given probabilities or scores where it takes something else."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.values import Node
from gradlint.analysis.libraries.losses import UNREDUCED
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, loss_inputs, written
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.syntax import tree


@check("GL904")
def wrong_input_to_loss(t: Training) -> Iterator[Fault]:
    for loss, given in t.once(loss_inputs.losses):
        takes_logits = loss_inputs.has(loss, "takes-logits")
        if not (takes_logits or loss_inputs.has(loss, "takes-log-probabilities")):
            continue
        if not takes_logits and loss_inputs.has(loss, "takes-classes") and loss.name.endswith(UNREDUCED):
            continue  # without a reduction, it may only pick values
        shown = loss.name.removesuffix(UNREDUCED).rpartition(".")[2]
        maker, way = _maker(given, loss), (loss.site, loss_inputs.USED)
        function = _function(maker, loss)
        if maker.cut:
            continue
        if function in ("softmax", "sigmoid") and maker.effect == "compute":
            message = "twice" if takes_logits else "no-log"
            yield fault(message, maker.place, SOMETIMES, way, function=function, loss=shown)
        elif not takes_logits and _are_scores(maker):
            yield fault("scores", loss.site, SOMETIMES, (maker.site, "the scores are made here"), loss=shown)
        elif made := loss_inputs.has(loss, "divergence") and _log_target(loss):
            yield fault("log-target", loss.site, SOMETIMES, (made.site, "the target is made here"))
    for node in t.once(loss_inputs.trained):
        if node.effect == "compute" and node.inputs and written.operation(node) == "logsoftmax":
            first = loss_inputs.behind(node.inputs[0], loss_inputs.CASTS)
            if written.operation(first) == "softmax" and not first.cut and _share_an_axis(first, node):
                way = node.place, "and normalised again here"
                words = {"function": "softmax", "loss": "log_softmax"}
                yield fault("twice", first.place, SOMETIMES, way, **words)
        elif node.name == "distribution" and len(node.inputs) == 1 and written.keyword(node.site, "logits"):
            first = _maker(node.inputs[0], node)
            if (function := _function(first, node)) in ("softmax", "sigmoid") and not first.cut:
                way = node.site, "and taken for logits here"
                yield fault("twice", first.place, SOMETIMES, way, function=function, loss="logits=")


def _function(maker: Node, loss: Node) -> str:
    """The exponential of a `log_softmax` is a softmax."""
    name = written.operation(maker)
    is_undone = name == "exp" and written.operation(_maker(maker.inputs[0], loss)) == "logsoftmax"
    return "softmax" if is_undone else name


def _maker(node: Node, loss: Node) -> Node:
    """Behind all that leaves the kind of value as it is, on the branches that lead to this loss."""
    while node.inputs and not node.cut:
        if node.effect == "join" and (taken := graph.taken(node, loss.path)):
            node = taken
            continue
        if node.name in ("stack", "cat") or (node.effect == "convert" and not node.name):  # a list
            first, *others = (_maker(each, loss) for each in node.inputs)
            return first if all(each.name == first.name for each in others) else node
        is_resized = written.operation(node) in ("interpolate", "upsample")
        is_kept = node.name in loss_inputs.RESHAPES or _adds_a_constant(node)
        if not (is_resized or (is_kept and len(node.inputs) == 1)):
            break
        node = node.inputs[0]
    return node


def _adds_a_constant(node: Node) -> bool:
    """A small one, as to keep a logarithm finite."""
    last = node.site.operands[-1] if isinstance(node.site, tree.Operation) and node.name == "add" else None
    return isinstance(last, tree.Literal) and isinstance(last.value, float) and last.value < 1e-3


def _are_scores(node: Node) -> bool:
    while (node.divisor or written.operation(node) == "relu") and not node.cut:
        node = node.inputs[0]
    return any(map(written.is_linear, node.inputs if node.name == "matmul" else [node]))


def _log_target(loss: Node) -> Node | None:
    """The `log_softmax` that makes its target, unless the loss may have been told so."""
    if len(loss.inputs) < 2 or written.may_set(loss.place, "log_target"):
        return None
    node = loss.inputs[1]
    while len(node.inputs) == 1 and (node.effect == "target" or node.name in ("detach", *loss_inputs.CASTS)):
        node = node.inputs[0]
    return node if written.operation(node) == "logsoftmax" else None


def _share_an_axis(one: Node, other: Node) -> bool:
    return {written.axis(one), written.axis(other)} <= {1, -1, None}
