"""Checksums of the weights that all ranks should have alike, for the merged report to compare."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel

from gradlint.core.finding import Span
from gradlint.core.observation import Checksums
from gradlint.trace.hooks import internals, tree
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, parameters_of
from gradlint.trace.records.meter import Readings, spread
from gradlint.trace.run import OptimizerStep, Run, Watcher

KEPT_STEPS = 8  # the first, and the latest
MOST_WEIGHTS = 256


class ChecksumKeeper(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wrapped: dict[LeafEntry, Span] = {}
        self._written: dict[LeafEntry, Span] = {}  # or otherwise changed past the wrapper, since then
        self._converted: dict[LeafEntry, Span | None] = {}  # before that
        self._sums: dict[LeafEntry, dict[int, float]] = {}
        self._measured = -1  # the step
        self._is_synced = True  # the latest pass
        self._has_run = False  # a wrapper, since the last backward pass
        self._may_differ = False  # on purpose, as in local SGD

    def start(self) -> None:
        self.run.after(DistributedDataParallel, "__init__", self._wrap)
        self.run.before(*internals.STARTS_DDP_FORWARD, self._called)

    def _wrap(self, _: None, model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        self._may_differ |= model.process_group.size() != torch.distributed.get_world_size()
        self._may_differ |= bool(model.parameters_to_ignore)
        if model.process_group.size() > 1:
            at = self.run.here()
            for entry in map(self.ledger.entry, tree.parameters(model)):
                self._wrapped[entry], self._converted[entry] = at, entry.converted_at

    def _called(self, model: DistributedDataParallel, *_: Any, **__: Any) -> None:
        if torch.is_grad_enabled():
            self._is_synced, self._has_run = model.require_backward_grad_sync, True
            self._may_differ |= internals.has_communication_hooks(model)

    def on_write(self, call: TorchCall) -> None:
        target = call.operands[0]
        entry = self.ledger.entry(target.tensor) if isinstance(target.tensor, Parameter) else target.tag.alias
        if entry in self._wrapped and entry and call.at:
            self._written[entry] = call.at

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        """DDP averages one backward pass for each forward pass."""
        if done.reached and self._wrapped and not self._has_run:
            for entry in self._wrapped.keys() & self.ledger.among(done.reached):
                self._written.setdefault(entry, done.span)
        self._has_run = False

    def on_step(self, step: OptimizerStep) -> None:
        self._may_differ |= not self._is_synced

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        run = self.run
        if (
            not (run.is_due_deep and (self._wrapped or run.arrivals.are_watched))
            or self._measured == run.steps
        ):
            return
        self._measured = run.steps
        held = {
            self.ledger.entry(each): each
            for optimizer, _ in self.ledger.optimizers.items()
            for each in parameters_of(optimizer)
            if type(each) is Parameter
        }
        whole = [entry for entry in held if not entry.is_managed]
        outside = [entry for entry in whole if entry not in self._wrapped]
        chosen = [*outside[:MOST_WEIGHTS], *whole[:: len(whole) // MOST_WEIGHTS + 1]]
        samples = {entry: spread(held[entry]) for entry in chosen}
        sums = [None if each is None else each.sum(dtype=torch.float32) for each in samples.values()]
        run.meter.largest(sums, partial(self._summed, run.steps, list(samples)))

    def _summed(self, step: int, entries: list[LeafEntry], readings: Readings) -> None:
        for entry, value in zip(entries, readings, strict=True):
            if value is not None and math.isfinite(value):
                sums = self._sums.setdefault(entry, {})
                sums[step] = value
                if len(sums) > KEPT_STEPS:
                    del sums[list(sums)[1]]

    def conclude(self) -> None:
        self.run.trace.checksums = [
            Checksums(
                entry.name, self._place(entry), entry in self._written, entry in self._wrapped, dict(sums)
            )
            for entry, sums in self._sums.items()
            if entry.name and not self._may_differ
        ]

    def _place(self, entry: LeafEntry) -> Span:
        """A new dtype takes DDP's hook off a parameter."""
        is_converted_since = entry in self._converted and self._converted[entry] != entry.converted_at
        changed = self._written.get(entry) or (entry.converted_at if is_converted_since else None)
        return changed or self._wrapped.get(entry) or entry.born_at or self.run.backward_at
