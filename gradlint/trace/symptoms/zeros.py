"""Gradients that stay exactly zero, and the operation that makes them so."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from gradlint.core.finding import Severity, Span
from gradlint.core.text import counted
from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.records.ledger import LeafEntry, OptimizerRecord, bits_of
from gradlint.trace.records.log import BACKWARD, diagnosis, named, part
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import OptimizerStep, Run, Watcher
from gradlint.trace.symptoms.unreached import ENOUGH_STEPS, has_learning_kin
from gradlint.trace.symptoms.updates import moves

MOST_SEARCHES = 4
MOST_STOPPERS = 256  # from earlier searches
COMPILED = "CompiledFunctionBackward"  # the node of a whole compiled graph
# Steps in a row with a gradient of zero, after others:
FADING_STEPS = 3  # then the search begins
FADED_STEPS = 10  # then it is reported
NO_LOSS = 1e-6  # a model that fits its batch so well has nothing left to learn from it


class ZeroingOperation(NamedTuple):
    """An operation that got a gradient, and passed on zeros."""

    span: Span
    name: str
    leaves: int
    is_weight: bool  # it multiplies a scalar, and so switches a term off


@dataclass
class ZeroStreak:
    """The latest steps, in which a gradient that once was not zero has been."""

    first: int
    steps: int = 0


class ZeroGradientWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._stoppers: list[ZeroingOperation] = []
        self._searches = 0
        self._updates: Counter[OptimizerRecord | None] = Counter()  # the first steps with a learning rate
        self._streaks: dict[LeafEntry, ZeroStreak] = {}
        self._longest: Counter[LeafEntry] = Counter()  # of the streaks that have ended
        self._loss = math.inf  # at the latest search
        self._woke_at = -2  # the latest step at which some parameter got its first gradient
        self._known_nonzero, self._has_zeros = 0, False
        self._is_spreading = False  # the latest step gave some parameter its first gradient

    def _zero(self) -> list[LeafEntry]:
        zero = (e for e in self.ledger.entries if e.reached and e.gradient == 0 and not e.is_sharded)
        return [e for e in zero if not e.nonzero or (e in self._streaks and self._streaks[e].steps > 1)]

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        """LoRA's A starts with zeros, so the search waits for two steps."""
        run = self.run
        if not run.is_deep or run.trace.steps < ENOUGH_STEPS - 1 or self._searches >= MOST_SEARCHES:
            return
        reach = run.provenance.reach
        zero = bits_of(self._zero())
        if zero := zero and zero & bits_of(e for root in roots for e in self.ledger.among(reach.of(root))):
            self._searches += 1
            run.meter.largest(roots, self._loss_read)
            for node in graph.walk(roots):
                if (
                    reach.of_node(node) & zero
                    and (span := run.timeline.made_at(node))
                    and graph.inputs_of(node)
                ):
                    leaves = [reach.of_node(earlier) if earlier else 0 for earlier in graph.sources(node)]
                    is_weight = node.name().startswith("Mul") and not internals.results_of(node)[0].shape
                    run.probe(
                        node,
                        partial(self._flow_read, ZeroingOperation(span, node.name(), 0, is_weight), leaves),
                    )

    def _loss_read(self, readings: Readings) -> None:
        self._loss = max((math.inf if each is None else each for each in readings), default=math.inf)

    def _flow_read(
        self, stopper: ZeroingOperation, leaves: list[int], received: Readings, passed_on: Readings
    ) -> None:
        if any(received):
            self._stoppers += [
                stopper._replace(leaves=bits)
                for bits, value in zip(leaves, passed_on, strict=False)
                if value == 0
            ]

    def on_step(self, step: OptimizerStep) -> None:
        record = step.record if step.record.is_kept else None
        if self._updates[record] < 2 and moves(step.optimizer):
            step.on_measured.append(partial(self._updated, record))
        number = self.run.steps + 1
        if self.run.is_due_deep or self._is_spreading or self._has_zeros:
            step.on_measured.append(partial(self._measured, number))
        if step.record.is_kept:
            step.on_measured.append(partial(self._follow_streaks, step.entries, number))

    def _updated(self, record: OptimizerRecord | None, readings: Readings) -> None:
        self._updates[record] += 1

    def _measured(self, step: int, readings: Readings) -> None:
        nonzero = sum(entry.nonzero for entry in self.ledger.entries)
        self._is_spreading, self._known_nonzero = nonzero > self._known_nonzero, nonzero
        self._has_zeros = 0 in readings
        self._woke_at = step if self._is_spreading and step > ENOUGH_STEPS else self._woke_at

    def _follow_streaks(self, entries: list[LeafEntry], step: int, readings: Readings) -> None:
        if not self._streaks and 0 not in readings:
            return
        for entry, reading in zip(entries, readings, strict=True):
            if reading == 0 and entry.nonzero and not entry.is_sharded:
                streak = self._streaks.setdefault(entry, ZeroStreak(step))
                streak.steps += 1
                if streak.steps == self._enough_for(entry) - FADED_STEPS + FADING_STEPS:
                    self._searches = 0
                    self._stoppers = [
                        each for each in self._stoppers[-MOST_STOPPERS:] if not each.leaves & entry.bit
                    ]
                    self.run.call_deep_tier(streak.first)
                self.log.has_news |= streak.steps == self._enough_for(entry)
            elif reading and entry in self._streaks:
                self._longest[entry] = max(self._longest[entry], self._streaks.pop(entry).steps)

    def _enough_for(self, entry: LeafEntry) -> int:
        """A gradient that has come back from zero before must stay away far longer."""
        return FADED_STEPS + 10 * self._longest[entry]

    def conclude(self) -> None:
        for entry in self.ledger.entries:
            entry.has_faded = entry in self._streaks and self._streaks[entry].steps >= self._enough_for(entry)
        self._report(
            [entry for entry in self._streaks if entry.has_faded and entry not in self.log.explained]
        )
        if self._is_spreading:  # layers that start at zero wake those before them step by step
            return
        updated = {
            entry
            for record in self.ledger.optimizer_records
            if self._updates[record] > 1
            for entry in record.entries
        }
        always = (e for e in self._zero() if e.fed >= ENOUGH_STEPS and e in updated and not e.nonzero)
        self._report([entry for entry in always if entry not in self.log.explained])

    def _report(self, zero: list[LeafEntry]) -> None:
        groups: dict[ZeroingOperation | None, list[LeafEntry]] = defaultdict(list)
        for entry in zero:
            stoppers = (each._replace(leaves=0) for each in self._stoppers if each.leaves & entry.bit)
            groups[next(stoppers, None)].append(entry)
        backward = self.run.backward_at
        for stopper, entries in groups.items():
            first, words = entries[0], {"what": part(entries)}
            when, suffix = f"in all {counted(first.fed, 'step')}", ""
            if first.has_faded:
                streak = self._streaks[first]
                when, suffix = f"in all {counted(streak.steps, 'step')} from step {streak.first}", "-late"
                words["step"] = str(streak.first)
            evidence = f"{named(entries)} had a gradient of exactly zero {when}"
            if stopper is None or stopper.span is backward:
                evidence += f"; {diagnosis(0)} names the line" if first.is_compiled and not suffix else ""
                self.log.fault(
                    "GL110", f"somewhere{suffix}", backward, evidence, Severity.NOTE, (), [], **words
                )
                continue
            if stopper.name == COMPILED:
                evidence += (
                    f"; compiled code passed on zeros, and {diagnosis(self._step_for(first))} names the line"
                )
            else:
                evidence += f"; `{stopper.name}` got a gradient here, and passed on zeros"
            severity, way = (
                Severity.NOTE if self._is_meant(stopper, entries) else None,
                [(backward, BACKWARD)],
            )
            self.log.fault("GL110", f"stopped{suffix}", stopper.span, evidence, severity, way, None, **words)

    def _step_for(self, entry: LeafEntry) -> int:
        """The end of a diagnosis that would find it."""
        return self._streaks[entry].first + FADED_STEPS if entry.has_faded else 0

    def _is_meant(self, stopper: ZeroingOperation, entries: list[LeafEntry]) -> bool:
        learning = [entry for entry in self.ledger.entries if entry.nonzero and not entry.has_faded]
        if entries[0].has_faded:
            has_converged = self._loss < NO_LOSS and not stopper.name.startswith("Mul")
            is_another_phase = abs(self._woke_at - self._streaks[entries[0]].first) <= 1
            if has_converged or is_another_phase:
                return True
        is_own = all(not entry.layer or entry.layer.is_own for entry in entries)
        is_idle = all(has_learning_kin(entry, learning) for entry in entries)
        return bool(learning) and (stopper.is_weight or stopper.name == COMPILED or is_idle or not is_own)
