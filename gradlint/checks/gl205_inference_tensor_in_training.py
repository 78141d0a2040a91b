"""GL205: a tensor made in inference mode is fed to a layer that trains."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import graph
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework
from gradlint.core import facts


@check("GL205", in_a_framework(Does.FORWARD | Does.CUT))
def inference_tensor_in_training(t: Training) -> Iterator[Fault]:
    yield from _saved_inputs(t)
    yield from _saved_factors(t)


def _saved_inputs(t: Training) -> Iterator[Fault]:
    """Autocast gives a layer an ordinary copy, unless the tensor has the right type already."""
    for backward in t.passes:
        for node in t.attached(backward.loss):
            if node.effect == "layer" and facts.has_trait(node.name, "saves-input"):
                for made in node.inputs:
                    if made.cut and made.cut.is_inference and may(made, node) and t.requires_grad(node):
                        way = (made.site, "the tensor is made here"), (node.site, "this layer must save it")
                        certainty = UNSETTLED if t.uses("autocasts") else made.cut.certainty
                        yield fault("saved", made.cut.site, certainty, *way)


def _saved_factors(t: Training) -> Iterator[Fault]:
    """A product saves each factor for the other's gradient. A cache that evaluation filled may be one."""
    if not t.passes or t.uses("asks-inference"):
        return
    for product in t.attached(t.passes[0].loss):
        if product.effect != "scale" or not product.name.startswith("mul"):
            continue
        for factor in product.inputs:
            for made in graph.viewed(factor):
                others = (node for each in product.inputs if each is not factor for node in t.attached(each))
                if (
                    made.cut
                    and made.cut.is_inference
                    and may(made, product)
                    and any(map(t.requires_grad, others))
                ):
                    way = (made.site, "the tensor is made here"), (product.site, "this product must save it")
                    yield fault("factor", made.cut.site, SOMETIMES, *way)
