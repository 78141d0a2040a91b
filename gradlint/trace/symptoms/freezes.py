"""Freezes that leave nothing to train, or that undo what the user asked for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import Module

from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, tree
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, parameters_of
from gradlint.trace.records.log import named, part
from gradlint.trace.records.models import named_parameters
from gradlint.trace.run import OptimizerStep, Run, Watcher

NOTHING_LEFT = "nothing is left to train here"


class FreezeWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._all_frozen: tuple[list[LeafEntry], Span] | None = None  # waits for a step that changes nothing
        self._last_layer: list[LeafEntry] = []

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        recent = self.run.models.recent() if self.run.is_deep else ()
        weighted = (module for module in recent if internals.own_parameters(module).keys())
        if (last := next(weighted, None)) is not None:
            self._last_layer = [self.ledger.entry(parameter) for parameter in tree.parameters(last)]

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        models = self.run.models
        if done.reached or len(roots) != 1 or (roots[0].requires_grad and not self.run.is_deep):
            return
        if not self.run.is_deep:
            held = [p for optimizer, _ in self.ledger.optimizers.items() for p in parameters_of(optimizer)]
            if entries := self._if_frozen(held):
                self._nothing_trains(entries, done.span, "the loss had no graph")
        elif not roots[0].is_leaf:  # it may lead to something else, such as an input that is optimized
            if entries := self._if_frozen(p for _, p in named_parameters(models.roots(only_recent=True))):
                self._all_frozen = entries, done.span
        elif not any(cut.upstream for cut in self.run.provenance.operand(roots[0]).tag.nearest):
            entries = self._if_frozen(p for _, p in named_parameters(models.in_use()))
            if entries:
                self._nothing_trains(entries, done.span, "the loss had no graph")

    def on_step(self, step: OptimizerStep) -> None:
        if self._all_frozen and not any(parameter.requires_grad for parameter in step.parameters):
            self._nothing_trains(*self._all_frozen, "the optimizer stepped with no gradient")
        self._all_frozen = None

    def on_error(self, error: BaseException, at: Span) -> None:
        if isinstance(error, ValueError) and "empty parameter list" in str(error):
            # A freeze is to blame only if every model in the caller's sight is frozen.
            in_sight = _with_attributes(list(self.run.frames.in_sight(error).values()))
            held = [each for each in in_sight if issubclass(type(each), Module)]
            models = self.run.models.roots(only_recent=True, beside=held)
            if entries := self._if_frozen(p for _, p in named_parameters(models)):
                self._nothing_trains(entries, at, "the optimizer got an empty list")

    def _if_frozen(self, parameters: Iterable[torch.Tensor]) -> list[LeafEntry]:
        parameters = list(parameters)
        return [] if any(p.requires_grad for p in parameters) else list(map(self.ledger.enlist, parameters))

    def _nothing_trains(self, entries: list[LeafEntry], at: Span, symptom: str) -> None:
        evidence = f"0 of {counted(len(entries), 'parameter')} require grad, and {symptom}"
        last = max((entry.frozen for entry in entries if entry.frozen), key=lambda o: o.time, default=None)
        code, message = "GL301", "frozen"
        if last and last.freezes_all:
            code, message = "GL704", "all"
        elif last and any(e.is_adapter and e.born_at == last.span for e in entries):
            code, message = "GL702", "all"
        span = last.span if last else None
        self.log.explained.update(entries)
        self.log.fault(
            code, message, span or at, evidence, None, [(at, NOTHING_LEFT)], [span], total=len(entries)
        )

    def conclude(self) -> None:
        by_line: dict[Span, list[LeafEntry]] = defaultdict(list)
        for entry in self.ledger.entries:
            if entry.frozen and not entry.trainable and entry not in self.log.explained:
                by_line[entry.frozen.span].append(entry)
        if self.run.trace.backward_passes:
            for span, entries in by_line.items():
                idle = [entry for entry in entries if not entry.has_gradient]
                self._by_adapters(span, [e for e in idle if e.frozen and e.frozen.by_adapters])
                if idle:
                    evidence = f"{named(idle)} were frozen here, and never got a gradient"
                    self.log.note("GL704", Weight.SYMPTOM, evidence, span)
        self._head()

    def _by_adapters(self, span: Span, idle: list[LeafEntry]) -> None:
        if not idle:
            return
        adapters = [entry for entry in self.ledger.entries if entry.is_adapter]
        undone = [e for e in idle if e.unfrozen and e.unfrozen.by_user and not e.is_adapter]
        groups = (
            group for record in self.ledger.optimizer_records if record.steps for group in record.groups
        )
        whole = [entry for group in groups if group and set(group) <= set(idle) for entry in group]
        if undone and undone[0].unfrozen:
            evidence = f"{named(undone)} had been unfrozen, were frozen again here, and never got a gradient"
            way = [(undone[0].unfrozen.span, "these were unfrozen before it")]
            self.log.fault("GL704", "injection", span, evidence, Severity.WARNING, way)
        elif whole and not adapters and whole[0].frozen and whole[0].frozen.freezes_all:
            evidence = f"a whole group of the optimizer, {named(whole)}, was frozen and never got a gradient"
            self.log.fault("GL704", "part", span, evidence, Severity.WARNING, what=part(whole))
        if loaded := [e for e in idle if e.is_adapter and e.born_at == span]:
            self.log.note(
                "GL702", Weight.SYMPTOM, f"{named(loaded)} were frozen, and never got a gradient", span
            )

    def _head(self) -> None:
        """The last layer of the forward pass, if adding adapters froze it."""
        head = self._last_layer
        if not head or any(entry.has_gradient or entry.trainable for entry in head):
            return
        frozen_at = next((e.frozen.span for e in head if e.frozen and e.frozen.by_adapters), None)
        evidence = f"the last layer of the forward pass, {part(head)}, was frozen and never got a gradient"
        self.log.note("GL705", Weight.SYMPTOM, evidence, frozen_at)
        others = [entry for entry in self.run.models.listed if not entry.trainable]
        is_on_a_loaded_model = sum(not entry.is_fresh for entry in others) > len(others) / 2
        is_new = all(entry.born and entry.is_fresh for entry in head)
        if frozen_at and is_new and is_on_a_loaded_model and not self.log.has_fault:
            way = [(head[0].born_at, "it is made here")]
            self.log.fault("GL705", "head", frozen_at, evidence, None, way, what=part(head))


def _with_attributes(values: list[Any]) -> list[Any]:
    """Also what instances hold, as in `self.model`."""
    instances = (each for each in values if type(each).__dictoffset__ and not callable(each))
    return [*values, *(v for each in instances for v in object.__getattribute__(each, "__dict__").values())]
