"""GL401: a loop over `parameters()` uses a `.grad` that is None."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import UNSETTLED, Fault
from gradlint.checks.queries import grad_uses
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework
from gradlint.core.events import Step


@check("GL401", Need(Does.READ_GRAD), in_a_framework(Does.READ_GRAD), unless=ANYTHING)
def grad_of_frozen(t: Training) -> Iterator[Fault]:
    for use, also in t.once(grad_uses.gravest):
        if not grad_uses.is_cleared(use):
            way = [Step(use.freeze, "frozen here")] if use.freeze else []
            if not use.source.span().shares_a_row(use.site.span()):
                way.append(Step(use.source, "all parameters are taken here"))
            message = "possible" if use.freeze_certainty is UNSETTLED else "frozen"
            yield Fault(message, use.site, use.freeze_certainty, (*way, *also), mark=use)
