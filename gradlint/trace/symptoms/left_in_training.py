"""A validation pass that runs in train mode."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch.nn import Module

from gradlint.core.finding import Span
from gradlint.trace.hooks import tree
from gradlint.trace.hooks.calls import LOSSES
from gradlint.trace.keepers.listening import Listening
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.log import SWITCHED_OFF
from gradlint.trace.run import OptimizerStep, Run, Watcher

SCORES = {*LOSSES, "eq", "__eq__", "sub", "__sub__"}  # these compare a prediction with what is right
MOST_LOOKS = 2  # at one place where gradients are switched off


class Validation(NamedTuple):
    switch: Span
    call: Span
    kinds: str
    step: int


class ValidationWatcher(Watcher):
    """A model that trains is run without gradients and scored, and its mode has not been chosen for that."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._listening = Listening(run, self._called)
        self._looks: Counter[Span] = Counter()
        self._switch: Span | None = None
        self._is_chosen = False  # train mode, since the last step
        self._seen: set[int] = set()  # the ids of the modules that have been looked at since the switch
        self._running: Validation | None = None
        self._scored: dict[Validation, Span] = {}

    def before_mode(self, module: Module, trains: bool) -> None:
        self._is_chosen |= trains

    def on_grad_off(self, at: Span) -> None:
        if self.run.steps and self._looks[at] < MOST_LOOKS:
            self._looks[at] += 1
            self._switch, self._seen = at, set()
            self._listening.start()

    def _called(self, module: Module) -> None:
        if torch.is_grad_enabled():
            return self._listening.stop()
        if id(module) in self._seen or not self._switch:
            return
        self._seen.update(map(id, parts := tree.modules(module)))
        is_trained = any(self.ledger.entry(each).fed for each in tree.parameters(module))
        kinds = {f"`{type(each).__name__}`" for each in parts if each.training and tree.minds_its_mode(each)}
        if kinds and is_trained and module.training and not self._is_chosen:
            self._listening.stop()
            self._running = Validation(
                self._switch, self.run.here(), " and ".join(sorted(kinds)), self.run.steps
            )
            self.run.look_now()

    def on_call(self, call: TorchCall) -> None:
        if self._running and call.name in SCORES and call.outputs and not call.outputs[0].requires_grad:
            sides = [
                any(cut.upstream and cut.switch == self._running.switch for cut in each.tag.used)
                for each in call.operands[:2]
            ]
            if sides.count(True) == 1 and len(sides) == 2 and (at := self.run.timeline.latest):
                self._scored[self._running], self._running = at, None

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        self._running = None

    def on_step(self, step: OptimizerStep) -> None:
        self._is_chosen = False
        self._listening.stop()

    def conclude(self) -> None:
        """What feeds a loss that trains, such as a choice of hard examples, is no validation."""
        feeding = {cut.switch for loss in self.run.losses.values() for cut in loss.cuts}
        for seen, scored_at in self._scored.items():
            if seen.switch not in feeding:
                evidence = f"after step {seen.step} this ran with {seen.kinds} in train mode, and was scored"
                way = [(seen.switch, SWITCHED_OFF), (scored_at, "the result is scored here")]
                self.log.fault("GL902", "training", seen.call, evidence, None, way, [seen.call, seen.switch])
