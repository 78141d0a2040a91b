"""GL402: `.grad` is used after DeepSpeed has cleared it."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import Fault
from gradlint.checks.queries import grad_uses
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check("GL402", Need(Does.READ_GRAD), in_a_framework(Does.READ_GRAD), unless=ANYTHING)
def grad_under_deepspeed(t: Training) -> Iterator[Fault]:
    for use, also in t.once(grad_uses.gravest):
        if grad_uses.is_cleared(use) and (certainty := grad_uses.certainty(use)):
            message = "silent" if use.bears_none else "crash"
            yield Fault(message, use.site, certainty, (*use.cleared_by[:3], *also), mark=use)
