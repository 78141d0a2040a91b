"""A module that runs only while Lightning's `toggle_optimizer` has frozen it for another optimizer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain.marks import By, Differentiation, Trainable
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.core import facts


def frozen_at_every_call(t: Training) -> Iterator[Fault]:
    """Undoing a toggle before the backward pass is too late: autograd decides during the forward pass."""
    if not t.uses("undoes") or t.history.hides(Does.BACKWARD | Does.FREEZE):
        return
    toggled = {part: None for mark, part in t.history.targets(Trainable) if _is_a_toggle(mark)}
    nodes = [node for each in t.history.every(Differentiation) for node in t.attached(each.loss)]
    for module in toggled:
        uses = [node for node in nodes if _may_use(t, node, module)]
        toggles = [_toggle_at(t, module, node) for node in uses]
        steps = [
            step for each in t.optimizers if t.holds(each, module) is Holds.ALL for step in t.steps(each)
        ]
        if steps and toggles and toggles[-1] and all(toggles):
            way = (uses[-1].site, "it runs while it is frozen"), (steps[0].site, updates.STEPS)
            yield fault("part", toggles[-1].site, SOMETIMES, *way, what=t.name(module))


def in_its_own_words(found: Fault) -> Fault:
    """A toggle freezes only what the other optimizers hold, and is at fault only for lasting too long."""
    called = getattr(getattr(found.site, "function", None), "name", "")
    is_a_toggle = any(
        each.endswith(f".{called}") for fact in facts.with_effect("toggle") for each in fact.calls
    )
    return replace(found, message="toggle") if is_a_toggle else found


def _is_a_toggle(mark: Trainable) -> bool:
    return mark.by is By.LIBRARY and mark.value is False and mark.whole


def _may_use(t: Training, node: Node, module: Obj) -> bool:
    return node.source is not None and node.effect != "given" and t.overlap(node.source, module)


def _toggle_at(t: Training, module: Obj, now: Node) -> Trainable | None:
    earlier = (each for each in t.near(Trainable, module) if each.time < now.time)
    last = max(earlier, key=lambda each: each.time, default=None)
    return (
        last if last and _is_a_toggle(last) and last in t.on(Trainable, module) and must(last, now) else None
    )
