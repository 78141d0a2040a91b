"""GL804: the training forward pass bypasses DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import (
    BackwardPass,
    Collective,
    Engine,
    Entered,
    Exposed,
    GradRead,
    GradUse,
    Stepped,
    Unwrapped,
    Wrapped,
    WrapperCalled,
    Written,
)
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import wrappers
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL804", unless=ANYTHING)
def ddp_bypassed(t: Training) -> Iterator[Fault]:
    if _may_average_by_hand(t) or _only_measures(t):
        return
    for wrap, module in wrappers.of_kind(t, "ddp"):
        yield from _bypassed(t, wrap, module)
    for wrap, module in wrappers.of_kind(t, "accelerate"):
        # It is not known which wrapper this is, and DeepSpeed's lets its attributes through.
        is_hidden = any(each.time > wrap.time for each in t.on(Exposed, module))
        is_hidden = is_hidden or bool(t.on(WrapperCalled, module))
        if t.on(Unwrapped, module) and not (is_hidden or t.on(Engine, module)):
            yield from _bypassed(t, wrap, module)


def _only_measures(t: Training) -> bool:
    """A script that makes its passes outside any loop, and never steps, times or tests them."""
    history = t.history
    return history.is_script and not (
        history.every(Stepped) or any(history.round_of(p.time) for p in t.passes)
    )


def _may_average_by_hand(t: Training) -> bool:
    """Most calls of `all_reduce` are for a metric."""
    history = t.history
    first = t.passes[0].time if t.passes else 0  # what comes before only sets the model up
    touches = (each for kind in (GradRead, GradUse, Written) for each in history.after(kind, first))
    touches_weights = any(touches) or history.hides(Does.READ_GRAD, first)
    sums = (each for each in history.every(Collective) if each.name == "all_reduce")
    return any(touches_weights or each.is_on_weights for each in sums)


def _bypassed(t: Training, wrap: Wrapped, module: Obj) -> Iterator[Fault]:
    for backward in t.passes:
        if _may_go_through_the_wrapper(t, wrap, module, backward):
            continue
        for node in reversed(t.attached(backward.loss)):
            is_inside = node.effect == "layer" and node.source and module in t.above(node.source)
            if (
                is_inside
                and node.time > wrap.time
                and may(wrap, node, backward)
                and not _follows_a_wrapped_call(t, module, node, backward)
                and t.held(module, t.consumers(backward)) >= Holds.SOME
            ):
                earlier = [each.site for each in t.on(Unwrapped, module) if each.time < node.time]
                unwraps = [(site, "it is unwrapped here") for site in earlier[-2:]]
                way = *unwraps, (wrap.site, wrappers.WRAPPED), (backward.site, backward.says)
                entries = [each.site for each in t.on(Entered, module) if each.time < node.time]
                yield fault("bypassed", entries[-1] if entries else node.site, SOMETIMES, *way)
                return


def _may_go_through_the_wrapper(t: Training, wrap: Wrapped, module: Obj, backward: BackwardPass) -> bool:
    """In this step. The last pass of an accumulation averages what the others have left."""
    steps = t.history.between(Stepped, backward.time, float("inf"))
    this = t.history.round_of(backward.time, *(each.time for each in steps[:1]))
    start, end = (this.loop.start, this.loop.end) if this and this.loop else (wrap.time, float("inf"))
    return any(start < each.time < end for each in (*t.on(WrapperCalled, module), *t.on(Exposed, module)))


def _follows_a_wrapped_call(t: Training, module: Obj, node: Node, backward: BackwardPass) -> bool:
    """In the same round, where the pass has an inner loop to itself."""
    this = t.history.round_of(node.time, backward.time)
    return this is not None and any(
        this.start < each.time < node.time for each in t.on(WrapperCalled, module)
    )
