"""Keeps what the deep tier sees of each loss: its terms, and the cuts that flow into it."""

from __future__ import annotations

from collections import defaultdict

import torch

from gradlint.core.finding import Span
from gradlint.core.observation import LossTerm
from gradlint.trace.intercept import Call
from gradlint.trace.ledger import Pass
from gradlint.trace.run import Run, Watcher
from gradlint.trace.sums import merged
from gradlint.trace.tags import Term

FORCES = ("requires_grad=", "requires_grad_", "tensor", "detach")  # `Variable` counts as the last
MOST_SHOWN = 8


class LossKeeper(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._forced: tuple[int, Span] | None = None  # a leaf's bit, and where it was made to require grad

    def on_call(self, call: Call) -> None:
        if call.at and call.name in FORCES:
            leaf = call.operands[0].tensor if call.name == "requires_grad=" else call.result
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad and not self.ledger.entry(leaf).held:
                self._forced = self.ledger.bit(leaf), call.at

    def after_backward(self, roots: list[torch.Tensor], done: Pass, error: Exception | None) -> None:
        provenance = self.run.provenance
        for root in roots if self.run.is_deep else ():
            loss, operand = self.run.losses[done], provenance.operand(root)
            tag, whole = operand.tag, provenance.sums.whole(operand, done.span)
            terms = tag.terms or (whole if operand.alive else Term(whole.span, 0, tag.nearest),)
            loss.terms, loss.step = merged((*loss.terms, *terms)), self.run.trace.steps
            loss.cuts |= tag.used if done.reached else tag.used or set(provenance.escapes.latest)
            loss.floats |= tag.floats
            for term in terms:
                if term.witness is not None and len(loss.witnesses[term.span]) < 2:
                    loss.witnesses[term.span].add(term.witness)
            if self._forced and not done.reached and self._forced[0] == whole.leaves:
                loss.forced_at = self._forced[1]


def terms_of(run: Run) -> list[LossTerm]:
    """For the picture. A constant that is to blame for nothing is left out."""
    found: dict[tuple[Span, Span, Span | None], int] = defaultdict(int)
    for done, loss in run.losses.items():
        for term in loss.terms:
            if (cut := loss.blamed.get(term)) or term.leaves:
                found[done.span, term.span, cut] |= term.leaves
    shown = list(dict.fromkeys(backward for backward, _, _ in found))[:MOST_SHOWN]
    return [
        LossTerm(span, backward, (leaves & run.ledger.trainees).bit_count(), cut)
        for (backward, span, cut), leaves in found.items()
        if backward in shown
    ]
