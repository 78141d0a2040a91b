"""A validation pass that runs in train mode."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import torch
from torch.nn import Module

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.trace.hooks import tree
from gradlint.trace.hooks.calls import LOSSES
from gradlint.trace.keepers.listening import Listening
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.log import SWITCHED_OFF
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import OptimizerStep, Run, Watcher
from gradlint.trace.symptoms import mode_layers

SCORES = {*LOSSES, "eq", "__eq__", "sub", "__sub__"}  # these compare a prediction with what is right
CHOICES = {"argmax", "max", "topk"}  # and these pick the class, for a score that may be computed out of sight
MOST_LOOKS = 2  # at one place where gradients are switched off
ON_TRAINING_DATA = "it was scored only against the labels that the model had just trained on"


class Validation(NamedTuple):
    switch: Span
    call: Span
    kinds: str
    step: int

    @property
    def evidence(self) -> str:
        return f"after step {self.step} this ran with {self.kinds} in train mode"


class ValidationWatcher(Watcher):
    """A model that trains is run without gradients and scored, and its mode has not been chosen for that."""

    calls = SCORES | CHOICES | mode_layers.DROPS

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._listening = Listening(run, self._called)
        self._looks: Counter[Span] = Counter()
        self._switch: Span | None = None
        self._chosen: set[Span | None] = set()  # the lines that have set train mode since the last step
        self._for_training: set[Span | None] = set()  # and those that a step has followed
        self._for_sampling: set[Span | None] = set()  # unless a pass without gradients came first
        self._suspects = [each.span for each in run.flagged("GL902")]
        self._seen: set[int] = set()  # the ids of the modules that have been looked at since the switch
        self._running: Validation | None = None
        self._drops: dict[tuple[Span, Span | None], None] = {}  # each with the switch of its pass
        self._passes: list[Validation] = []
        self._scored: dict[Validation, Span] = {}
        self._picked: dict[Validation, Span] = {}  # where a class is picked
        self._awaited: dict[Span, int] = {}  # the switches of these, with the step, until they run again
        self._at_every_step: set[Span] = set()
        self._labels: WeakTable[torch.Tensor, bool] = WeakTable()  # of the losses that train
        self._labelled_at = 0  # the steps before the latest of these
        self._on_training_data: set[Span] = set()  # switches

    def before_mode(self, module: Module, trains: bool) -> None:
        if trains:
            frame = mode_layers.setter(self.run.frames)
            self._chosen.add(frame and self.run.frames.span(frame))
        elif self._suspects and not self._looks[at := self.run.here()]:
            self._looks[at] += 1
            self.run.look_now()

    @property
    def _is_chosen(self) -> bool:
        """As for Monte Carlo dropout. A line that is there for training makes no choice for a validation."""
        return bool(self._chosen - self._for_training) or None in self._chosen

    def on_grad_off(self, at: Span) -> None:
        if self._awaited and (gap := self.run.steps - self._awaited.get(at, self.run.steps)):
            del self._awaited[at]
            if gap == 1:
                self._at_every_step.add(at)
        if self._chosen and self.run.steps:
            self._for_sampling |= self._chosen - self._for_training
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
        is_trained = any(each.fed or each.by_hand for each in map(self.ledger.entry, tree.parameters(module)))
        kinds = {
            f"`{type(each).__name__}`" for each in parts if each.training and mode_layers.minds_its_mode(each)
        }
        if kinds and is_trained and module.training and not self._is_chosen:
            self._listening.stop()
            self._running = Validation(
                self._switch, self.run.here(), " and ".join(sorted(kinds)), self.run.steps
            )
            self._passes.append(self._running)
            self.run.look_now()
            self.run.models.note_call(module, self._running.call)  # it began before the deep tier's hook

    def on_call(self, call: TorchCall) -> None:
        if call.outputs and call.outputs[0].requires_grad:
            # A loss that is not reduced may be masked, and so leave some of its labels for validation.
            is_whole = call.name in LOSSES and not call.outputs[0].dim()
            if is_whole and call.operands[1:] and type(call.operands[1].tensor) is torch.Tensor:
                self._labels[call.operands[1].tensor], self._labelled_at = True, self.run.steps
        elif self._running and call.outputs:
            self._note_score(call, self._running)
        if self._suspects and call.name in mode_layers.DROPS and not torch.is_grad_enabled():
            self._note_dropout(call)

    def _note_score(self, call: TorchCall, running: Validation) -> None:
        is_choice = call.name in CHOICES and call.outputs[-1].numel() > 1 and len(call.operands) == 1
        if not (is_choice or (call.name in SCORES and call.operands[1:])):
            return
        sides = [
            any(cut.upstream and cut.switch == running.switch for cut in each.tag.used)
            for each in call.operands[:2]
        ]
        if sides.count(True) != 1 or not (at := self.run.timeline.latest):
            return
        if is_choice:
            self._picked.setdefault(running, at)
            self._awaited[running.switch] = running.step
        elif self._is_training_data(call.operands[sides.index(False)].tensor, running):
            self._picked.pop(running, None)
            self._on_training_data.add(running.switch)
        else:
            self._scored[running], self._running = at, None

    def _is_training_data(self, labels: torch.Tensor, running: Validation) -> bool:
        """If the deep tier missed the latest step, an earlier look decides."""
        was_missed = self._labelled_at < running.step - 1
        return bool(self._labels.get(labels)) or (was_missed and running.switch in self._on_training_data)

    def _note_dropout(self, call: TorchCall) -> None:
        if call.kwargs.get("training") and call.kwargs.get("p"):
            switch = self.run.switches.latest
            self._drops[self.run.here(), switch.span if switch else None] = None

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        self._running = None

    def on_step(self, step: OptimizerStep) -> None:
        if self._chosen:
            self._for_training, self._chosen = self._for_training | (self._chosen - self._for_sampling), set()
        self._listening.stop()

    def conclude(self) -> None:
        """What feeds a loss that trains, such as a choice of hard examples, is no validation.

        Nor is a score on the batch just trained on, or a choice at every step, as of pseudo-labels.
        """
        feeding = {cut.switch for loss in self.run.losses.values() for cut in loss.cuts}
        picked = {seen: at for seen, at in self._picked.items() if seen.switch not in self._at_every_step}
        scored = picked | self._scored
        harmless = self._on_training_data - {seen.switch for seen in scored}
        for at in (at for at, switch in self._drops if switch not in harmless):
            self.log.note("GL902", Weight.SYMPTOM, "it dropped values in a pass without gradients", at)
        for seen in self._passes:
            if seen.switch in harmless:
                self.log.note("GL902", Weight.HARMLESS, ON_TRAINING_DATA, seen.switch, seen.call)
            else:
                self.log.note("GL902", Weight.SYMPTOM, seen.evidence, seen.switch)
        for seen, scored_at in scored.items():
            if seen.switch not in feeding:
                evidence = f"{seen.evidence}, and was scored"
                way = [(seen.switch, SWITCHED_OFF), (scored_at, "the result is scored here")]
                self.log.fault("GL902", "training", seen.call, evidence, None, way, [seen.call, seen.switch])
