"""GL504: an optimizer never steps."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import BackwardPass, GradRead, Written, Zeroed
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries.training import Holds, Training
from gradlint.checks.registry import check


@check("GL504")
def missing_step(t: Training) -> Iterator[Fault]:
    stepped = [each for each in t.optimizers if t.steps(each)]
    if not t.is_whole_program or not all(map(t.settings, stepped)):
        return
    for optimizer in t.optimizers:
        if optimizer in stepped or t.on(t.exposure, optimizer) or not (settings := t.settings(optimizer)):
            continue
        zeroes = [each for each in t.history.every(Zeroed) if t.clears(each, optimizer)]
        for zero in zeroes:
            this = t.history.round_of(zero.time)
            for backward in t.history.between(BackwardPass, this.start, this.end) if this else ():
                trained = [
                    each for each in t.sources(backward.loss) if t.holds(optimizer, each) >= Holds.SOME
                ]
                is_updated = any(
                    t.held(each, stepped)
                    or t.near(GradRead, each)
                    or (t.near(Written, each) and not t.is_fresh(each))
                    for each in trained
                )
                if trained and not is_updated and not t.reads_tensor_gradients:
                    way = (backward.site, backward.says), (zero.site, zero.says)
                    yield fault("missing", settings[0].site, SOMETIMES, *way)
                    break
