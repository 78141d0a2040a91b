"""GL7xx: adapters that cannot learn."""

from collections.abc import Iterator, Sequence

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    AdapterAdded,
    AdapterChosen,
    BackwardPass,
    By,
    Escaped,
    Injected,
    Loaded,
    Trainable,
)
from gradlint.analysis.domain.values import Obj, Source
from gradlint.checks.queries.common import SOMETIMES, UNSETTLED, fault, faults, may, must, related
from gradlint.checks.queries.training import Training
from gradlint.core.catalog import rule
from gradlint.core.events import Event, Fault, Injection, Step
from gradlint.core.finding import Finding, Severity


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    bypassed = [
        (injection, target, target.bypassed_by)
        for injection in events
        if isinstance(injection, Injection)
        for target in injection.targets
        if target.bypassed_by
    ]
    for (injection, target, parent), _ in faults(
        bypassed, lambda f: f[1].site, lambda f: f[1].site, lambda _: 0
    ):
        alone = all(each.bypassed_by for each in injection.targets)
        steps = [
            Step(injection.site, "the adapters are injected here"),
            Step(parent, "this attention reads `out_proj.weight` and never calls `out_proj`"),
        ]
        finding = rule("GL701").finding(
            "target",
            target.site.span(),
            Severity.ERROR if alone else Severity.WARNING,
            related(steps),
            target=target.pattern,
            path=target.path,
            attention=target.path.rpartition(".")[0].rpartition(".")[2],
        )
        yield finding, injection


def review(t: Training) -> Iterator[Fault]:
    for added, model in t.history.targets(AdapterAdded):
        backward = t.trained_after(added, model)
        end = loop.end if backward and (loop := t.history.loop_of(backward.time)) else float("inf")
        changes = (
            *t.near(AdapterChosen, model),
            *(each for each in t.near(Escaped, model) if each.time < end),
        )
        if (
            backward
            and "active_adapters" not in model.attrs
            and all(each.time < added.time for each in changes)
        ):
            # Beside an adapter that trains, it may be a reference.
            has_another = any(
                each.by in (By.INJECTION, By.ADAPTER_LOAD) and not each.whole
                for each in t.on(Trainable, model)
            )
            is_forgotten = t.is_whole_program and t.mentions(str(added.name), in_part=True) == 1
            yield fault(
                "GL703",
                "inactive",
                added.site,
                UNSETTLED if has_another and not is_forgotten else SOMETIMES,
                (backward.site, backward.says),
            )
    for injected, model in t.history.targets(Injected):
        if t.trained_after(injected, model):
            yield from _frozen_by_injection(t, injected, model)
            yield from _frozen_again(t, injected, model)
    for backward in t.passes if t.history.every(AdapterChosen) else ():
        yield from _switched(t, backward)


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
                yield fault("GL704", "switch", last.site, SOMETIMES, *way, name=used.only)


def _frozen_again(t: Training, injected: Injected, model: Obj) -> Iterator[Fault]:
    """All of the model is frozen after it got its adapters, and only plain layers are unfrozen."""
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
    if (
        thaws
        and backward
        and t.is_whole_program
        and t.is_in_sight(model)
        and all(
            each.value and (part in plain.values() or not plain.keys().isdisjoint(each.named))
            for each, part in thaws
        )
        and not any(name in path for name in plain for path in injected.paths)
    ):
        way = (injected.site, "the adapters are added here"), (backward.site, backward.says)
        yield fault("GL704", "again", freeze.site, SOMETIMES, *way)


def _is_plain(module: Obj) -> bool:
    return module.source is Source.BUILT and module.type.startswith("torch.nn.")


def _frozen_by_injection(t: Training, injected: Injected, model: Obj) -> Iterator[Fault]:
    thaws = [each for each in t.near(Trainable, model) if each.by is By.USER and each.value is not False]
    if any(each.time > injected.time for each in thaws):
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
        yield fault(
            "GL704", "injection", injected.site, SOMETIMES, (last.site, "these were unfrozen before it")
        )
    for name, site in injected.heads[:1] if not t.near(Loaded, model) else ():
        yield fault(
            "GL705",
            "head",
            injected.config or injected.site,
            SOMETIMES,
            (site, "it is made here"),
            (injected.site, "and frozen here"),
            what=name,
        )
