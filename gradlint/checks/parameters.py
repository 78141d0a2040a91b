"""GL304 to GL307: a module's own code loses a layer, or fails to freeze one."""

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    Called,
    Constructed,
    Differentiation,
    Futile,
    Listed,
    Stored,
    Trainable,
)
from gradlint.analysis.domain.values import Obj, Seq, Source, Tensor, Value, options
from gradlint.analysis.libraries import kinds
from gradlint.checks.queries.common import ALWAYS, SOMETIMES, fault
from gradlint.checks.queries.training import Holds, Training
from gradlint.core import facts
from gradlint.core.events import Fault


def review(t: Training) -> Iterator[Fault]:
    yield from _unregistered(t)
    yield from _built_in_forward(t)
    yield from _never_called(t)
    yield from _futile_freezes(t)


def _is_neglected(t: Training, layer: Obj) -> bool:
    """A new layer that is in use, and that nothing freezes or optimizes."""
    return (
        t.is_fresh(layer)
        and t.is_in_sight(layer)
        and not t.on(Listed, layer)
        and not t.on(Trainable, layer)
        and t.held(layer, t.optimizers) <= Holds.MAYBE
        and any(layer in t.sources(mark.loss) for mark in t.history.every(Differentiation))
    )


def _unregistered(t: Training) -> Iterator[Fault]:
    for stored, holder in t.history.targets(Stored):
        if isinstance(stored.value, Tensor):
            sources = t.sources(stored.value.node)
            message, kept = "converted", [each for each in sources if each.type == structure.PARAMETER]
        else:
            message, kept = "container", list(structure.modules_in(stored.value))
        for module in kept:
            is_own = module.born > holder.born and not module.owners
            if is_own and any(_is_neglected(t, layer) for layer in structure.below(module)):
                way = module.site, "made here"
                found = fault("GL304", message, stored.site, SOMETIMES, way, name=stored.name)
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


def _built_in_forward(t: Training) -> Iterator[Fault]:
    for called, layer in t.history.targets(Called):
        if t.is_made_for(called, layer) and _is_neglected(t, layer):
            outermost = t.above(layer)[-1]
            yield fault(
                "GL305",
                "built",
                outermost.site,
                ALWAYS,
                (called.site, "and called here"),
                what=t.name(outermost),
            )


def _never_called(t: Training) -> Iterator[Fault]:
    if not (t.is_whole_program and t.passes):
        return
    for _, module in t.history.targets(Constructed):
        if not facts.has_trait(module.type, "no-backward-hook") or not t.near(Called, module):
            continue
        for name, child in structure.children(module):
            if t.near(Called, child) or not name.isidentifier():
                continue
            layers = [
                each
                for each in structure.below(child)
                if each.type != structure.PARAMETER and t.is_fresh(each)
            ]
            is_slip = facts.has_trait(child.type, "normalizes") and _has_busy_twin(t, module, child)
            if not any(
                t.is_in_sight(each) and not t.may_be_frozen(each) for each in layers + [child] * is_slip
            ):
                continue
            # A layer that is named once is not used on a path that the analysis missed, either.
            if t.mentions(name) == 1 and any(t.reaches(each, module) for each in t.passes):
                yield fault(
                    "GL306", "norm" if is_slip else "unused", child.owners[module].site, SOMETIMES, name=name
                )


def _has_busy_twin(t: Training, module: Obj, layer: Obj) -> bool:
    """A spare norm is a common leftover. It is a slip if one just like it is called in two places."""
    twins = (each for _, each in structure.children(module) if each.type == layer.type)
    return any(len({call.site for call in t.on(Called, each)}) > 1 for each in twins)


def _futile_freezes(t: Training) -> Iterator[Fault]:
    for mark in t.history.every(Futile):
        if mark.how == "empty":
            yield fault("GL307", "empty", mark.site, SOMETIMES, name=mark.name)
    for mark, module in t.history.targets(Futile):
        is_frozen_anyway = any(each.value is False and each.whole for each in t.on(Trainable, module))
        is_left_alone = bool(t.optimizers) and not t.held(module, t.optimizers)
        if not is_frozen_anyway and (mark.how != "module" or kinds.is_known_module(module)):
            message, certainty = ("wasted", SOMETIMES) if is_left_alone else (mark.how, ALWAYS)
            yield fault("GL307", message, mark.site, certainty, name=mark.name)
