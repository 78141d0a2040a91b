"""Gradients that are stepped and were not meant for the weights: another player's, or a target's."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

import torch

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.hooks.calls import LOSSES
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, OptimizerRecord, grad_of, parameters_of
from gradlint.trace.records.log import named, part
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import OptimizerStep, Run, Watcher


@dataclass
class Leftover:
    """What a pass for another optimizer has left in this one's gradients, when its own pass begins."""

    done: BackwardRecord
    entries: list[LeafEntry]  # once they are measured, those whose gradient was not zero


class LeakWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._leftovers: dict[OptimizerRecord, Leftover] = {}
        self._leaks: Counter[tuple[BackwardRecord, BackwardRecord, OptimizerRecord]] = Counter()
        self._spoilt: dict[OptimizerRecord, list[LeafEntry]] = {}
        self._targets: dict[
            Span, tuple[int, int]
        ] = {}  # by loss: the leaves behind only its target, and others

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        for optimizer, record in self.ledger.optimizers.items() if self.run.is_due_deep else ():
            foreign = [done for done in record.pending if done.reached and done.next not in (None, record)]
            if foreign and len(foreign) == len(record.pending):
                held = [
                    each
                    for each in parameters_of(optimizer)
                    if self.ledger.bit(each) & (foreign[0].reached or 0)
                ]
                leftover = self._leftovers[record] = Leftover(foreign[0], list(map(self.ledger.entry, held)))
                self.run.meter.largest(list(map(grad_of, held)), partial(_keep_nonzero, leftover))

    def on_step(self, step: OptimizerStep) -> None:
        leftover, own = self._leftovers.pop(step.record, None), self.run.last_pass
        if (
            leftover
            and own
            and own is not leftover.done
            and {leftover.done, own} <= step.record.pending.keys()
        ):
            step.on_measured.append(partial(self._applied, leftover, own, step.record))

    def _applied(self, leftover: Leftover, own: BackwardRecord, record: OptimizerRecord, _: Readings) -> None:
        other = leftover.done  # with a graph that is kept for two losses, both may be meant for both
        is_joint = other.retains and other.next and (own.reached or 0) & other.next.bits
        if leftover.entries and record.is_kept and own.next is record and not is_joint:
            self._leaks[leftover.done, own, record] += 1
            self._spoilt[record] = leftover.entries

    def on_call(self, call: TorchCall) -> None:
        if (
            call.name in LOSSES
            and call.operands[1:]
            and call.operands[1].alive
            and (at := self.run.timeline.latest)
        ):
            prediction, target = (self.run.provenance.reach.of(each.tensor) for each in call.operands[:2])
            self._targets[at] = target & ~prediction, prediction

    def conclude(self) -> None:
        for (other, own, record), count in self._leaks.items():
            entries = self._spoilt[record]
            evidence = (
                f"in {counted(count, 'step')}, {named(entries)} still held this gradient at their own pass"
            )
            way = [
                (own.span, "their own gradient is added here"),
                (record.stepped_at, "and both are applied here"),
            ]
            if count > 1:
                self.log.fault(
                    "GL907",
                    "stale",
                    other.span,
                    evidence,
                    None,
                    way,
                    [other.span, own.span],
                    what=part(entries),
                )
            self.log.note("GL907", Weight.SYMPTOM, evidence, other.span)
        for at, (behind, students) in self._targets.items():
            self._judge_target(at, self.ledger.among(behind), self.ledger.among(students))

    def _judge_target(self, at: Span, behind: list[LeafEntry], students: list[LeafEntry]) -> None:
        """Two networks may teach each other, so one must be marked as a teacher in some other way."""
        others_train = any(each.layer and each.layer.is_training for each in students)
        stepped = [each for each in behind if each.nonzero and each.fed and each.layer]
        is_evaluated = others_train and all(each.layer and not each.layer.is_training for each in stepped)
        if stepped and (is_evaluated or all(each.by_hand for each in stepped)):
            why = "are in eval mode" if is_evaluated else "are also overwritten by hand"
            evidence = f"{named(stepped)} lie only behind the target, {why}, and were stepped"
            held_at = next(
                (r.made_at for r in self.ledger.optimizer_records if stepped[0] in r.entries), None
            )
            way = [(stepped[0].layer and stepped[0].layer.called_at, "the target is made here")]
            self.log.fault(
                "GL907",
                "target",
                at,
                evidence,
                None,
                [*way, (held_at, "the optimizer holds them")],
                what=part(stepped),
            )


def _keep_nonzero(leftover: Leftover, readings: Readings) -> None:
    leftover.entries = [entry for entry, value in zip(leftover.entries, readings, strict=True) if value]
