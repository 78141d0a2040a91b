"""What became of each parameter in a block, from the trace and from its values."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch
from torch.nn import Parameter

from gradlint.core.observation import ParameterState, Status
from gradlint.core.text import counted
from gradlint.integrations.pytest_plugin.parts import listing
from gradlint.trace.hooks import internals
from gradlint.trace.records.ledger import LeafEntry
from gradlint.trace.run import Run

REASONS = {
    Status.FROZEN: "`requires_grad` is False",
    Status.UNREACHED: "no gradient arrived",
    Status.ZERO: "the gradient was zero",
    Status.NON_FINITE: "the gradient was not finite",
    Status.NOT_IN_OPTIMIZER: "there was a gradient, but no optimizer's step applied it",
    Status.NOT_UPDATED: "there was a gradient, but the values did not change",
}


class Snapshot:
    """Copies of the weights in the host's memory."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self._copies = {id(each): (each, _values(each)) for each in parameters}

    def has_changed(self, parameter: Parameter) -> bool | None:
        """None if it had no values here, as a lazy or a partitioned one has not."""
        _, before = self._copies.get(id(parameter), (None, None))
        if before is None or (now := _values(parameter)) is None:
            return None
        return not torch.equal(*(each.flatten().view(torch.uint8) for each in (now, before.to(now.dtype))))


def _values(parameter: Parameter) -> torch.Tensor | None:
    shard = internals.local_shard(parameter)
    values = parameter if shard is None else shard
    if torch.nn.parameter.is_lazy(values) or values.is_meta or not values.numel():
        return None
    is_plain = type(values) in (Parameter, torch.Tensor) and values.layout is torch.strided
    return values.detach().to("cpu", copy=True) if is_plain else None


class Outcome:
    def __init__(self, run: Run, named: dict[str, Parameter], before: Snapshot, needs_step: bool) -> None:
        self.run, self._named, self._needs_step = run, named, needs_step
        self._changed = {name: before.has_changed(each) for name, each in named.items()}
        # A gradient that is only rounding noise, as of a bias before a softmax, may change nothing.
        self._moving_layers = {_layer(name) for name in named if self._changed[name] is not False}
        self.states = [self._state(name, each) for name, each in named.items()]

    def _state(self, name: str, parameter: Parameter) -> ParameterState:
        entry = self.run.ledger.entry(parameter)
        state = replace(entry.state(True, True), name=name, size=entry.size or _size(parameter))
        return replace(state, status=self._status(name, entry, state.status))

    def _status(self, name: str, entry: LeafEntry, seen: Status) -> Status:
        if seen in (Status.FROZEN, Status.UNREACHED, Status.ZERO, Status.NON_FINITE):
            return seen
        if not self._needs_step:
            return Status.LEARNING
        if not (entry.steps or entry.by_hand):
            return Status.NOT_IN_OPTIMIZER
        # Such as LoRA's A, which moves from the second step on.
        is_waiting = entry.is_behind_a_gate and not entry.nonzero
        return Status.LEARNING if is_waiting or _layer(name) in self._moving_layers else Status.NOT_UPDATED

    def complaints(self, expected: set[int]) -> list[str]:
        idle: dict[Status, list[str]] = defaultdict(list)
        unwanted = self._strangers()
        for state in self.states:
            if id(parameter := self._named[state.name]) in expected:
                idle[state.status].append(state.name)
            elif self._trains(state, self.run.ledger.entry(parameter)):
                unwanted.append(state.name)
        found = [
            f"{counted(len(names), 'parameter')} did not train, because {why}:\n{listing(names)}"
            for status, why in REASONS.items()
            if (names := idle[status])
        ]
        if unwanted:
            found.append(f"{counted(len(unwanted), 'other parameter')} trained:\n{listing(unwanted)}")
        return found

    def _trains(self, state: ParameterState, entry: LeafEntry) -> bool:
        """An optimizer also moves a frozen weight that has an old gradient. An average does not count."""
        changed = self._changed[state.name]
        if self._needs_step and changed is not None and not entry.is_behind_a_gate:
            return changed and bool(entry.steps or entry.has_gradient)
        return state.status is Status.LEARNING

    def _strangers(self) -> list[str]:
        """Those that trained, and are neither in the model nor among the parts."""
        ledger = self.run.ledger
        known = {ledger.entry(each) for each in self._named.values()}
        trained = (e for e in ledger.entries if e.is_parameter and e.nonzero and (e.fed or e.by_hand))
        return [f"{each.name or 'one'} (outside the model)" for each in trained if each not in known]


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _size(parameter: Parameter) -> int:
    return 0 if torch.nn.parameter.is_lazy(parameter) else parameter.numel()
