"""GL304: a layer or parameter is kept where its module does not register it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Copied, Differentiation, Listed, Loaded, Stored, Trainable
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Func, Obj, Seq, Source, Tensor, Value, options
from gradlint.analysis.libraries import signs
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries.training import Holds, Training
from gradlint.checks.registry import Need, check
from gradlint.syntax import tree

TAKES_CARE = Does.PARAMETERS | Does.FREEZE | Does.OPTIMIZE


@check("GL304", Need(Does.COLLECT, Does.BUILD, only_in="__init__"), Need(Does.COLLECT | Does.BUILD))
def unregistered_parameter(t: Training) -> Iterator[Fault]:
    for stored, holder in t.history.targets(Stored):
        if isinstance(stored.value, Tensor):
            sources = t.sources(stored.value.node)
            message, kept = "converted", [each for each in sources if each.type == structure.PARAMETER]
        else:
            message, kept = "container", list(structure.modules_in(stored.value))
        for module in kept:
            if module.born > holder.born and not module.owners and _is_lost(t, stored, holder, module):
                found = fault(message, stored.site, SOMETIMES, (module.site, "made here"), name=stored.name)
                yield replace(found, is_clear_cut=_is_a_list_of_layers(stored.value), lacks=Does.OPTIMIZE)
                break


def _is_lost(t: Training, stored: Stored, holder: Obj, module: Obj) -> bool:
    """Whether it has new weights that are in use, and that nothing freezes or optimizes."""
    is_one_of_many = isinstance(stored.value, Seq) and not stored.value.items.exact
    layers = [
        layer
        for layer in structure.below(module)
        if (t.is_fresh(layer) or (is_one_of_many and _is_a_fresh_copy(t, layer)))
        and not [*t.on(Listed, layer), *t.on(Trainable, layer)]
        and t.held(layer, t.optimizers) <= Holds.MAYBE
    ]
    if not layers or any(getattr(each, "does", ANYTHING) & TAKES_CARE for each in t.on(t.exposure, module)):
        return False
    classes = (holder.cls, *holder.cls.ancestors) if holder.cls else ()
    methods = [f.node for each in classes for f in each.cells.values() if isinstance(f, Func)]
    users = [each for each in methods if stored.name in each.words and each.name != "__init__"]
    if any(signs.of_words(each.words) & TAKES_CARE for each in users):
        return False
    in_losses = {each for mark in t.history.every(Differentiation) for each in t.sources(mark.loss)}
    return not in_losses.isdisjoint(layers) or (not t.passes and any(map(_may_record, users)))


def _may_record(method: tree.FunctionDef) -> bool:
    return Does.GRAD_MODE not in signs.of_words(method.words)


def _is_a_fresh_copy(t: Training, layer: Obj) -> bool:
    """As the layers of a stack are made. A single copy is more often a teacher or an average."""
    return not t.near(Loaded, layer) and any(
        t.is_fresh(mark.original) for mark, each in t.history.targets(Copied) if each is layer
    )


def _is_a_list_of_layers(value: Value) -> bool:
    return isinstance(value, Seq) and all(
        isinstance(each, Obj)
        and each.is_module
        and each.source is Source.BUILT
        and each.type != structure.PARAMETER
        for item in value.items.values
        for each in options(item)
    )
