"""Gradients that stay exactly zero, and the operation that makes them so."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch

from gradlint.core.finding import Severity, Span
from gradlint.core.text import counted
from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.records.ledger import LeafEntry, OptimizerRecord, bits_of
from gradlint.trace.records.log import BACKWARD, named, part
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import OptimizerStep, Run, Watcher
from gradlint.trace.symptoms.unreached import ENOUGH_STEPS, has_learning_kin
from gradlint.trace.symptoms.updates import moves

MOST_SEARCHES = 4


class ZeroingOperation(NamedTuple):
    """An operation that got a gradient, and passed on zeros."""

    span: Span
    name: str
    leaves: int
    is_weight: bool  # it multiplies a scalar, and so switches a term off


class ZeroGradientWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._stoppers: list[ZeroingOperation] = []
        self._searches = 0
        self._updates: dict[OptimizerRecord | None, int] = defaultdict(
            int
        )  # each optimizer's steps with a learning rate
        self._known_nonzero = 0
        self._is_spreading = False  # the latest step gave some parameter its first gradient

    def _zero(self) -> list[LeafEntry]:
        entries = self.ledger.entries
        return [e for e in entries if e.reached and e.gradient == 0 and not (e.nonzero or e.is_sharded)]

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        """LoRA's A starts with zeros, so the search waits for two steps."""
        run = self.run
        if not run.is_deep or run.trace.steps < ENOUGH_STEPS - 1 or self._searches >= MOST_SEARCHES:
            return
        reach = run.provenance.reach
        zero = bits_of(self._zero())
        if zero := zero and zero & bits_of(e for root in roots for e in self.ledger.among(reach.of(root))):
            self._searches += 1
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
        if moves(step.optimizer):
            step.on_measured.append(partial(self._updated, step.record if step.record.is_kept else None))
        if self.run.is_deep or self._is_spreading:
            step.on_measured.append(self._measured)

    def _updated(self, record: OptimizerRecord | None, readings: Readings) -> None:
        self._updates[record] += 1

    def _measured(self, readings: Readings) -> None:
        nonzero = sum(entry.nonzero for entry in self.ledger.entries)
        self._is_spreading, self._known_nonzero = nonzero > self._known_nonzero, nonzero

    def conclude(self) -> None:
        """Layers that start at zero wake those before them step by step, so that must have ended."""
        if self._is_spreading or self.run.by_deepspeed:
            return
        updated = {
            entry
            for record in self.ledger.optimizer_records
            if self._updates[record] > 1
            for entry in record.entries
        }
        zero = [
            e for e in self._zero() if e.fed >= ENOUGH_STEPS and e in updated and e not in self.log.explained
        ]
        learning = [entry for entry in self.ledger.entries if entry.nonzero]
        groups: dict[ZeroingOperation | None, list[LeafEntry]] = defaultdict(list)
        for entry in zero:
            stoppers = (each._replace(leaves=0) for each in self._stoppers if each.leaves & entry.bit)
            groups[next(stoppers, None)].append(entry)
        backward = self.run.backward_at
        for stopper, entries in groups.items():
            evidence = (
                f"{named(entries)} had a gradient of exactly zero in all {counted(entries[0].fed, 'step')}"
            )
            is_own = all(not entry.layer or entry.layer.is_own for entry in entries)
            is_idle = all(has_learning_kin(entry, learning) for entry in entries)
            is_meant = learning and (not stopper or stopper.is_weight or is_idle or not is_own)
            if stopper is None or stopper.span is backward:
                self.log.fault(
                    "GL110",
                    "somewhere",
                    backward,
                    evidence,
                    Severity.NOTE,
                    about=[],
                    what=part(entries),
                )
            else:
                evidence += f"; `{stopper.name}` got a gradient here, and passed on zeros"
                severity, way = Severity.NOTE if is_meant else None, [(backward, BACKWARD)]
                self.log.fault("GL110", "stopped", stopper.span, evidence, severity, way, what=part(entries))
