"""GL804: the training forward pass bypasses DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import (
    Collective,
    Engine,
    Entered,
    Exposed,
    Unwrapped,
    Wrapped,
    WrapperCalled,
)
from gradlint.analysis.domain.summary import ANYTHING
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import wrappers
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Holds, Training
from gradlint.checks.registry import check


@check("GL804", unless=ANYTHING)
def ddp_bypassed(t: Training) -> Iterator[Fault]:
    for wrap, module in wrappers.of_kind(t, "ddp"):
        yield from _bypassed(t, wrap, module)
    for wrap, module in wrappers.of_kind(t, "accelerate"):
        if t.on(Unwrapped, module) and not t.on(Engine, module):
            yield from _bypassed(t, wrap, module)


def _bypassed(t: Training, wrap: Wrapped, module: Obj) -> Iterator[Fault]:
    is_hidden = any(mark.time > wrap.time for mark in t.on(Exposed, module))
    if (
        is_hidden
        or t.on(WrapperCalled, module)
        or any(each.name == "all_reduce" for each in t.history.every(Collective))
    ):
        return
    for backward in t.passes:
        for node in reversed(t.attached(backward.loss)):
            is_inside = node.effect == "layer" and node.source and module in t.above(node.source)
            if (
                is_inside
                and node.time > wrap.time
                and may(wrap, node, backward)
                and t.held(module, t.consumers(backward)) >= Holds.SOME
            ):
                earlier = [each.site for each in t.on(Unwrapped, module) if each.time < node.time]
                unwraps = [(site, "it is unwrapped here") for site in earlier[-2:]]
                way = *unwraps, (wrap.site, wrappers.WRAPPED), (backward.site, backward.says)
                entries = [each.site for each in t.on(Entered, module) if each.time < node.time]
                yield fault("bypassed", entries[-1] if entries else node.site, SOMETIMES, *way)
                return
