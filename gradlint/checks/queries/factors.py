"""Telling a setting or a mask that weighs a term of the loss from an unknown tensor that may have a graph."""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import BackwardPass, Differentiation
from gradlint.analysis.domain.values import Const, Node, Obj, Source
from gradlint.checks.queries import graph
from gradlint.checks.queries.training import Training


def is_setting(t: Training, node: Node, backward: Differentiation) -> bool:
    """Whether it is a field of a record that has no part in the model.

    Such a record has another field that is compared with a string, or stands beside a model that runs,
    back-propagates and steps all by itself, as an engine does.
    """
    field = node.source
    holder = field.parent if field and node.effect == "given" and field.label.isidentifier() else None
    if not holder or holder.node or any(each.is_module for each in (field, holder) if each):
        return False
    if holder.cls:
        return _is_an_older_record(t, holder, backward)
    engine = backward.engine if isinstance(backward, BackwardPass) else None
    if engine and t.consumers(backward) == [engine] and engine in t.sources(backward.loss):
        return engine not in t.above(holder) and holder is not engine.parent
    return holder in t.once(_with_choices)


def _is_an_older_record(t: Training, holder: Obj, backward: Differentiation) -> bool:
    """Its class has only fields, and it was there before the models, so it holds no result of theirs."""
    models = (structure.lineage(each)[0] for each in t.sources(backward.loss) if each.is_module)
    births = [each.born for each in models if each.source in (Source.BUILT, Source.LOADED)]
    has_only_fields = all(each.name.startswith("__") for each in structure.methods(holder))
    return has_only_fields and holder.born < min(births, default=0)


def is_data(t: Training, node: Node, backward: Differentiation) -> bool:
    """Whether it is a field or an item of the batch that the model's inputs come from, as a mask is."""
    field = node.source
    if not (field and field.parent and node.effect == "given" and isinstance(backward, BackwardPass)):
        return False
    batch = field.parent
    return not (batch.cls or batch.is_module or field.is_module) and batch in t.once(_batches)


def is_a_mask(node: Node, term: Node) -> bool:
    """Whether the term is a mean over what this unknown selects: it is divided by the unknown's own sum."""
    if node.effect != "given":
        return False
    divisions = (each for each in graph.attached(term) if each.name == "div" and len(each.inputs) == 2)
    for divisor in (graph.attached(each.inputs[1]) for each in divisions):
        ends = [each for each in divisor if each.source]
        is_a_count = any(each.name == "sum" for each in divisor) and all(e.effect == "given" for e in ends)
        if is_a_count and any(each.source is node.source for each in ends):
            return True
    return False


def _batches(t: Training) -> Iterable[Obj]:
    nodes = graph.attached(*(each.loss for each in t.passes))
    calls = (each for each in nodes if each.effect in ("layer", "unknown") and each.source)
    firsts = (each for each in calls if all(given.effect == "given" for given in each.inputs))
    return {
        given.source.parent
        for each in firsts
        for given in each.inputs
        if given.source and given.source.parent
    }


def _with_choices(t: Training) -> Iterable[Obj]:
    nodes = graph.behind(*(each.loss for each in t.passes))
    claims = {claim for node in nodes for claim, _ in node.path if isinstance(claim, paths.Equals)}
    tested = (each.subject for each in claims if is_a_choice(each))
    return {each.parent for each in tested if isinstance(each, Obj) and each.parent}


def is_a_choice(claim: object) -> bool:
    """Whether it compares something with a name."""
    constant = claim.constant if isinstance(claim, paths.Equals) else None
    return isinstance(constant, Const) and isinstance(constant.value, str)
