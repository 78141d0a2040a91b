"""GL6xx: a graph is used after it was freed or overwritten, or is kept for too long."""

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import (
    Accumulated,
    Altered,
    BackwardPass,
    Called,
    Differentiation,
    Escaped,
    Futile,
    Returned,
    Stepped,
)
from gradlint.analysis.domain.values import Node
from gradlint.checks.queries import graph
from gradlint.checks.queries.common import ALWAYS, SOMETIMES, fault, may, must
from gradlint.checks.queries.training import Holds, Training
from gradlint.core import facts
from gradlint.core.events import Fault

MOST_EARLIER = 6  # backward passes that one is compared with


def review(t: Training) -> Iterator[Fault]:
    released = {mark.node for mark in t.history.every(Altered) if mark.how == "detach"}
    for number, backward in enumerate(t.passes):
        if not backward.is_partial and released.isdisjoint(t.attached(backward.loss)):
            earlier = reversed(t.passes[max(number - MOST_EARLIER, 0) : number])
            freed = (found for first in earlier for found in _freed(t, first, backward))
            yield from filter(None, [next(freed, None) or next(_stepped_since(t, backward), None)])
    yield from _overwritten(t)
    yield from _summed(t)


def _saves_tensors(t: Training, node: Node) -> bool:
    if graph.saves_output(node):
        return any(map(t.requires_grad, t.certain.shared(node)))
    return node.effect == "layer" and t.requires_grad(node)


def _freed(t: Training, first: BackwardPass, second: BackwardPass) -> Iterator[Fault]:
    # A conditional backward may run twice, unless it is the last of several that keep the graph.
    may_recur = (
        first.site is second.site and may(first, second) and not any(each.retains for each in t.passes)
    )
    if first.retains or not (must(first, second) or may_recur):
        return
    for node in t.certain.shared(first.loss, second.loss):
        if node.time < first.time and _saves_tensors(t, node):
            if _may_be_reset(t, node, second):
                return
            this = t.history.round_of(node.time, first.time)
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
                yield fault("GL602", "carried", node.site, ALWAYS, *hint, (second.site, second.says))
            else:
                way = (first.site, "this frees the graph"), (node.site, "both losses come from this call")
                yield fault(
                    "GL601", "loop" if first.site is second.site else "twice", second.site, ALWAYS, *way
                )


def _may_be_reset(t: Training, node: Node, backward: BackwardPass) -> bool:
    """A module may hold the state, and unknown code may have cleared it."""
    escapes = (each for source in t.sources(node) for each in t.near(Escaped, source))
    return any(node.time < each.time < backward.time for each in escapes)


def _stepped_since(t: Training, backward: BackwardPass) -> Iterator[Fault]:
    """A layer saves its weight if its input needs a gradient."""
    for node in t.certain.shared(backward.loss):
        if node.effect != "layer" or not node.source:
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
            if has_gradient and is_deep and t.requires_grad(node) and not _may_be_reset(t, node, backward):
                way = (node.site, "this call saved the old weights"), (backward.site, "and this needs them")
                yield fault("GL604", "stepped", step.site, ALWAYS, *way)


def _overwritten(t: Training) -> Iterator[Fault]:
    writes = [mark for mark in t.history.every(Altered) if mark.how == "write" and not mark.node.cut]
    savers: dict[Node, list[Node]] = {}
    for called in t.history.every(Called) if writes else ():
        if facts.has_trait(called.node.name, "saves-input") and len(called.node.inputs) == 1:
            savers.setdefault(called.node.inputs[0], []).append(called.node)
    for write in writes:
        if (paths.TRAINING, False) in write.path:
            continue
        node = write.node
        is_one_tensor = node.effect not in ("unknown", "given", "join", "layer") or facts.has_trait(
            node.name, "saves-input"
        )
        users = [
            each
            for each in savers.get(node, ())
            if is_one_tensor and each.time < write.time and must(each, write) and t.requires_grad(each)
        ]
        if graph.saves_output(node) and any(_is_trainable_part(t, each) for each in t.attached(node)):
            users.insert(0, node)
        for saver in users:
            later = (
                each
                for each in t.history.between(Differentiation, write.time, float("inf"))
                if may(each, write)
            )
            if end := next((each for each in later if saver in t.attached(each.loss)), None):
                if isinstance(end, Returned) and not end.is_hook:
                    continue
                says = (
                    "this saves its result for backward"
                    if saver is node
                    else "this layer saves it for backward"
                )
                is_sure = saver is node and not isinstance(end, Returned) and _saves_tensors(t, node)
                certainty = ALWAYS if is_sure else SOMETIMES
                yield fault("GL603", "overwritten", write.site, certainty, (saver.site, says))
                break


def _is_trainable_part(t: Training, node: Node) -> bool:
    """A layer or weight, or an attribute of a module that is called on tensors."""
    if node.source is None or node.effect in ("given", "leaf") or t.freeze(node.source, node):
        return False
    return node.effect != "unknown" or (bool(node.inputs) and any(o.is_module for o in node.source.owners))


def _summed(t: Training) -> Iterator[Fault]:
    for mark in t.history.every(Accumulated):
        this = t.history.round_of(mark.time)
        if not this or any(
            mark.node in t.attached(each.loss)
            for each in t.history.every(Differentiation)
            if not isinstance(each, Returned)
        ):
            continue
        for backward in t.history.between(BackwardPass, this.start, this.end):
            shared = t.certain.shared(mark.node, backward.loss)
            if may(backward, mark) and any(each.is_term and each.time in this for each in shared):
                yield fault("GL605", "summed", mark.site, SOMETIMES, (backward.site, backward.says))
