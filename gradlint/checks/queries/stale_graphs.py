"""Backward passes through a graph that an earlier pass has freed, or that a step has outdated."""

from collections.abc import Iterator
from itertools import chain, islice

from gradlint.analysis.domain.marks import Altered, BackwardPass, Futile, GradCall, Skipped, Stepped
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node
from gradlint.checks.faults import ALWAYS, UNSETTLED, Fault, fault
from gradlint.checks.queries import graph, updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.core import facts

MOST_EARLIER = 6  # backward passes that one is compared with


def with_message(t: Training, *messages: str) -> Iterator[Fault]:
    return (each for each in t.once(_review) if each.message in messages)


def _review(t: Training) -> Iterator[Fault]:
    released = {mark.node for mark in t.history.every(Altered) if mark.how == "detach"}
    for number, backward in enumerate(t.passes):
        if not backward.is_partial and released.isdisjoint(t.attached(backward.loss)):
            earlier = reversed(t.passes[max(number - MOST_EARLIER, 0) : number])
            freed = (found for first in earlier for found in _freed(t, first, backward))
            faults = chain(freed, _differentiated(t, backward), _stepped_since(t, backward))
            yield from islice(faults, 1)


def saves_tensors(t: Training, node: Node) -> bool:
    if graph.saves_output(node):
        return any(map(t.requires_grad, t.certain.shared(node)))
    return node.effect == "layer" and t.requires_grad(node)


def _freed(t: Training, first: BackwardPass, second: BackwardPass) -> Iterator[Fault]:
    # A conditional backward may run twice, unless it is the last of several that keep the graph.
    may_recur = (
        first.site is second.site and may(first, second) and not any(each.retains for each in t.passes)
    )
    tests = first.path - second.path
    is_regular = all(updates.is_periodic(claim) for claim, _ in tests) and not updates.counts_batches(
        second.path - first.path
    )
    if first.retains or not (must(first, second) or may_recur or is_regular):
        return
    for node in t.certain.shared(first.loss, second.loss):
        if node.time < first.time and saves_tensors(t, node) and not _may_have_been_off(t, node):
            if _may_be_reset(t, node, second) or _may_cut(t, node) or _may_have_separate_parts(t, node):
                return
            this = t.history.round_of(node.time, first.time)
            certainty = UNSETTLED if graph.is_an_unknown_method(node) else ALWAYS
            if (
                first.site is second.site
                and this
                and this.loop
                and second.time not in this
                and second.time in this.loop
            ):
                futile = [m for m in t.history.between(Futile, node.time, second.time) if m.how == "detach"]
                hint = [
                    (each.site, "this returns a detached tensor, which is thrown away") for each in futile[:1]
                ]
                yield fault("carried", node.site, certainty, *hint, (second.site, second.says))
            else:
                way = (first.site, "this frees the graph"), (node.site, "both losses come from this call")
                yield fault("loop" if first.site is second.site else "twice", second.site, certainty, *way)


def _differentiated(t: Training, backward: BackwardPass) -> Iterator[Fault]:
    """`autograd.grad` frees only the way to its inputs, but every such way begins at its output."""
    for call in islice(t.history.before(GradCall, backward.time), MOST_EARLIER):
        node = call.loss
        while node and not node.cut and node.effect in facts.LINEAR and len(node.inputs) == 1:
            node = node.inputs[0]
        if node and not call.retains and must(call, backward) and node in t.certain.shared(backward.loss):
            is_a_loss = node.effect == "loss" and all(each.site is not node.site for each in node.inputs)
            if is_a_loss or saves_tensors(t, node):
                way = (call.site, "this frees the graph"), (node.site, "both losses come from this call")
                yield fault("twice", backward.site, ALWAYS, *way)


def _may_be_reset(t: Training, node: Node, backward: BackwardPass) -> bool:
    """A module may hold the state, and unknown code may have cleared it."""
    escapes = (each for source in t.sources(node) for each in t.near(t.exposure, source))
    return any(node.time < each.time < backward.time for each in escapes)


def _may_have_been_off(t: Training, node: Node) -> bool:
    """A function that goes on to switch gradients on expects a caller to have switched them off."""
    switches = (each for each in t.history.every(Futile) if each.how == "enabled")
    first = next(switches, None)
    return not t.history.is_script and first is not None and node.time < first.time


def _may_have_separate_parts(t: Training, call: Node) -> bool:
    """Whether it runs an unknown model whose parts, such as an actor and a critic, have an optimizer each."""
    model = call.source
    if not model or model.type or model.cls:
        return False
    return sum(t.holds(each, model) is Holds.SOME for each in t.optimizers) > 1


def _may_cut(t: Training, call: Node) -> bool:
    """Whether it is a `forward` that was not followed, and whose results may have graphs of their own."""
    return any(each.site is call.site and Does.CUT in each.may_do for each in t.history.every(Skipped))


def _stepped_since(t: Training, backward: BackwardPass) -> Iterator[Fault]:
    """A layer saves its weight if its input needs a gradient."""
    for node in t.certain.shared(backward.loss):
        if node.effect != "layer" or not node.source or _may_have_been_off(t, node):
            continue
        for step in t.history.between(Stepped, node.time, backward.time):
            if (
                step.optimizer.cls
                or t.holds(step.optimizer, node.source) < Holds.ALL
                or not must(step, backward)
            ):
                continue
            has_gradient = any(
                t.reaches(each, node.source) for each in t.history.between(BackwardPass, node.time, step.time)
            )
            is_deep = not node.name.startswith("torch.nn.") or any(
                t.requires_grad(each) for earlier in node.inputs for each in t.certain.shared(earlier)
            )
            is_deep = is_deep or _feeds_its_next_call(t, node, backward)
            if has_gradient and is_deep and t.requires_grad(node) and not _may_be_reset(t, node, backward):
                way = (node.site, "this call saved the old weights"), (backward.site, "and this needs them")
                yield fault("stepped", step.site, ALWAYS, *way)


def _feeds_its_next_call(t: Training, node: Node, backward: BackwardPass) -> bool:
    """From the second step on, the input of such a recurrent layer needs a gradient."""
    later = (
        each for each in t.certain.shared(backward.loss) if each.site is node.site and each.time > node.time
    )
    return any(node in t.certain.shared(each) for each in later)
