"""GL4xx: `.grad` is used where it is None."""

from collections.abc import Iterator, Sequence

from gradlint.analysis.domain.marks import (
    Altered,
    Asserted,
    Differentiation,
    Escaped,
    GradRead,
    InputsAttached,
    Stepped,
    Wrapped,
    Zeroed,
)
from gradlint.analysis.domain.values import Node, Obj
from gradlint.analysis.libraries import gradients
from gradlint.checks.queries import graph
from gradlint.checks.queries.common import ALWAYS, SEVERITIES, SOMETIMES, fault, faults, may, must, related
from gradlint.checks.queries.training import Holds, Training
from gradlint.core import facts
from gradlint.core.catalog import rule
from gradlint.core.events import Certainty, CutKind, Event, Fault, GradUse, Step
from gradlint.core.finding import Finding, Severity

MAKES_LEAVES = ("requires_grad", "requires_grad_", "Parameter")


def check(events: Sequence[Event]) -> Iterator[tuple[Finding, Event]]:
    uses = [event for event in events if isinstance(event, GradUse) and _severity(event)]
    for use, others in faults(uses, lambda use: use.source, lambda use: use.site, _rank):
        also = [Step(site, "and used here") for site in others[:1]]
        if not use.read.span().shares_a_row(use.site.span()):
            also.insert(0, Step(use.read, "it is read here"))
        if _is_cleared(use):
            code, message = "GL402", "silent" if use.bears_none else "crash"
            steps = [*use.cleared_by[:3], *also]
        else:
            code, message = "GL401", "possible" if _severity(use) is Severity.POSSIBLE else "frozen"
            freeze = [Step(use.freeze, "frozen here")] if use.freeze else []
            elsewhere = not use.source.span().shares_a_row(use.site.span())
            steps = [
                *freeze,
                *([Step(use.source, "all parameters are taken here")] if elsewhere else []),
                *also,
            ]
        yield rule(code).finding(message, use.site.span(), _severity(use), related(steps)), use


def _is_cleared(use: GradUse) -> bool:
    return use.cleared_certainty is not Certainty.UNSETTLED


def _severity(use: GradUse) -> Severity | None:
    if _is_cleared(use):
        return Severity.WARNING if use.bears_none else SEVERITIES[use.cleared_certainty]
    if use.in_loop and not (use.bears_none or use.trainable):
        return SEVERITIES[use.freeze_certainty]
    return None


def _rank(use: GradUse) -> int:
    """Under DeepSpeed no `.grad` is there, frozen or not, so that cause goes first."""
    return (_severity(use) or Severity.NOTE).rank + (0 if _is_cleared(use) else len(Severity))


def review(t: Training) -> Iterator[Fault]:
    reads = t.history.every(GradRead)
    tested = {read.node for read in reads if read.result and gradients.TESTED in read.result.attrs}
    for read in (each for each in reads if each.node not in tested):
        if read.node:
            yield from _not_a_leaf(t, read, read.node)
        elif read.is_constant and _has_no_leaves(t):
            yield fault("GL403", "constant", read.site, ALWAYS)
    for read, module in t.history.targets(GradRead):
        if not read.is_shown and t.history.is_complete:
            yield from _out_of_time(t, read, module)
        for wrap in t.on(Wrapped, module) if read.is_named and not t.has_word(*facts.words("summon")) else ():
            if (
                wrap.kind == "fsdp"
                and not wrap.keeps_parameters
                and wrap.time < read.time
                and may(wrap, read)
            ):
                yield fault(
                    "GL405", "flattened", read.site, SOMETIMES, (wrap.site, "the model is sharded here")
                )


def _not_a_leaf(t: Training, read: GradRead, node: Node) -> Iterator[Fault]:
    if node.effect == "leaf" and node.inputs:
        yield from _still_a_result(t, read, node.inputs[0])
    if node.effect in ("leaf", "weight", "given", "unknown", "join") or t.history.every(InputsAttached):
        return
    is_kept = any(each.how in ("retain", "leaf") and each.node is node for each in t.history.every(Altered))
    is_set = any(each.subject is None for each in t.history.between(Zeroed, node.time, read.time))
    origin = next((each for each in graph.behind(node) if each.effect in ("leaf", "layer", "weight")), None)
    if origin and not (is_kept or is_set):
        may_be_same = all(each.effect == "convert" for each in graph.behind(node) if each.time > origin.time)
        way = (
            (node.site, "it is computed here"),
            (origin.site if origin.effect == "leaf" else None, "from this leaf"),
        )
        if node.cut and node.cut.kind is CutKind.DETACH:
            yield fault("GL403", "detached", read.site, ALWAYS, (node.site, "it is detached here"))
        elif not (may_be_same and origin.effect == "weight"):
            yield fault("GL403", "non-leaf", read.site, SOMETIMES if may_be_same else ALWAYS, *way)


def _still_a_result(t: Training, read: GradRead, node: Node) -> Iterator[Fault]:
    """`requires_grad_()` does nothing to a tensor that has a graph already."""
    is_changed = any(each.how in ("retain", "detach") for each in t.history.every(Altered))
    if node.effect not in (*facts.SUMS, "scale", "compute") or is_changed or t.history.every(InputsAttached):
        return
    if any(map(t.requires_grad, t.certain.shared(node))):
        yield fault("GL403", "non-leaf", read.site, ALWAYS, (node.site, "it is computed here"))


def _has_no_leaves(t: Training) -> bool:
    """Whether only layers' weights can have a `.grad`, under whatever name a tensor is changed."""
    is_set_by_hand = any(each.subject is None for each in t.history.every(Zeroed))
    return t.is_whole_program and bool(t.passes) and not (t.has_word(*MAKES_LEAVES) or is_set_by_hand)


def _out_of_time(t: Training, read: GradRead, module: Obj) -> Iterator[Fault]:
    last = next((each for each in reversed(t.passes) if each.time < read.time and may(each, read)), None)
    zeroes = t.history.between(Zeroed, last.time if last else 0, read.time)
    if any(each.subject is None for each in zeroes):
        return
    for zero in zeroes:
        subject = zero.subject
        assert subject
        is_trainers = not subject.type and t.holds(subject, module) is Holds.SOME
        covers = subject in t.above(module) or t.holds(subject, module) is Holds.ALL or is_trainers
        is_hidden = any(zero.time < each.time < read.time for each in t.near(Escaped, module))
        is_computed = t.history.between(Differentiation, zero.time, read.time)
        if zero.keeps_tensors and last and _expects_zeros(t, read):
            return
        if covers and must(zero, read) and not (is_hidden or is_computed) and t.passes:
            yield fault("GL404", "cleared", read.site, SOMETIMES, (zero.site, zero.says))
            return
    first = t.trained_after(read, module)
    if first and not last and t.is_whole_program and t.is_in_sight(module) and must(read, first):
        yield fault("GL404", "early", read.site, SOMETIMES, (first.site, "the first backward is here"))


def _expects_zeros(t: Training, read: GradRead) -> bool:
    """Whether the zeros are checked, or filled by hand for a step, before the next backward pass."""
    until = next((each.time for each in t.passes if each.time > read.time), float("inf"))
    uses = (each for kind in (Asserted, Stepped) for each in t.history.between(kind, read.time, until))
    return any(may(each, read) for each in uses)
