"""A part that the script unfreezes, though its `forward` always runs with gradients off."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import By, Trainable
from gradlint.analysis.domain.values import Source
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import unseen_parts
from gradlint.checks.queries.training import Training
from gradlint.core import facts
from gradlint.syntax import tree


def under_no_grad(t: Training) -> Iterator[Fault]:
    """Where the model's make is in sight, the graph shows this."""
    thaws = {
        part.label: mark
        for mark, part in t.history.targets(Trainable)
        if mark.by is By.USER and mark.value and part.label.removeprefix("()").isidentifier()
        if (model := structure.lineage(part)[0]).source is Source.COMPUTED and t.trained_after(mark, model)
    }
    for label, thaw in thaws.items():
        for cls in dict.fromkeys(unseen_parts.classes(t, label)):
            if switch := _switches_off(cls):
                yield fault("unfrozen", switch, SOMETIMES, (thaw.site, "it is unfrozen here"), name=cls.name)


def _switches_off(cls: tree.ClassDef) -> tree.Node | None:
    """What covers all of its `forward`. A switch with an argument may leave gradients on."""
    forwards = (each for each in unseen_parts.methods_of(cls) if each.name == "forward")
    for forward in (each for each in forwards if not each.has(facts.words("grad-on"))):
        working = [each for each in forward.body if any(isinstance(n, tree.Call) for n in tree.descend(each))]
        blocks = [each.manager for each in working if isinstance(each, tree.With) and len(working) == 1]
        for switch in (*forward.decorators, *blocks):
            match switch:
                case tree.Call(tree.Attribute(_, name) | tree.Name(name), [], []) | tree.Attribute(_, name):
                    if name in facts.words("grad-off"):
                        return switch
    return None
