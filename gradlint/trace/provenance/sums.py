"""The terms of a loss, followed along its linear spine: sums, scaling and reductions up to `backward`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import torch

from gradlint.core.events import CutKind
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import Operand, TensorTag, Term, union
from gradlint.trace.provenance.timeline import Timeline

MOST_TERMS = 64


class SumTracker:
    def __init__(self, reach: graph.LeafFinder, timeline: Timeline) -> None:
        self.reach, self.timeline = reach, timeline
        self.runs: Counter[Span | None] = Counter()

    def add(
        self, effect: str, operands: list[Operand], numbers: list[TensorTag], output: torch.Tensor
    ) -> TensorTag:
        """The terms of a sum, difference or stack that has a graph. `numbers` stand for its floats."""
        alive = [operand for operand in operands if operand.alive]
        dead = [*(operand.tag for operand in operands if not operand.alive), *numbers]
        dead = [tag for tag in dead if tag.nearest]
        is_scalar = all(operand.tensor.numel() == 1 for operand in operands)
        here = self.timeline.latest
        self.runs[here] += 1
        if here is None or not (is_scalar or dead or any(operand.tag.terms for operand in alive)):
            return TensorTag()
        terms = [term for operand in alive for term in operand.tag.terms or [self.whole(operand, here)]]
        if any(operand.tag.is_surrogate or _is_behind(operand, dead, effect) for operand in alive):
            return TensorTag(terms=merged(term for term in terms if term.leaves), is_surrogate=is_scalar)
        fed = union(operand.tag.floats for operand in alive)
        is_per_sample = output.dim() <= 1 + (effect == "stack")  # anything wider is a residual
        for tag in dead:
            # A constant made of what also feeds the live side belongs to it, as a teacher's entropy does.
            cuts = frozenset(cut for cut in tag.nearest if not (cut in tag.floats and cut in fed))
            if is_scalar and tag.witness is None:
                for cut in cuts:
                    cut.is_constant = True
            # A target or an old log-probability is subtracted too, but comes from a forward pass of its own.
            is_own = (
                bool(tag.stems) if effect == "subtract" else all(c.kind is not CutKind.GENERATE for c in cuts)
            )
            if cuts:
                is_proven = is_scalar or (is_per_sample and is_own)
                terms.append(Term(here, 0, cuts, is_proven, tag.witness, _side(tag, operands)))
        return TensorTag(terms=merged(terms))

    def whole(self, operand: Operand, otherwise: Span) -> Term:
        """A tensor that is no sum, as one term."""
        node = operand.node or graph.node_of(operand.tensor)
        leaves = self.reach.of_node(node) if node else self.reach.of(operand.tensor)
        return Term(self.timeline.made_at(node) or otherwise, leaves, operand.tag.used)


def merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """What a loop adds many times is one term."""
    found: dict[object, Term] = {}
    for term in terms:
        key = term.span, bool(term.leaves), term.cuts
        found[key] = term._replace(leaves=term.leaves | found[key].leaves) if key in found else term
    return tuple(found.values())[:MOST_TERMS]


def _side(tag: TensorTag, operands: list[Operand]) -> tuple[int, int] | None:
    return next(
        ((n, len(operands)) for n, each in enumerate(operands) if each.tag is tag and not each.alive), None
    )


def _is_behind(operand: Operand, dead: list[TensorTag], effect: str) -> bool:
    """Whether the live side is what was just cut, as in `soft + (hard - soft).detach()`, or holds what is
    taken away again, as in `loss + extra - extra.item()`."""
    node = (operand.node or graph.node_of(operand.tensor)) if dead else None
    if node is None:
        return False
    inside = graph.stems(node) if effect == "subtract" and node.name().startswith("Add") else ()
    return any(internals.number_of(node) in tag.stems or max(tag.stems, default=-1) in inside for tag in dead)
