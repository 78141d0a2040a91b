"""GL204 to GL207: grad mode is off where it is needed, or on where it must not be."""

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Altered, Futile, GradCall, GradRead, Written
from gradlint.analysis.domain.values import Mark
from gradlint.analysis.python import conditions
from gradlint.checks.queries import graph
from gradlint.checks.queries.common import ALWAYS, SOMETIMES, UNSETTLED, fault, may
from gradlint.checks.queries.training import Training
from gradlint.core import facts
from gradlint.core.events import CutKind, Fault


def review(t: Training) -> Iterator[Fault]:
    yield from _needs_a_graph(t)
    yield from _inference_tensors(t)
    yield from _inference_factors(t)
    yield from _recorded_updates(t)
    for mark in t.history.every(Futile):
        if mark.how == "manager":
            yield fault("GL207", "bare", mark.site, ALWAYS, name=mark.name)


def _needs_a_graph(t: Training) -> Iterator[Fault]:
    calls = [(m, m.loss, "grad") for m in t.history.every(GradCall) if m.loss and m.loss.effect != "unknown"]
    retains = [(mark, mark.node, "retain") for mark in t.history.every(Altered) if mark.how == "retain"]
    for mark, node, message in (*calls, *retains):
        is_guarded = any(truth and conditions.asks_for_a_graph(claim) for claim, truth in mark.path)
        if node.cut and node.cut.kind is CutKind.NO_GRAD and not is_guarded:
            way = (node.cut.site, node.cut.says), (node.site, "so this records no graph")
            yield fault("GL204", message, mark.site, node.cut.certainty, *way)


def _inference_tensors(t: Training) -> Iterator[Fault]:
    """Autocast gives a layer an ordinary copy, unless the tensor has the right type already."""
    for backward in t.passes:
        for node in t.attached(backward.loss):
            if node.effect == "layer" and facts.has_trait(node.name, "saves-input"):
                for made in node.inputs:
                    if made.cut and made.cut.is_inference and may(made, node) and t.requires_grad(node):
                        way = (made.site, "the tensor is made here"), (node.site, "this layer must save it")
                        certainty = UNSETTLED if t.has_word("autocast") else made.cut.certainty
                        yield fault("GL205", "saved", made.cut.site, certainty, *way)


def _inference_factors(t: Training) -> Iterator[Fault]:
    """A product saves each factor for the other's gradient. A cache that evaluation filled may be one."""
    if not t.passes or t.has_word("is_inference"):
        return
    for product in t.attached(t.passes[0].loss):
        for factor in product.inputs if product.effect == "scale" and product.name.startswith("mul") else ():
            for made in graph.viewed(factor):
                others = (node for each in product.inputs if each is not factor for node in t.attached(each))
                if (
                    made.cut
                    and made.cut.is_inference
                    and may(made, product)
                    and any(map(t.requires_grad, others))
                ):
                    way = (made.site, "the tensor is made here"), (product.site, "this product must save it")
                    yield fault("GL205", "factor", made.cut.site, SOMETIMES, *way)


def _recorded_updates(t: Training) -> Iterator[Fault]:
    def is_surely_on(mark: Mark) -> bool:
        """A function's caller may have switched it off, unless the function trains."""
        return t.history.is_script or any(each.time < mark.time for each in t.passes)

    for written, module in t.history.targets(Written):
        if written.is_recorded and module.is_module and is_surely_on(written) and not t.may_be_frozen(module):
            has_weights = module.type == structure.PARAMETER or facts.has_trait(module.type, "has-weights")
            has_gradient = any(read.time < written.time for read in t.on(GradRead, module))
            if has_gradient or (t.is_in_sight(module) and (has_weights or written.is_member)):
                yield fault("GL206", "update", written.site, ALWAYS)
    changes = t.history.every(Altered)
    for mark in changes:
        leaf = mark.node
        if mark.how == "write" and leaf.effect == "leaf" and not mark.off and is_surely_on(mark):
            is_released = any(each.how == "detach" and each.node is leaf for each in changes)
            if not (is_released or any(node.source for node in graph.attached(*leaf.inputs))):
                yield fault(
                    "GL206", "update", mark.site, SOMETIMES, (leaf.site, "it requires grad from here on")
                )
