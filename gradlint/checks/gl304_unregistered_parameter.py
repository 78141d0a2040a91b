"""GL304: a layer or parameter is kept where its module does not register it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Stored
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj, Seq, Source, Tensor, Value, options
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import left_out
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check(
    "GL304",
    Need(anywhere=Does.COLLECT, only_in="forward"),
    in_a_framework(Does.FORWARD | Does.BUILD | Does.COLLECT),
)
def unregistered_parameter(t: Training) -> Iterator[Fault]:
    for stored, holder in t.history.targets(Stored):
        if isinstance(stored.value, Tensor):
            sources = t.sources(stored.value.node)
            message, kept = "converted", [each for each in sources if each.type == structure.PARAMETER]
        else:
            message, kept = "container", list(structure.modules_in(stored.value))
        for module in kept:
            is_own = module.born > holder.born and not module.owners
            if is_own and any(left_out.is_neglected(t, layer) for layer in structure.below(module)):
                way = module.site, "made here"
                found = fault(message, stored.site, SOMETIMES, way, name=stored.name)
                yield replace(found, is_clear_cut=_is_a_list_of_layers(stored.value))
                break


def _is_a_list_of_layers(value: Value) -> bool:
    return isinstance(value, Seq) and all(
        isinstance(each, Obj)
        and each.is_module
        and each.source is Source.BUILT
        and each.type != structure.PARAMETER
        for item in value.items.values
        for each in options(item)
    )
