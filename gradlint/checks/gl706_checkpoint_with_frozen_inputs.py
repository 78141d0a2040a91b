"""GL706: reentrant checkpointing gets no input that requires grad."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    By,
    Checkpointed,
    CheckpointedByDefault,
    Dated,
    Exposed,
    InputsAttached,
    NotReentrant,
    Optimizes,
    Trainable,
)
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj
from gradlint.analysis.libraries import adapters, checkpointing
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework
from gradlint.core import facts
from gradlint.core.events import Step


@check("GL706", in_a_framework(Does.FREEZE), unless=ANYTHING)
def checkpoint_with_frozen_inputs(t: Training) -> Iterator[Fault]:
    for backward in t.passes:
        for node in t.attached(backward.loss):
            if node.effect == "checkpoint":
                result, gate = node.inputs
                is_fed = any(
                    t.may_require_grad(each, backward) or _is_made_to(t, each.source)
                    for each in t.attached(gate)
                )
                if not is_fed and any(map(t.requires_grad, t.attached(result))):
                    found = fault("block", node.site, SOMETIMES, (backward.site, backward.says))
                    yield replace(found, is_clear_cut=gate.name == checkpointing.HAS_A_CHOICE)
    for mark, model in t.history.targets(Checkpointed):
        yield from _model(t, mark, model, *mark.why)
    for default, model in t.history.targets(CheckpointedByDefault):
        if dated := next((each for each in t.history.every(Dated) if may(each, default)), None):
            why = Step(dated.site, "this call needs a release that is reentrant by default")
            yield from _model(t, default, model, why)


def _is_made_to(t: Training, batch: Obj | None) -> bool:
    """Whether an input of unknown make is told to require grad."""
    if batch is None or batch.is_module:
        return False
    return "requires_grad" in batch.attrs or any(each.value is not False for each in t.on(Trainable, batch))


def _model(
    t: Training, mark: Checkpointed | CheckpointedByDefault, model: Obj, *why: Step
) -> Iterator[Fault]:
    fact = facts.for_call(model.type) if facts.has_trait(model.type, "non-text-input") else None
    hooks = [target for _, target in t.history.targets(InputsAttached) if t.overlap(target, model)]
    if fact:  # a hook on the token embeddings does nothing for the encoder
        is_fed = any(
            each is not model and not any(part.label in fact.attributes for part in structure.lineage(each))
            for each in hooks
        )
    else:
        is_fed = mark.feeds_text or bool(hooks)
    backward, defaults = t.trained_after(mark, model), t.on(CheckpointedByDefault, model)
    earlier = (each for each in t.near(Trainable, model) if backward and each.time < backward.time)
    settings = sorted((each for each in earlier if may(each, mark)), key=lambda each: each.time)
    changes = (each for each in t.on(NotReentrant, model) if backward and must(each, mark, backward))
    changes = (each for each in changes if all(each.site is not other.site for other in defaults))
    is_undone = backward and any(mark.time < each.time < backward.time for each in changes)
    if is_fed or is_undone or not settings:
        return
    last = settings[-1]
    if last.by in (By.INJECTION, By.ADAPTER_LOAD) and not last.whole:
        # peft's wrapper hooks a model that already checkpoints.
        is_starved = bool(fact) or last.time < mark.time or adapters.UNWRAPPED in model.attrs
    elif last.value:
        frozen = _frozen_below_blocks(t, model, settings)
        is_starved, last = frozen is not None, frozen or last
    else:  # adapters that unknown code has patched in, unless the program unfreezes something itself
        is_starved = (
            last.value is False
            and last.whole
            and last.by is not By.ADAPTER_LOAD
            and last in t.on(Trainable, model)
            and not t.history.round_of(last.time, backward.time if backward else 0)
            and any(_precedes_optimizers(t, each) and may(each, mark, last) for each in t.on(Exposed, model))
            and not any(each.value and may(each, mark) for each in t.history.after(Trainable, last.time))
        )
    if is_starved:
        way = [
            (last.site, "its first layer is frozen here"),
            *((each.site, each.message) for each in why),
        ]
        yield fault("model", mark.site, SOMETIMES, *way)


def _precedes_optimizers(t: Training, escape: Exposed) -> bool:
    settings = t.history.every(Optimizes)
    is_one = any(each.site is escape.site for each in settings)  # of a class that is not known
    return not is_one and any(escape.time < each.time for each in settings)


def _frozen_below_blocks(t: Training, model: Obj, settings: list[Trainable]) -> Trainable | None:
    """The freeze of a model's first layer, if what is unfrozen after it is only some of its blocks."""
    parts = {mark: structure.lineage(part) for mark, part in t.history.targets(Trainable)}
    holders = {
        name for fact in facts.with_effect("part") if "first-layer" in fact.traits for name in fact.attributes
    }
    for mark in reversed(settings):
        root, *inner = parts[mark]
        if root is not model or t.near(t.exposure, model):
            return None
        if mark.value is False and mark.whole and all(each.label in holders for each in inner[-1:]):
            return mark
        if not any(each.label.startswith("[") for each in inner):
            return None
    return None
