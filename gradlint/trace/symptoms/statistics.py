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
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, bits_of
from gradlint.trace.records.log import part
from gradlint.trace.records.meter import Readings, sample
from gradlint.trace.run import Run, Watcher
from gradlint.trace.symptoms import mode_layers

TRAIN_MODE = "train mode is set here"


@dataclass
class FrozenNorm:
    entries: list[LeafEntry]  # its own, and those of the layer before it unless it is singled out
    called_at: Span
    cut_at: Span | None  # where it runs without gradients, in place of a freeze
    before: weakref.ref[Module]
    weights: torch.Tensor | None  # a sample of that layer's
    step: int  # at which that was taken
    was_written: bool  # by hand, before that
    is_still: bool | None = None  # whether they were the same at each later look


class StatisticsWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._norms: dict[LeafEntry, FrozenNorm] = {}
        # Where a layer's own `eval` was called, and after how many passes.
        self._singled_out: dict[LeafEntry, tuple[Span, int]] = {}
        self._window = 0
        self._trained_at: Span | None = None

    @property
    def _steps(self) -> int:
        """Of all optimizers, since a later phase has a new one."""
        return sum(each.steps for each in self.ledger.optimizer_records)

    def before_mode(self, module: Module, trains: bool) -> None:
        is_norm = isinstance(module, internals.BatchNorm)
        if self.run.is_deep and (trains or is_norm) and (frame := mode_layers.setter(self.run.frames)):
            if trains:
                self._trained_at = self.run.frames.span(frame)
            else:
                place = self.run.frames.span(frame), self.run.trace.backward_passes
                self._singled_out |= dict.fromkeys(self._entries(module), place)

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        run, models = self.run, self.run.models
        for norm in self._norms.values() if run.is_deep else ():
            if norm.is_still is not False and self._steps > norm.step and norm.weights is not None:
                now = _weights(norm.before())
                if now is not None and (now.shape, now.device) == (norm.weights.shape, norm.weights.device):
                    run.meter.largest([now - norm.weights], partial(_note_change, norm))
        if run.is_deep and run.window != self._window:
            self._window = run.window
            if any(issubclass(kind, internals.BatchNorm) for kind in models.kinds):
                recent = set(map(id, models.recent()))
                for root in models.roots(only_recent=True):
                    self._search(root, recent, done)

    def _search(self, root: Module, recent: set[int], done: BackwardRecord) -> None:
        layers = [each for each in tree.modules(root) if self._entries(each) or _keeps_statistics(each)]
        for before, layer in pairwise(layers):
            calls, own = self.run.models.calls.get(layer), self._entries(layer)
            if not (calls and id(layer) in recent and _keeps_statistics(layer) and self._entries(before)):
                continue
            key = (own or self._entries(before))[-1]
            at, passes = self._singled_out.get(key, (None, 0))
            if at and key.trainable and not passes and self.run.trace.backward_passes == 1:
                evidence = "the layer was in train mode again for the first backward pass"
                self.log.fault("GL903", "undone", at, evidence, None, [(self._trained_at, TRAIN_MODE)])
            kept, entries = (layer, own) if at else (before, [*self._entries(before), *own])
            cut_at = self._constant_at(entries, done)
            if key not in self._norms and (cut_at or not any(each.trainable for each in entries)):
                sampled = weakref.ref(kept), _weights(kept), self._steps
                self._norms[key] = FrozenNorm(entries, calls.latest, cut_at, *sampled, key.by_hand)

    def _constant_at(self, entries: list[LeafEntry], done: BackwardRecord) -> Span | None:
        """Where gradients are switched off for weights that were trained, and that no optimizer holds."""
        bits = bits_of(entries)
        if bits & (done.reached or 0) or any(each.bits & bits for _, each in self.ledger.optimizers.items()):
            return None
        cuts = self.run.losses[done].cuts if all(each.is_loaded or each.fed for each in entries) else ()
        return next((cut.switch for cut in cuts if cut.switch and cut.upstream & bits), None)

    def _entries(self, layer: Module) -> list[LeafEntry]:
        return [
            self.ledger.entry(each) for each in internals.own_parameters(layer).values() if each is not None
        ]

    def conclude(self) -> None:
        """A part that has trained since, or that follows another as an average, is not frozen for good."""
        by_line: dict[Span, list[FrozenNorm]] = defaultdict(list)
        for own, norm in self._norms.items():
            is_frozen = not any(each.trainable for each in norm.entries)
            freeze = own.frozen if is_frozen else None
            at = freeze.span if freeze and (freeze.by_user or freeze.by_adapters) else norm.cut_at
            is_moving = any(each.by_hand for each in norm.entries) and not norm.was_written
            if at and norm.is_still and not is_moving:
                by_line[at].append(norm)
        for span, norms in by_line.items():
            evidence = f"{counted(len(norms), 'frozen BatchNorm layer')} ran in train mode"
            way = [
                (self._trained_at, TRAIN_MODE),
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
