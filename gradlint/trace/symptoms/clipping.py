"""Clipping that no step applies, that sees scaled gradients or one shard, or that is given nothing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, scalers, tree
from gradlint.trace.lines.frames import mentions
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, grad_of, parameters_of
from gradlint.trace.run import OptimizerStep, Run, Watcher

ONLY_MEASURES = 1e4  # a limit this high is there to get the norm
FIRST_CLIPS = 16  # of each line; later ones show nothing new


class ClippingWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._fates: dict[Span, Counter[str]] = defaultdict(Counter)
        self._open: dict[
            Span, set[LeafEntry]
        ] = {}  # clipped since the last backward pass, and not yet stepped
        self._stepped: set[LeafEntry] = set()  # since the last backward pass
        self._stepped_at: Span | None = None

    def start(self) -> None:
        # `clip_grad_norm_` looks this up when it runs, so it is seen however the program imported it.
        self.run.before(*internals.CLIPS_BY_NORM, self._clipping)
        self.run.before(torch.nn.utils, "clip_grad_value_", self._clipping_values)
        self.run.before(torch.amp.GradScaler, "unscale_", self._unscaling)
        self.run.before(torch.amp.GradScaler, "step", self._unscaling)

    def _clipping_values(self, parameters: Any, clip_value: float, *_: Any, **__: Any) -> None:
        """Looking into an iterator would use it up, so it is taken to hold all that has a gradient."""
        if not isinstance(parameters, Sequence | torch.Tensor):
            optimizers = self.ledger.optimizers.items()
            parameters = [each for optimizer, _ in optimizers for each in parameters_of(optimizer)] or None
        if parameters is not None:
            self._clipping(parameters, clip_value, is_norm=False)

    def _clipping(self, parameters: Any, max_norm: Any, *_: Any, is_norm: bool = True, **__: Any) -> None:
        frame = self.run.frames.direct_caller()
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        if frame is None or not isinstance(parameters, Sequence):
            return
        fates = self._fates[at := self.run.frames.span(frame)]
        if fates["all"] >= FIRST_CLIPS or (isinstance(max_norm, int | float) and max_norm >= ONLY_MEASURES):
            return
        fates["all"] += 1
        entries = {self.ledger.entry(each) for each in parameters if grad_of(each) is not None}
        if not parameters:
            fates["spent"] += 1
        elif not entries:
            fates["before-backward"] += not self.run.by_deepspeed
        elif entries <= self._stepped:
            fates["after-step"] += 1
        else:
            self._open[at] = entries
            fates["knows-scale"] += mentions(frame, frozenset({"get_scale"}))
            fates["shard"] += is_norm and any(map(internals.is_flattened, parameters)) and self._is_split()

    def _is_split(self) -> bool:
        wrappers = (
            each
            for root in self.run.models.roots()
            for each in tree.modules(root)
            if "sharding_strategy" in vars(each)
        )
        return any(str(each.sharding_strategy).rpartition(".")[2] != "NO_SHARD" for each in wrappers)

    def _unscaling(self, scaler: Any, optimizer: Optimizer | None = None, *_: Any, **__: Any) -> None:
        record = self.ledger.optimizers.get(optimizer) if optimizer else None
        is_scaled = scalers.scale_on(scaler, optimizer) is not None
        for at, entries in list(self._open.items()):
            if record is None or not entries.isdisjoint(record.entries):
                self._fates[at]["scaled" if is_scaled else "applied"] += 1
                del self._open[at]

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        for at in self._open:
            self._fates[at]["partial"] += 1
        self._open, self._stepped = {}, set()

    def on_step(self, step: OptimizerStep) -> None:
        if self._fates or step.record.steps < FIRST_CLIPS:
            self._stepped.update(step.entries)
            self._stepped_at = step.record.stepped_at
        for at in [at for at, entries in self._open.items() if not entries.isdisjoint(step.entries)]:
            self._fates[at]["applied"] += 1
            del self._open[at]

    def conclude(self) -> None:
        for at, fates in self._fates.items():
            if fates["all"]:
                self._judge(at, fates, counted(fates["all"], "call"))

    def _judge(self, at: Span, fates: Counter[str], calls: str) -> None:
        log, total = self.log, fates["all"]
        steps = [(self._stepped_at, "the optimizer steps here")]
        if fates["spent"] and not fates["applied"] > 1:
            log.fault("GL507", "spent", at, f"{fates['spent']} of {calls} got no parameters")
        elif fates["scaled"] and not fates["knows-scale"]:
            log.fault(
                "GL506",
                "scaled",
                at,
                f"{fates['scaled']} of {calls} came before the scaler unscaled the gradients",
            )
        elif fates["shard"]:
            log.fault(
                "GL808", "shard", at, f"{fates['shard']} of {calls} got this rank's shard of the gradients"
            )
        elif fates["after-step"] == total:
            log.fault(
                "GL505",
                "after-step",
                at,
                f"all {calls} came after the step had applied the gradients",
                None,
                steps,
            )
        elif fates["before-backward"] == total and self._stepped_at and not log.has_fault:
            log.fault(
                "GL505", "before-backward", at, f"in all {calls}, no parameter had a gradient", None, steps
            )
        elif fates["applied"] == total:
            for code in ("GL505", "GL507"):
                log.note(code, Weight.HARMLESS, f"a step applied the clipped gradients after all {calls}", at)
        elif fates["applied"] < total:
            evidence = (
                f"after {total - fates['applied']} of {calls}, no step applied the gradients as they were"
            )
            log.note("GL505", Weight.SYMPTOM, evidence, at)
