"""GL805: an unfreeze or the optimizer is on the wrong side of a wrap."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Trainable, Wrapped
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import holdings, wrappers
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check, in_a_framework


@check("GL805", in_a_framework(Does.DISTRIBUTE), unless=ANYTHING)
def wrong_side_of_wrap(t: Training) -> Iterator[Fault]:
    yield from (each for each in t.once(holdings.outdated) if each.message == "sharding")
    for wrap, module in wrappers.of_kind(t, "ddp"):
        yield from _unfrozen_later(t, wrap, module)


def _unfrozen_later(t: Training, wrap: Wrapped, module: Obj) -> Iterator[Fault]:
    for thaw, part in t.history.targets(Trainable):
        if thaw.value and thaw.time > wrap.time and module in t.above(part) and may(thaw, wrap):
            was_frozen = any(t.freeze(each, wrap) for each in structure.below(part))
            is_rewrapped = any(each.time > thaw.time for each in t.on(Wrapped, part))
            if was_frozen and not is_rewrapped and t.trained_after(thaw, part):
                yield fault("unfrozen", thaw.site, SOMETIMES, (wrap.site, wrappers.WRAPPED))
