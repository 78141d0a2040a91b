"""Gradients that another player's loss has left in the weights, and that are stepped."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import torch

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import (
    BackwardRecord,
    LeafEntry,
    OptimizerRecord,
    bits_of,
    grad_of,
    parameters_of,
)
from gradlint.trace.records.log import named, part
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import OptimizerStep, Run, Watcher
from gradlint.trace.symptoms.order import CLEARS

FITS = {"MseLoss", "SmoothL1Loss", "HuberLoss"}


@dataclass
class Leftover:
    """What a pass for another optimizer has left in this one's gradients, when its own pass begins."""

    done: BackwardRecord
    entries: list[LeafEntry]  # once they are measured, those whose gradient was not zero


class LeakWatcher(Watcher):
    calls = CLEARS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._leftovers: dict[OptimizerRecord, Leftover] = {}
        self._leaks: Counter[tuple[BackwardRecord, BackwardRecord, OptimizerRecord]] = Counter()
        self._spoilt: dict[OptimizerRecord, list[LeafEntry]] = {}
        self._ends: dict[Span, set[str]] = {}  # the last operations of each pass
        self._cleared_at = 0  # after how many passes a gradient was last cleared by hand

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        if self.run.is_deep and len(self.ledger.optimizer_records) > 1:
            self._ends[self.run.here()] = set(map(graph.operation_of, self.run.last_operations))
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
        elif len(step.record.pending) > 1 and len(self.ledger.optimizer_records) > 1:
            if not self.run.is_due_deep:
                self._count_repeats(step.record)
            elif self._cleared_at <= self.run.trace.backward_passes - sum(step.record.pending.values()):
                self._note_rivals(step.record)

    def _count_repeats(self, record: OptimizerRecord) -> None:
        """Of a leak that has been measured once, as where one player trains only now and then."""
        lines = {done.span for done in record.pending}
        for other, own, spoilt in self._leaks:
            self._leaks[other, own, spoilt] += spoilt is record and {other.span, own.span} <= lines

    def _note_rivals(self, record: OptimizerRecord) -> None:
        """Both players' passes come before either's step.

        This one's own is cut off from the other player, or fits a critic that the other only climbs.
        """
        others = bits_of(e for each in self.ledger.optimizer_records for e in each.entries) & ~record.bits
        for other, own in permutations(record.pending, 2):
            rival = (other.reached or 0) & others
            if not (rival and own.reached and record.is_kept) or own.reached & others:
                continue
            is_cut_off = any(cut.upstream & rival and cut.feeds for cut in self.run.losses[own].cuts)
            is_a_critic = _climbs(self._ends.get(other.span, set()), self._ends.get(own.span, set()))
            if (is_cut_off or is_a_critic) and (shared := (other.reached or 0) & own.reached & record.bits):
                self._leaks[other, own, record] += 1
                self._spoilt[record] = self.ledger.among(shared)

    def _applied(self, leftover: Leftover, own: BackwardRecord, record: OptimizerRecord, _: Readings) -> None:
        other = leftover.done  # with a graph that is kept for two losses, both may be meant for both
        is_joint = other.retains and other.next and (own.reached or 0) & other.next.bits
        if leftover.entries and record.is_kept and own.next is record and not is_joint:
            self._leaks[leftover.done, own, record] += 1
            self._spoilt[record] = leftover.entries

    def on_call(self, call: TorchCall) -> None:
        self._cleared_at = self.run.trace.backward_passes

    def conclude(self) -> None:
        for (other, own, record), count in self._leaks.items():
            entries = self._spoilt[record]
            evidence = f"in {counted(count, 'step')}, {named(entries)} held this gradient beside their own"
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


def _keep_nonzero(leftover: Leftover, readings: Readings) -> None:
    leftover.entries = [entry for entry, value in zip(leftover.entries, readings, strict=True) if value]


def _climbs(other: set[str], own: set[str]) -> bool:
    """One loss fits a network to targets, and the other has no loss function and negates what it gives."""
    has_a_function = any(
        word in each for each in other for word in ("Loss", "Entropy", "Softmax", "Pow", "Log")
    )
    return bool(own & FITS) and "Neg" in other and not has_a_function
