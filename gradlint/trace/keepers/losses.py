"""Keeps what the deep tier sees of each loss: its terms, and the cuts that flow into it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from operator import or_

import torch

from gradlint.core.finding import Span
from gradlint.core.observation import LossTerm
from gradlint.trace.lines.operands import operand_of
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.summands import summands
from gradlint.trace.provenance.sums import merged
from gradlint.trace.provenance.tags import LossRecord, Term, TorchCall
from gradlint.trace.records.ledger import BackwardRecord
from gradlint.trace.run import Run, Watcher

FORCES = ("requires_grad=", "requires_grad_", "tensor", "detach")  # `Variable` counts as the last
MOST_SHOWN = 8


class LossWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._forced: tuple[int, Span] | None = None  # a leaf's bit, and where it was made to require grad

    def on_call(self, call: TorchCall) -> None:
        if call.at and call.name in FORCES:
            leaf = call.operands[0].tensor if call.name == "requires_grad=" else call.result
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad and not self.ledger.entry(leaf).held:
                self._forced = self.ledger.bit(leaf), call.at

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        for each in self.run.compiled_graphs if done.reached else ():
            if each.leaves & (done.reached or 0):
                loss = self.run.losses[done]
                loss.cuts, loss.terms = loss.cuts | each.cuts, merged((*loss.terms, *each.dead))
        if not self.run.is_deep:
            return
        provenance = self.run.provenance
        for root in roots:
            loss, operand = self.run.losses[done], provenance.operand(root)
            tag, whole = operand.tag, provenance.sums.whole(operand, done.span)
            terms = tag.terms or (whole if operand.alive else Term(whole.span, 0, tag.nearest),)
            loss.terms, loss.step = merged((*loss.terms, *terms)), self.run.steps
            loss.cuts |= tag.used if done.reached else tag.used or set(provenance.escapes.latest)
            loss.floats |= tag.floats
            for term in terms:
                if not term.leaves:
                    loss.since.setdefault((term.span, term.cuts), self.run.when)
                if term.witness is not None and len(loss.witnesses[term.span]) < 2:
                    loss.witnesses[term.span].add(term.witness)
            self._note_constants(loss)
            if self._forced and not done.reached and self._forced[0] == whole.leaves:
                loss.forced_at = self._forced[1]
            if operand.alive and (node := graph.node_of(root)):
                self._count_terms(loss, summands((node, root.output_nr)), done.span)

    def _note_constants(self, loss: LossRecord) -> None:
        for term in (each for each in loss.terms if not each.leaves):
            runs, work = self.run.provenance.sums.runs[term.span], sum(cut.work for cut in term.cuts)
            earlier_runs, earlier_work = loss.last_seen.get(term, (runs, work))
            loss.last_seen[term] = runs, work
            if runs > earlier_runs and work == earlier_work:
                loss.constants.add(term)

    def _count_terms(self, loss: LossRecord, nodes: Iterable[graph.Node], otherwise: Span) -> None:
        """A loop or a helper makes many terms at one place."""
        by_place = defaultdict(list)
        for node in nodes:
            if leaves := self.run.provenance.reach.of_node(node):
                by_place[self.run.timeline.made_at(node) or otherwise].append(leaves)
        for span, terms in by_place.items():
            count, leaves = loss.live.get(span, (0, 0))
            loss.live[span] = max(count, len(terms)), reduce(or_, terms, leaves)


def terms_of(run: Run) -> list[LossTerm]:
    """For the picture."""
    found: dict[tuple[Span, Span, Span | None], tuple[int, int]] = {}
    trainees = run.ledger.trainees
    for done, loss in run.losses.items():
        terms: list[tuple[Span, Span | None, int, int]] = [
            (span, None, count, leaves)
            for span, (count, leaves) in loss.live.items()
            if all(leaves & trainees & ~dead.leaves for dead in loss.blamed)  # a dead one may have a graph
        ]
        terms += [(_own_text(run, term, cut), cut, 1, term.leaves) for term, cut in loss.blamed.items()]
        for span, cut, count, leaves in terms:
            most, reached = found.get((done.span, span, cut), (0, 0))
            found[done.span, span, cut] = max(count, most), leaves | reached
    shown = list(dict.fromkeys(backward for backward, _, _ in found))[:MOST_SHOWN]
    proven = [
        LossTerm(span, backward, (leaves & trainees).bit_count(), cut, count)
        for (backward, span, cut), (count, leaves) in found.items()
        if backward in shown
    ]
    return proven + [
        LossTerm(_own_text(run, term, cut.span), done.span, 0, cut.span, is_proven=False)
        for done, loss in run.losses.items()
        for term in loss.terms
        if done.span in shown and term.proven and term.span not in {each.span for each in loss.blamed}
        for cut in term.cuts
    ]


def _own_text(run: Run, term: Term, cut: Span) -> Span:
    """A term with no graph is known only by the sum that it was added to."""
    return term.span if term.leaves else operand_of(run.frames, term.span, term.side, cut)
