"""Zero gradients that are due to a weight that starts at zero, such as LoRA's B, and end when it moves.

Such a weight is a gate. There may be no graph to read, so the model's tree says what is behind it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from gradlint.trace.hooks import tree
from gradlint.trace.records.ledger import LeafEntry, parameters_of
from gradlint.trace.records.meter import Readings, local_values, spread
from gradlint.trace.records.outline import holders
from gradlint.trace.records.peaks import SMALL
from gradlint.trace.run import DEEP_STEPS, Run, Watcher


class WeightState(NamedTuple):
    dimensions: int
    gradient: float
    was_zero: bool  # its own values, when that gradient was computed


def behind_gates(weights: Mapping[str, WeightState]) -> set[str]:
    """The names of the parameters whose zero gradient a gate explains."""
    zero = {name for name, weight in weights.items() if weight.gradient == 0}
    learning = _by_holder(weights.keys() - zero)
    layers = {holders(name)[-2] for name, weight in weights.items() if weight.dimensions > 1}
    blank = {
        name for name, weight in weights.items() if weight.was_zero and not _is_bias(name, weight, layers)
    }
    with_zeros = _by_holder(zero)
    blocks = {gate: _nearest(gate, with_zeros) for gate in blank - zero}  # the module that each one closes
    # Where the same gate of another block gets no gradient itself, that block is dead.
    kinds = {gate.removeprefix(block) for gate, block in blocks.items() if block}
    dead = {name.removesuffix(kind) for name in blank & zero for kind in kinds if name.endswith(kind)}
    closed, gate_layers = set(blocks.values()), {holders(gate)[-2] for gate in blocks}
    # A gate at the end of a model closes all of it, and then only the gates' own layers learn.
    closed |= {path for path, names in learning.items() if {holders(n)[-2] for n in names} <= gate_layers}
    return {name for name in zero if _nearest(name, learning) in closed and dead.isdisjoint(holders(name))}


def _some_of(parameter: torch.Tensor) -> torch.Tensor | None:
    return local_values(parameter) if parameter.numel() < SMALL else spread(parameter)


def _is_bias(name: str, weight: WeightState, layers: set[str]) -> bool:
    """It often starts at zero too, but is added, and so stops nothing."""
    return "bias" in name.rpartition(".")[2] or (weight.dimensions == 1 and holders(name)[-2] in layers)


def _by_holder(names: set[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        for path in holders(name)[:-1]:
            found[path].append(name)
    return found


def _nearest(name: str, among: Mapping[str, object]) -> str:
    return next((path for path in reversed(holders(name)) if path in among), "")


class ZeroStartWatcher(Watcher):
    """Marks zero gradients that a weight starting at zero explains, so a short run does not flag them."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._dimensions: dict[LeafEntry, int] = {}
        self._zero: set[LeafEntry] = set()  # before their latest update

    def before_update(self, optimizer: Optimizer) -> None:
        if not self.run.is_deep:
            self._zero.clear()
        elif self._zero or not self.ledger.optimizer_record(optimizer).steps:
            self._measure(parameters_of(optimizer))

    def _measure(self, parameters: list[torch.Tensor]) -> None:
        due = {}
        for parameter in (each for each in parameters if each.requires_grad):
            if (entry := self.ledger.entry(parameter)) in self._zero or entry not in self._dimensions:
                self._dimensions[entry], due[entry] = parameter.dim(), _some_of(parameter)
        self.run.meter.largest(list(due.values()), partial(self._measured, list(due)))

    def _measured(self, entries: list[LeafEntry], readings: Readings) -> None:
        self._zero.difference_update(entries)
        self._zero.update(entry for entry, reading in zip(entries, readings, strict=True) if reading == 0)

    def conclude(self) -> None:
        run = self.run
        listed = [entry for entry in run.models.listed if entry.gradient is not None and not entry.is_sharded]
        if all(entry.gradient != 0 for entry in listed):
            return
        if not run.trace.steps:
            whole = set(listed)
            every = (each for root in run.models.roots() for each in tree.parameters(root))
            self._measure([each for each in every if self.ledger.entry(each) in whole])
            run.meter.flush()
        waiting = behind_gates(
            {
                e.name: WeightState(self._dimensions.get(e, 0), e.gradient or 0, e in self._zero)
                for e in listed
            }
        )
        for entry in listed:
            is_unseen = entry.is_managed and entry.steps < DEEP_STEPS  # this rank may hold none of the gate
            entry.is_behind_a_gate = is_unseen or entry.name in waiting
