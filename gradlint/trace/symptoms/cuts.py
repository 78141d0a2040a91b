"""Cuts that matter: before a loss with no graph, before a dead term, or behind which a parameter starves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from gradlint.core import facts
from gradlint.core.catalog import CUT_CODES
from gradlint.core.events import CutKind
from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.provenance.tags import LossRecord, Term, TracedCut
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, bits_of
from gradlint.trace.records.log import BACKWARD, SWITCHED_OFF, diagnosis, named, part
from gradlint.trace.run import DEEP_STEPS, Watcher

FORCED = "this hides the error, and trains nothing"
STOP_GRADIENTS = (CutKind.DETACH, CutKind.NO_GRAD, CutKind.INFERENCE_CALL)  # how teachers are run


class CutWatcher(Watcher):
    _eval_was_chosen = False  # and not just left on by loading a model

    def before_mode(self, module: torch.nn.Module, trains: bool) -> None:
        if not (trains or self._eval_was_chosen) and (origin := self.run.frames.origin()):
            self._eval_was_chosen = "from_pretrained" not in origin.calls

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        if len(roots) != 1 or (roots[0].requires_grad and not self.run.is_deep):
            return
        provenance = self.run.provenance
        tag = provenance.operand(roots[0]).tag
        behind = _gravest_first(tag.nearest or provenance.escapes.latest)
        cuts = [cut for cut in behind if cut.upstream or cut.kind is CutKind.GENERATE]
        # Further on from a forced value, it may be the derivative by that value that is wanted.
        is_forced = tag.hollow and cuts and (roots[0].is_leaf or cuts[0].kind is CutKind.GENERATE)
        if is_forced or not roots[0].requires_grad:
            self._no_graph(cuts, done)

    def _no_graph(self, cuts: list[TracedCut], done: BackwardRecord) -> None:
        run, switch = self.run, self.run.switches.latest
        before_training = [cut for cut in cuts if cut.upstream & self.ledger.trainees]
        if self.log.has_fault and not before_training:
            return
        if cuts := before_training or cuts:
            behind = {entry for cut in cuts for entry in self.ledger.among(cut.upstream)}
            trainable = counted(len(behind), "trainable parameter")
            evidence = (
                f"{_source(cuts[0])} reached the loss, which led back to none of the {trainable} behind it"
            )
            evidence = run.when + evidence
            others = [(cut.span, "the graph is also cut here") for cut in cuts[1:3]]
            self._report_whole(cuts[0], evidence, done, others)
        elif switch and not (torch.is_grad_enabled() and run.timeline.has_recorded()):
            evidence = "gradients were switched off here, and no graph was recorded before the backward pass"
            self.log.fault("GL202", "whole", switch.span, evidence, None, [(done.span, BACKWARD)])
        elif run.is_due_deep or not run.steps:
            self.log.gap(f"the loss at `{done.span.line.strip()}` had no graph, and the cause was not found")
        else:
            self._newly_cut(done)

    def _newly_cut(self, done: BackwardRecord) -> None:
        """Torch raises, so the deep tier gets no chance. A cut that it has never seen run is the suspect."""
        run, step = self.run, self.run.steps + 1
        seen = (cut.span for cut in run.provenance.cuts.values())
        if run.timeline.has_recorded() and (at := run.untaken(facts.words("detach").__contains__, seen)):
            evidence = f"at step {step} the loss had no graph, and this is the only new cut on the way to it"
            self.log.fault("GL101", "whole", at, evidence, None, [(done.span, BACKWARD)])
        elif not run.changed_at:
            loss = f"the loss at `{done.span.line.strip()}`"
            self.log.gap(f"at step {step} {loss} had no graph; {diagnosis(step)} seeks the cause")

    def conclude(self) -> None:
        self._starved()
        for done, loss in self.run.losses.items():
            if done.reached:
                for term in loss.terms:
                    self._term(term, loss, done)
            if loss.forced_at:
                self._forced(loss.forced_at, done)
        for cut in self.run.provenance.cuts.values():
            self.log.note(CUT_CODES[cut.kind], *self._otherwise(cut), cut.span, cut.switch)

    def _starved(self) -> None:
        """A parameter that an optimizer steps gets no gradient, and a cut with it upstream feeds a loss."""
        stepped = (e for e in self.ledger.entries if e.trainable and e.steps and not e.by_hand)
        left = {e for e in stepped if not e.has_gradient or e.has_stopped or _is_flat(e)} - self.log.explained
        if not left:
            return
        # A GAN's generator is cut off from its critic's loss on purpose, so its own loss comes first.
        passes = sorted(self.run.losses, key=lambda done: not done.next or left.isdisjoint(done.next.entries))
        for done in passes:
            loss = self.run.losses[done]
            for cut in _gravest_first(loss.cuts):
                behind = [e for e in self.ledger.among(cut.upstream) if e in left]
                behind = [e for e in behind if _may_be_cause(cut, e, loss)]
                if behind and (cut.kind is not CutKind.GENERATE or cut in loss.floats or not done.reached):
                    left -= set(behind)
                    self._report_starved(cut, behind, done)

    def _report_starved(self, cut: TracedCut, behind: list[LeafEntry], done: BackwardRecord) -> None:
        steps, missed = behind[0].steps, behind[0].missed
        when = f"after step {steps - missed}" if behind[0].has_stopped else f"in {counted(steps, 'step')}"
        evidence = f"{_source(cut)} reached the loss, and {named(behind)} behind it got no gradient {when}"
        self.log.explained.update(behind)
        is_evaluated = all(entry.layer and not entry.layer.is_training for entry in behind)
        is_evaluated &= any(e.layer and e.layer.is_training for e in self.ledger.among(done.reached or 0))
        is_evaluated &= cut.kind is not CutKind.INFERENCE_CALL  # which may set that mode itself
        if cut.kind is CutKind.DETACH and not self._eval_was_chosen:
            is_evaluated &= all(entry.layer and entry.layer.is_own for entry in behind)
        is_teacher = cut.kind in STOP_GRADIENTS and (is_evaluated or not cut.feeds)
        if not done.reached:
            self._report_whole(cut, evidence, done)
        elif cut.kind is CutKind.CHECKPOINT or (_is_users(cut, done) and not is_teacher):
            self._report(cut, "starved", evidence, done, what=part(behind))
        else:
            self.log.note(CUT_CODES[cut.kind], Weight.SYMPTOM, evidence, cut.span, cut.switch)

    def _applied(self, done: BackwardRecord) -> int:
        """The leaves that this pass is meant to train: those of the optimizers that stepped with it."""
        stepped = [entry for record in done.applied for entry in record.entries]
        return bits_of(stepped) if stepped else self.ledger.trainees

    def _term(self, term: Term, loss: LossRecord, done: BackwardRecord) -> None:
        """A term is dead if it gives no gradient that is applied, while its cut stands before some."""
        applied = self._applied(done)
        discarded = bits_of(entry for record in done.discarded - done.applied for entry in record.entries)
        if term.leaves & applied or term.leaves & ~discarded:
            return
        is_constant = term.witness is not None and len(loss.witnesses[term.span]) < 2
        is_proven = bool(term.leaves) or (term.proven and not is_constant)
        outcome = "only parameters that this loss does not train" if term.leaves else "no parameter"
        since = loss.since.get((term.span, term.cuts), "")
        for cut in _gravest_first(term.cuts):
            evidence = f"{since}{_source(cut)} was added to the loss, as a term that reached {outcome}"
            # What it keeps from this loss may train in another phase, as after a warm-up.
            is_phase = any(
                e.has_gradient for e in self.ledger.among(cut.upstream & applied & ~(done.reached or 0))
            )
            is_fault = is_proven and _is_users(cut, done) and cut.upstream & applied and not is_phase
            if is_fault and term not in loss.blamed and term not in loss.constants:
                loss.blamed[term] = cut.span
                self._report(cut, "term", evidence, done, [(term.span, "added to the loss here")])
            elif cut.upstream & applied or cut.kind is CutKind.GENERATE:
                through = None if is_proven else term.span
                self.log.note(CUT_CODES[cut.kind], Weight.SYMPTOM, evidence, cut.span, through=through)

    def _forced(self, forced_at: Span, done: BackwardRecord) -> None:
        evidence = "the loss led back only to the value that is made to require grad here"
        self.log.note("GL106", Weight.SYMPTOM, evidence, forced_at)
        is_idle = not any(entry.has_gradient and entry.held for entry in self.ledger.entries)
        if is_idle and self.run.trace.steps and not self.log.has_fault:
            self.log.explained.update(self.ledger.entries)
            self.log.fault("GL106", "forced", forced_at, evidence, related=[(done.span, BACKWARD)])

    def _otherwise(self, cut: TracedCut) -> tuple[Weight, str]:
        """What a run that showed no fault at this cut says about a suspicion of one."""
        flows = {done: loss for done, loss in self.run.losses.items() if cut in loss.cuts}
        with_values = [done for done, loss in flows.items() if cut in loss.floats]
        missed = [entry for entry in self.ledger.among(cut.upstream) if not entry.has_gradient]
        terms = [term for loss in flows.values() for term in loss.terms if cut in term.cuts]
        is_clear = any(done.reached for done in flows) and not (cut.escaped or cut.is_constant)
        if cut.kind is CutKind.GENERATE and is_clear and not with_values and not missed:
            return Weight.HARMLESS, "only its tokens reached the loss, and through parts that have a graph"
        if flows and missed:
            return Weight.SYMPTOM, f"{_source(cut)} reached the loss, and {named(missed)} got no gradient"
        if cut.kind is CutKind.SAMPLE and any(cut.upstream & self._applied(done) for done in with_values):
            return Weight.SYMPTOM, "the draw had no graph, and a loss for the layers behind it was made of it"
        if is_clear and terms and all(not cut.upstream & ~term.leaves for term in terms):
            return Weight.HARMLESS, "each term that uses it also leads back to all that lies behind it"
        return Weight.UNCLEAR, "it ran, but its result was not seen to be a loss or a term of one"

    def _report_whole(
        self, cut: TracedCut, evidence: str, done: BackwardRecord, others: Sequence[tuple[Span, str]] = ()
    ) -> None:
        loss = self.run.losses[done]
        loss.blamed |= dict.fromkeys(loss.terms, cut.span)
        self.log.explained.update(self.ledger.among(cut.upstream))
        self._report(cut, "whole", evidence, done, [*others, (loss.forced_at, FORCED)])

    def _report(
        self,
        cut: TracedCut,
        message: str,
        evidence: str,
        done: BackwardRecord,
        way: Sequence[tuple[Span | None, str]] = (),
        what: str = "",
    ) -> None:
        severity = None if message == "whole" else Severity.WARNING
        related = [(cut.switch, SWITCHED_OFF), *way, (done.span, BACKWARD)]
        about = [cut.span, cut.switch, *(span for span, _ in way if message == "whole")]
        if cut.kind is CutKind.CHECKPOINT:  # a Trainer's arguments may have asked for it, on some other line
            message, about = "block", about if cut.span is not done.span else []
        self.log.fault(CUT_CODES[cut.kind], message, cut.span, evidence, severity, related, about, what=what)


def _is_flat(entry: LeafEntry) -> bool:
    """A compiled graph gives zeros for an operation with no useful derivative."""
    return entry.is_compiled and entry.gradient == 0 and not entry.nonzero and entry.fed >= DEEP_STEPS


def _may_be_cause(cut: TracedCut, entry: LeafEntry, loss: LossRecord) -> bool:
    if _is_flat(entry):
        return cut.kind is CutKind.NO_DERIVATIVE and cut.feeds
    return not entry.has_gradient or loss.step >= entry.steps - entry.missed


def _is_users(cut: TracedCut, done: BackwardRecord) -> bool:
    """A cut at the line of the backward pass is inside a framework's loop."""
    return cut.by_user and cut.span is not done.span


def _gravest_first(cuts: Iterable[TracedCut]) -> list[TracedCut]:
    return sorted(cuts, key=lambda c: (c.kind is not CutKind.GENERATE, -c.upstream.bit_count(), c.span.order))


def _source(cut: TracedCut) -> str:
    is_generated = cut.kind is CutKind.GENERATE
    return "a value from the no-grad region of `generate()`" if is_generated else "a value cut off here"
