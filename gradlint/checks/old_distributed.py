"""GL803 to GL808: the ranks of a distributed run fall out of step."""

from collections.abc import Iterator

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import (
    Clipped,
    Collective,
    Engine,
    Entered,
    Escaped,
    Trainable,
    Unwrapped,
    Wrapped,
    WrapperCalled,
)
from gradlint.analysis.domain.values import Const, Obj
from gradlint.analysis.libraries import building, kinds
from gradlint.checks.queries.common import ALWAYS, SOMETIMES, fault, may
from gradlint.checks.queries.training import Holds, Training
from gradlint.core import facts
from gradlint.core.events import Fault

WRAPPED = "the model is wrapped here"


def review(t: Training) -> Iterator[Fault]:
    yield from _on_one_rank(t)
    for wrap, module in t.history.targets(Wrapped):
        if wrap.kind == "ddp" or (
            wrap.kind == "accelerate" and t.on(Unwrapped, module) and not t.on(Engine, module)
        ):
            yield from _bypassed(t, wrap, module)
        if wrap.kind == "ddp":
            yield from _unfrozen_later(t, wrap, module)
            yield from _unused_part(t, wrap, module)
        if wrap.kind == "fsdp":
            yield from _clipped_shard(t, wrap, module)
    yield from _plain_backward(t)


def _on_one_rank(t: Training) -> Iterator[Fault]:
    calls = t.history.every(Collective)
    for call in calls:
        for claim, truth in call.path:
            others = (each for each in calls if each.name == call.name and (claim, not truth) in each.path)
            if _tells_ranks_apart(claim) and not any(others):
                yield fault("GL803", "one-rank", call.site, SOMETIMES, name=call.name)


def _tells_ranks_apart(claim: object) -> bool:
    if isinstance(claim, paths.Equals):
        return kinds.is_rank(claim.subject) and claim.constant == Const(0)
    return kinds.is_rank(claim)


def _bypassed(t: Training, wrap: Wrapped, module: Obj) -> Iterator[Fault]:
    is_hidden = any(mark.time > wrap.time for mark in t.on(Escaped, module))
    if (
        is_hidden
        or t.on(WrapperCalled, module)
        or any(each.name == "all_reduce" for each in t.history.every(Collective))
    ):
        return
    for backward in t.passes:
        for node in reversed(t.attached(backward.loss)):
            is_inside = node.effect == "layer" and node.source and module in t.above(node.source)
            if (
                is_inside
                and node.time > wrap.time
                and may(wrap, node, backward)
                and t.held(module, t.consumers(backward)) >= Holds.SOME
            ):
                earlier = [each.site for each in t.on(Unwrapped, module) if each.time < node.time]
                unwraps = [(site, "it is unwrapped here") for site in earlier[-2:]]
                way = *unwraps, (wrap.site, WRAPPED), (backward.site, backward.says)
                entries = [each.site for each in t.on(Entered, module) if each.time < node.time]
                yield fault("GL804", "bypassed", entries[-1] if entries else node.site, SOMETIMES, *way)
                return


def _unfrozen_later(t: Training, wrap: Wrapped, module: Obj) -> Iterator[Fault]:
    for thaw, part in t.history.targets(Trainable):
        if thaw.value and thaw.time > wrap.time and module in t.above(part) and may(thaw, wrap):
            was_frozen = any(t.freeze(each, wrap) for each in structure.below(part))
            is_rewrapped = any(each.time > thaw.time for each in t.on(Wrapped, part))
            if was_frozen and not is_rewrapped and t.trained_after(thaw, part):
                yield fault("GL805", "unfrozen", thaw.site, SOMETIMES, (wrap.site, WRAPPED))


def _unused_part(t: Training, wrap: Wrapped, module: Obj) -> Iterator[Fault]:
    for part in structure.below(module) if not wrap.finds_unused and t.is_whole_program else ():
        fact = facts.for_call(part.type) if part.type else None
        if (
            fact
            and "pooler" in fact.traits
            and building.TRIMMED not in part.attrs
            and not t.may_be_frozen(part)
        ):
            is_unused = t.has_word("last_hidden_state") and not t.has_word(*fact.attributes)
            if is_unused and t.is_in_sight(part) and t.trained_after(wrap, part):
                yield fault("GL806", "pooler", part.site, SOMETIMES, (wrap.site, WRAPPED))


def _clipped_shard(t: Training, wrap: Wrapped, module: Obj) -> Iterator[Fault]:
    for clip in t.history.between(Clipped, wrap.time, float("inf")):
        if clip.is_plain and not clip.is_elementwise and module in clip.modules and wrap.path <= clip.path:
            is_fallback = clip.path != wrap.path and t.mentions("clip_grad_norm_") > 1
            if not is_fallback:
                yield fault("GL808", "shard", clip.site, SOMETIMES, (wrap.site, "the model is sharded here"))


def _plain_backward(t: Training) -> Iterator[Fault]:
    for engine, module in t.history.targets(Engine):
        backward = t.trained_after(engine, module)
        is_prepared = any(each.kind == "accelerate" for each in t.on(Wrapped, module))
        is_needed = engine.setup.certainty is ALWAYS and (is_prepared or engine.setup.zero.stage == 0)
        if is_needed and backward and backward.by == "tensor" and engine.path <= backward.path:
            way = engine.site, "DeepSpeed takes the model here"
            yield fault("GL807", "accelerate" if is_prepared else "engine", backward.site, ALWAYS, way)
