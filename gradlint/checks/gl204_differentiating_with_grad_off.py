"""GL204: `autograd.grad` or `retain_grad` runs where no graph was recorded."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Altered, GradCall
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import UNSETTLED, Fault, fault
from gradlint.checks.queries.moments import is_after_a_test_for_a_graph
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core.events import CutKind


@check("GL204", Need(Does.READ_GRAD, Does.GRAD_MODE))
def differentiating_with_grad_off(t: Training) -> Iterator[Fault]:
    calls = [(m, m.loss, "grad") for m in t.history.every(GradCall) if m.loss and m.loss.effect != "unknown"]
    retains = [(mark, mark.node, "retain") for mark in t.history.every(Altered) if mark.how == "retain"]
    for mark, node, message in (*calls, *retains):
        if node.cut and node.cut.kind is CutKind.NO_GRAD and not is_after_a_test_for_a_graph(mark):
            way = (node.cut.site, node.cut.says), (node.site, "so this records no graph")
            # Code that also evaluates skips its backward pass then, and may skip this with it.
            backward = t.next_backward(mark) if message == "retain" else None
            is_shared = backward and backward.off is node.cut
            yield fault(message, mark.site, UNSETTLED if is_shared else node.cut.certainty, *way)
