"""A new layer that reaches its module's output only through a cut that is seldom meant as one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Called, Forwarded, Scored
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import Node, Obj, Tensor
from gradlint.analysis.libraries import signs
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, updates
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.training import Training
from gradlint.core import facts
from gradlint.core.events import CutKind

SLIPS = (*signs.SELDOM_MEANT, "tensor")


def of(t: Training, forward: Forwarded, module: Obj) -> Iterator[tuple[CutKind, Fault]]:
    kept = [each.node for each in flattened(module.attrs.values()) if isinstance(each, (Tensor, Obj))]
    attached = graph.attached(*forward.outputs, *kept)
    if t.history.every(Scored) or not any(map(t.requires_grad, attached)):
        return  # a sample is scored, or nothing of the module trains by its output
    reached = [
        n.source for n in attached if n.source and (n.effect != "given" or module in t.above(n.source))
    ]
    blamed = set()
    for cut in graph.predictions(*forward.outputs):
        if not (cut.cut and cut.time > forward.began and _is_a_slip(cut) and must(cut, forward)):
            continue
        if cut.cut.site in blamed:
            continue
        lost = (each.source for each in graph.attached(*_before(cut)) if t.requires_grad(each))
        for name, part in _parts_with(t, module, lost):
            is_reached = any(t.overlap(each, part) for each in reached)
            if not (is_reached or _may_be_used_elsewhere(t, forward, part, name)):
                way = (cut.cut.site, cut.cut.says), (part.site, "it starts from random weights")
                yield cut.cut.kind, fault("starved", cut.site, SOMETIMES, *way, what=f"`{name}`")
                blamed.add(cut.cut.site)
                break


def drawn_codes(t: Training, forward: Forwarded, module: Obj) -> Iterator[tuple[CutKind, Fault]]:
    """One part predicts a distribution, and another decodes a draw from it, as in a VAE.

    The module can learn from such a draw only by scoring it, and none of its methods does.
    """
    if t.history.every(Scored) or any(each.has(facts.words("score")) for each in structure.methods(module)):
        return
    decoders = [each for each in graph.attached(*forward.outputs) if t.requires_grad(each)]
    for draw in graph.boundary(*decoders):
        if not (draw.cut and draw.cut.kind is CutKind.SAMPLE and draw.name == "sample"):
            continue
        encoders = {each.source for each in graph.attached(*draw.inputs) if t.requires_grad(each)}
        readers = {each.source for each in decoders if draw in graph.boundary(each)}
        is_returned = any(each.source in encoders for each in decoders)  # for the divergence from a prior
        if draw.time > forward.began and must(draw, forward) and is_returned and encoders.isdisjoint(readers):
            yield CutKind.SAMPLE, fault("unscored", draw.site, SOMETIMES)


def _is_a_slip(cut: Node) -> bool:
    """With gradients off it is one to go on computing with a result that has just been given a graph."""
    kind = cut.cut.kind if cut.cut else None
    if kind is CutKind.NO_GRAD:
        return cut.effect not in ("unknown", "loss")
    return kind in (CutKind.DETACH, CutKind.SAMPLE) and cut.name in SLIPS


def _before(cut: Node) -> tuple[Node, ...]:
    """Its inputs, past the `detach` without which `numpy` would raise."""
    inputs = cut.inputs
    while cut.name == "numpy" and len(inputs) == 1 and inputs[0].name in ("detach", "cpu", "float", "to"):
        inputs = inputs[0].inputs
    return inputs


def _parts_with(t: Training, module: Obj, layers: Iterable[Obj | None]) -> Iterator[tuple[str, Obj]]:
    holders = {holder for each in layers if each for holder in t.above(each)}
    return ((name, part) for name, part in structure.children(module) if part in holders)


def _may_be_used_elsewhere(t: Training, forward: Forwarded, part: Obj, name: str) -> bool:
    """By a call whose result goes another way, or by a method that has not run."""
    behind = set(graph.behind(*forward.outputs))
    if any(each.node not in behind for each in t.near(Called, part)):
        return True
    names = frozenset({name, "forward", *(each.name for each in t.history.visits)} - {"__init__"})
    return any(method.has(names) for method, _ in updates.methods_not_run(t))
