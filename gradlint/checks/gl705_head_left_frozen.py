"""GL705: a new head is frozen, when the adapters are added, by a test of names, or with the rest."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    Adopted,
    BackwardPass,
    By,
    Exposed,
    Filtered,
    Injected,
    Loaded,
    Optimizes,
    Reshaped,
    Trainable,
    Wrapped,
)
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj, Source
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, injections
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework


@check("GL705", in_a_framework(Does.ADAPT), in_a_framework(Does.FREEZE), unless=ANYTHING)
def head_left_frozen(t: Training) -> Iterator[Fault]:
    for injected, model in injections.trained(t):
        is_thawed = any(each.time > injected.time for each in injections.thaws(t, model))
        is_renewed = any(e.time > injected.time for kind in (Adopted, Reshaped) for e in t.near(kind, model))
        if injected.heads and not (is_thawed or is_renewed or _may_have_been_filled(t, injected, model)):
            name, site = injected.heads[0]
            way = (site, "it is made here"), (injected.site, "and frozen here")
            yield fault("head", injected.config or injected.site, SOMETIMES, *way, what=name)
    if t.is_whole_program:
        for mark, model in t.history.targets(Filtered):
            yield from _passed_over(t, mark, model)
            yield from _caught(t, mark, model)
        for thaw, part in t.history.targets(Trainable):
            yield from _not_thawed(t, thaw, part)


def _may_have_been_filled(t: Training, injected: Injected, model: Obj) -> bool:
    """By a checkpoint, an earlier phase, a saved adapter, or unknown code."""
    earlier = [
        *(each for each in t.passes if each.time > model.born or model.source is Source.LOADED),
        *(each for each in t.on(Wrapped, model) if each.kind == "adapter" and each.site is not injected.site),
        *(each for each in t.on(t.exposure, model) if type(each) is Exposed),
    ]
    return bool(t.near(Loaded, model)) or any(e.time < injected.time and may(e, injected) for e in earlier)


def _passed_over(t: Training, mark: Filtered, model: Obj) -> Iterator[Fault]:
    """A test of names lets a pretrained part train, and not the random layer that makes the prediction."""
    backward, picked = t.trained_after(mark, model), mark.selection
    lets_some_train = picked.passing if mark.value else mark.value is False and not picked.is_all
    if not (backward and lets_some_train and picked.matches) or t.freeze(model, backward):
        return
    if not any(each.source is Source.LOADED for each in structure.below(model)):
        return
    heads = picked.roster.new_heads if not t.near(Loaded, model) else []
    for head in (*heads, *_own_heads(t, model, backward)):
        if (freeze := _freeze_for_good(t, head, model, backward)) and not _is_named(freeze, head):
            way = (head.site or model.site, "it is made here"), (freeze.site, "and frozen here")
            yield fault("filter", picked.matches[0].site, SOMETIMES, *way, what=t.name(head))


def _not_thawed(t: Training, thaw: Trainable, part: Obj) -> Iterator[Fault]:
    """All of a model is frozen, and then a pretrained part is let train, but not the random last layer."""
    model = t.above(part)[-1]
    if not (thaw.value and thaw.whole and structure.lineage(part)[0].source is Source.LOADED):
        return
    if not (backward := t.trained_after(thaw, model)):
        return
    for head in _own_heads(t, model, backward):
        freeze = _freeze_for_good(t, head, model, backward)
        if freeze and freeze.whole and freeze.by is By.USER and freeze.time < thaw.time:
            way = (head.site, "it is made here"), (thaw.site, "and only other parts are unfrozen")
            yield fault("whole", freeze.site, SOMETIMES, *way, what=t.name(head))


def _own_heads(t: Training, model: Obj, backward: BackwardPass) -> list[Obj]:
    """The random layers that the program has given the model, to make its prediction."""
    last = next((each.source for each in graph.predictions(backward.loss) if each.effect == "layer"), None)
    if not (last and model in t.above(last)):
        return []
    own = [child for _, child in structure.children(last)] if last.source is Source.LOADED else [last]
    return [each for each in own if any(map(t.is_fresh, structure.below(each)))]


def _freeze_for_good(t: Training, head: Obj, model: Obj, backward: BackwardPass) -> Trainable | None:
    """One of the whole model's, if the head trains in no other phase."""
    freeze = t.freeze(head, backward)
    has_a_phase = any(t.reaches(each, model) and not t.freeze(head, each) for each in t.passes)
    return freeze if freeze in t.on(Trainable, model) and not has_a_phase else None


def _caught(t: Training, mark: Filtered, model: Obj) -> Iterator[Fault]:
    """A test that freezes other parts also freezes a random one, which is given to an optimizer by itself."""
    picked = mark.selection
    if mark.value is not False or picked.is_all:
        return
    for setting in t.history.every(Optimizes):
        for part in (each.owner for each in setting.parameters if model in t.above(each.owner)[1:]):
            freezes = [t.freeze(part, step) for step in t.steps(setting.optimizer)]
            is_caught = freezes and all(each and each.site is mark.site for each in freezes)
            has_others = picked.passing & ~picked.roster.mask_of(part) or not picked.roster.is_complete
            if is_caught and has_others and any(map(t.is_fresh, structure.below(part))):
                way = (mark.site, "it is frozen here"), (setting.site, "and meant to train here")
                yield fault("filter", picked.matches[0].site, SOMETIMES, *way, what=t.name(part))


def _is_named(freeze: Trainable, head: Obj) -> bool:
    matches = freeze.selection.matches if freeze.selection else ()
    return any(each.passing & each.members.roster.mask_of(head) for each in matches)
