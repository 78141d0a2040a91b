"""GL603: a tensor that backward needs is changed in place."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import Altered, Differentiation, Returned
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node
from gradlint.analysis.libraries import building
from gradlint.checks.faults import ALWAYS, SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import graph, loss_inputs, stale_graphs
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core import facts

REORDERS = ("transpose", "permute")


@check("GL603", Need(Does.OVERWRITE, only_in="forward"))
def saved_tensor_overwritten(t: Training) -> Iterator[Fault]:
    writes = [mark for mark in t.history.every(Altered) if mark.how == "write" and not mark.node.cut]
    if not writes:
        return
    savers: dict[object, list[Node]] = {}
    for saver in t.once(loss_inputs.trained):
        for saved in _saved_by(saver):
            savers.setdefault(_identity(saved), []).append(saver)
    for write in writes:
        if (paths.TRAINING, False) in write.path:
            continue
        node = write.node
        is_one_tensor = node.effect not in ("unknown", "join", "layer") or facts.has_trait(
            node.name, "saves-input"
        )
        users = [
            each
            for each in savers.get(_identity(node), ())
            if is_one_tensor and each.time < write.time and must(each, write) and _needs_its_input(t, each)
        ]
        if graph.saves_output(node) and _has_a_graph(t, node):
            users.insert(0, node)
        for saver in users:
            later = (
                each
                for each in t.history.between(Differentiation, write.time, float("inf"))
                if may(each, write)
            )
            if end := next((each for each in later if saver in t.attached(each.loss)), None):
                if isinstance(end, Returned) and not end.is_hook:
                    continue
                says = "this saves its result for backward" if saver is node else "this saves it for backward"
                is_sure = (
                    saver is node and not isinstance(end, Returned) and stale_graphs.saves_tensors(t, node)
                )
                certainty = ALWAYS if is_sure else UNSETTLED if _has_a_spare(t, end, saver) else SOMETIMES
                yield fault("overwritten", write.site, certainty, (saver.site, says))
                break


def _saved_by(saver: Node) -> Iterator[Node]:
    """Its input, and what that is a view of."""
    saved = saver.inputs if facts.has_trait(saver.name, "saves-input") else ()
    while len(saved) == 1:
        yield (node := saved[0])
        is_a_view = node.name in REORDERS and facts.has_trait(saver.name, "saves-views")
        saved = node.inputs[:1] if is_a_view else ()


def _needs_its_input(t: Training, saver: Node) -> bool:
    """A layer does for the gradient of its weights, and an operation for that of the input."""
    if not (layer := saver.source):
        return any(map(t.requires_grad, t.certain.shared(saver)))
    is_a_norm = facts.has_trait(layer.type, "normalizes") and building.has_weights(layer)
    return t.requires_grad(saver) or (is_a_norm and not t.may_be_frozen(layer))


def _identity(node: Node) -> object:
    """An argument gets a new node at each use."""
    is_an_argument = node.effect == "given" and node.source and not node.source.parent
    return node.source if is_an_argument else node


def _has_a_spare(t: Training, end: Differentiation, saver: Node) -> bool:
    """Whether `forward` has another result that the same layers train by, without this tensor."""
    others = (each for each in t.history.every(Returned) if each.site is end.site and each is not end)
    layers = set(t.sources(saver))
    return any(saver not in t.attached(e.loss) and not layers.isdisjoint(t.sources(e.loss)) for e in others)


def _has_a_graph(t: Training, node: Node) -> bool:
    """One of several results of unknown code may be a mask or a length."""

    def is_vague(each: Node) -> bool:
        return each in t.history.unpacked and each.source is not None and not each.source.type

    return any(_is_trainable_part(t, e) for e in graph.attached_up_to(node, is_vague) if not is_vague(e))


def _is_trainable_part(t: Training, node: Node) -> bool:
    """A layer or weight, or an attribute of a module that is called on tensors."""
    if node.source is None or node.effect in ("given", "leaf") or t.freeze(node.source, node):
        return False
    return node.effect != "unknown" or (bool(node.inputs) and any(o.is_module for o in node.source.owners))
