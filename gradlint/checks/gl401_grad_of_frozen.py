"""GL401: a loop over `parameters()` uses a `.grad` that is None."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import GradUse
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.libraries import kinds
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault
from gradlint.checks.queries import grad_uses
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework
from gradlint.core.events import Step
from gradlint.syntax import outline, tree


@check("GL401", Need(Does.READ_GRAD), in_a_framework(Does.READ_GRAD))
def grad_of_frozen(t: Training) -> Iterator[Fault]:
    for use, also in t.once(grad_uses.gravest):
        if grad_uses.is_cleared(use):
            continue
        way = [Step(use.freeze, "frozen here")] if use.freeze else []
        if not use.source.span().shares_a_row(use.site.span()):
            way.append(Step(use.source, "all parameters are taken here"))
        found = Fault("frozen", use.site, use.freeze_certainty, (*way, *also), mark=use, unless=ANYTHING)
        yield _by_its_guards(t, use, found) if use.freeze_certainty is UNSETTLED else found


def _by_its_guards(t: Training, use: GradUse, found: Fault) -> Fault:
    """An optimizer may be given any model. Its own tests may show that it expects a `.grad` of None."""
    holder = t.history.instance
    if holder and kinds.is_optimizer(holder) and not use.is_selected:
        if use.is_misguarded:
            return replace(found, message="misguarded", certainty=SOMETIMES, unless=Does.NOTHING)
        if guard := next(_guards(structure.methods(holder)), None):
            way = Step(guard, "this loop skips them"), *found.way
            return replace(found, message="forgotten", certainty=SOMETIMES, way=way, unless=Does.NOTHING)
    return replace(found, message="possible")


def _guards(methods: list[tree.FunctionDef]) -> Iterator[tree.Node]:
    """The tests by which they skip a gradient that is None, unless one of them fills those in."""
    if any(f"grad{outline.SET}" in each.words for each in methods):
        return
    for node in tree.descend([each.body for each in methods if "grad" in each.words]):
        match node:
            case tree.If(test, [tree.Jump("continue")], []) if _is_for_none(test):
                yield test
            case tree.If(tree.Not(test), [_, *_], []) if _is_for_none(test):
                yield test


def _is_for_none(test: tree.Node) -> bool:
    match test:
        case tree.Compare("is", tree.Attribute(name="grad"), tree.Literal(None)):
            return True
    return False
