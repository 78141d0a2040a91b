"""BatchNorm layers in a frozen part that run in train mode, and so go on changing their statistics."""

from __future__ import annotations

import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch.nn import Module

from gradlint.core.finding import Span
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, tree
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry
from gradlint.trace.records.log import part
from gradlint.trace.records.meter import Readings, sample
from gradlint.trace.run import Run, Watcher


@dataclass
class FrozenNorm:
    entries: list[LeafEntry]  # its own, and those of the layer before it
    called_at: Span
    before: weakref.ref[Module]
    weights: torch.Tensor | None  # a sample of that layer's
    step: int  # at which that was taken
    is_still: bool | None = None  # whether they were the same at each later look


class StatisticsWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._norms: dict[LeafEntry, FrozenNorm] = {}
        self._window = 0
        self._trained_at: Span | None = None

    def before_mode(self, module: Module, trains: bool) -> None:
        if trains and self.run.is_deep and (frame := self.run.frames.direct_caller()):
            self._trained_at = self.run.frames.span(frame)

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        run, models = self.run, self.run.models
        for norm in self._norms.values() if run.is_deep else ():
            if norm.is_still is not False and run.steps > norm.step and norm.weights is not None:
                now = _weights(norm.before())
                if now is not None and (now.shape, now.device) == (norm.weights.shape, norm.weights.device):
                    run.meter.largest([now - norm.weights], partial(_note_change, norm))
        if run.is_deep and run.window != self._window:
            self._window = run.window
            if any(issubclass(kind, internals.BatchNorm) for kind in models.kinds):
                recent = set(map(id, models.recent()))
                for root in models.roots(only_recent=True):
                    self._search(root, recent)

    def _search(self, root: Module, recent: set[int]) -> None:
        weighted = [each for each in tree.modules(root) if self._entries(each)]
        for before, layer in pairwise(weighted):
            if (
                id(layer) in recent
                and _keeps_statistics(layer)
                and (calls := self.run.models.calls.get(layer))
            ):
                entries = [*self._entries(before), *self._entries(layer)]
                if entries[-1] not in self._norms and not any(each.trainable for each in entries):
                    norm = FrozenNorm(
                        entries, calls.latest, weakref.ref(before), _weights(before), self.run.steps
                    )
                    self._norms[entries[-1]] = norm

    def _entries(self, layer: Module) -> list[LeafEntry]:
        return [
            self.ledger.entry(each) for each in internals.own_parameters(layer).values() if each is not None
        ]

    def conclude(self) -> None:
        """A part that has trained since, or that follows another as an average, is not frozen for good."""
        by_line: dict[Span, list[FrozenNorm]] = defaultdict(list)
        for own, norm in self._norms.items():
            is_moving = any(each.by_hand or each.trainable for each in norm.entries)
            if own.frozen and own.frozen.by_user and norm.is_still and not is_moving:
                by_line[own.frozen.span].append(norm)
        for span, norms in by_line.items():
            evidence = f"{counted(len(norms), 'frozen BatchNorm layer')} ran in train mode"
            way = [
                (self._trained_at, "train mode is set here"),
                (norms[0].called_at, "the statistics change here"),
            ]
            what = part(entry for norm in norms for entry in norm.entries)
            self.log.fault("GL903", "drift", span, evidence, None, way, what=what)


def _weights(layer: Module | None) -> torch.Tensor | None:
    return None if layer is None else sample(next(iter(internals.own_parameters(layer).values()), None))


def _note_change(norm: FrozenNorm, readings: Readings) -> None:
    norm.is_still = norm.is_still is not False and readings[0] == 0


def _keeps_statistics(layer: Module) -> bool:
    if not isinstance(layer, internals.BatchNorm):
        return False
    return layer.training and layer.track_running_stats and layer.momentum != 0
