"""GL704: a later call freezes what was meant to train."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import AdapterChosen, BackwardPass, By, Injected, Loaded, Trainable
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj, Source
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import holdings, injections, switches, toggles
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework
from gradlint.core import facts


@check(
    "GL704",
    in_a_framework(Does.ADAPT),
    Need(Does.FREEZE, Does.OPTIMIZE),
    Need(Does.OPTIMIZE, Does.FREEZE),
    unless=ANYTHING,
)
def frozen_by_library_call(t: Training) -> Iterator[Fault]:
    yield from map(toggles.in_its_own_words, holdings.frozen_by(t, By.LIBRARY))
    yield from toggles.frozen_at_every_call(t)
    for injected, model in injections.trained(t):
        yield from _frozen_by_injection(t, injected, model)
        yield from _frozen_again(t, injected, model)
    if t.history.every(AdapterChosen):
        for backward in t.passes:
            yield from _switched(t, backward)


def _frozen_by_injection(t: Training, injected: Injected, model: Obj) -> Iterator[Fault]:
    thaws = injections.thaws(t, model)
    if any(each.time > injected.time and may(each, injected) for each in thaws):
        return
    whole = {each for each in t.on(Trainable, model) if each.whole}
    parts = [each for each in thaws if each.value and each not in whole and may(each, injected)]
    is_own = [each for each, part in t.history.targets(Trainable) if model in t.above(part)]
    last = next((each for each in reversed(parts) if each in is_own), None)
    if (
        last
        and not injected.saves_more
        and all(each.time < last.time for each in whole if each.time < injected.time)
    ):
        yield fault("injection", injected.site, SOMETIMES, (last.site, "these were unfrozen before it"))
    elif not injected.saves_more and (switch := switches.overruled(t, injected, model)):
        yield fault("setting", injected.site, SOMETIMES, (switch.site, "the setting is applied here"))


def _frozen_again(t: Training, injected: Injected, model: Obj) -> Iterator[Fault]:
    """All of the model is frozen after it got its adapters, and at most plain layers are unfrozen."""
    freezes = [
        each for each in t.on(Trainable, model) if each.by is By.USER and each.value is False and each.whole
    ]
    if not freezes or (freeze := freezes[-1]).time < injected.time or not may(freeze, injected):
        return
    plain = {
        name: part
        for name, part in structure.children(model)
        if part.is_module and all(map(_is_plain, structure.below(part)))
    }
    thaws = [
        (each, part)
        for each, part in t.history.targets(Trainable)
        if each.time > freeze.time and t.overlap(part, model)
    ]
    backward = t.trained_after(freeze, model)
    # With no thaw at all, the adapters may be loaded, and kept as they are below other layers that train.
    is_sure = must(freeze, injected) and not t.near(Loaded, model) and not any(holdings.frozen_by(t, By.USER))
    if (
        (thaws or is_sure)
        and backward
        and t.is_whole_program
        and t.is_in_sight(model)
        and all(
            each.value
            and (
                part in plain.values()
                or not plain.keys().isdisjoint(each.named)
                or (_is_an_end(part) and must(freeze, injected))
            )
            for each, part in thaws
        )
        and not any(name in path for name in plain for path in injected.paths)
    ):
        way = (injected.site, "the adapters are added here"), (backward.site, backward.says)
        yield fault("again", freeze.site, SOMETIMES, *way)


def _is_plain(module: Obj) -> bool:
    return module.source is Source.BUILT and module.type.startswith("torch.nn.")


def _is_an_end(part: Obj) -> bool:
    """The embeddings or the output layer of a language model."""
    return part.label.removeprefix("()") in facts.words("token-embeddings", "token-head")


def _switched(t: Training, backward: BackwardPass) -> Iterator[Fault]:
    """A forward pass runs with one adapter, and another is the only trainable one at its backward."""
    for node in t.attached(backward.loss):
        chosen = t.on(AdapterChosen, node.source) if node.source and node.effect == "layer" else []
        chosen = sorted((each for each in chosen if each.time < backward.time), key=lambda each: each.time)
        used = next((each for each in reversed(chosen) if each.time < node.time), None)
        if node.source and used and used.only and (last := chosen[-1]).only not in (None, used.only):
            thaws = (each for each in t.near(Trainable, node.source) if each.site is not last.site)
            is_thawed = any(last.time < each.time < backward.time for each in thaws)
            if must(used, node) and must(last, node, backward) and not is_thawed:
                way = (node.site, "it is used here"), (backward.site, backward.says)
                yield fault("switch", last.site, SOMETIMES, *way, name=used.only)
