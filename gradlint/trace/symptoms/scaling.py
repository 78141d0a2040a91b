"""A GradScaler that the program drives itself, and leaves out of a backward pass, a step or the update."""

from __future__ import annotations

from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from gradlint.core.finding import Span
from gradlint.trace.records.ledger import BackwardRecord, grad_of, parameters_of
from gradlint.trace.run import Run, Watcher

NOT_UPDATED = "has already been called since the last update()"


class ScalingWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._scaled_at = WeakIdKeyDictionary()  # of each loss that `scale` has returned
        self._scalings: dict[BackwardRecord, Span | None] = {}  # None where a pass is only perhaps scaled
        self._is_by_hand = False  # the program asks for the factor, or a library scales for it
        self._is_in_a_step = False  # of a scaler's
        # Since the latest backward pass:
        self._has_scaled = False
        self._is_unscaled = False  # other than by a step
        self._scaler_steps: dict[int, Span] = {}  # by the optimizer's id

    def start(self) -> None:
        self.run.after(GradScaler, "scale", self._scaled)
        self.run.before(GradScaler, "get_scale", self._asked)
        self.run.before(GradScaler, "unscale_", self._unscaling)
        self.run.before(GradScaler, "step", self._stepping)

    def _scaled(self, result: object, scaler: GradScaler, *_: Any, **__: Any) -> None:
        self._has_scaled = True
        if scaler.is_enabled() and not self._is_by_hand:
            if isinstance(result, torch.Tensor) and (frame := self.run.frames.direct_caller()):
                self._scaled_at[result] = self.run.frames.span(frame)
            else:
                self._is_by_hand = True

    def _asked(self, scaler: GradScaler) -> None:
        self._is_by_hand = True

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        if self._has_scaled or any(each in self._scaled_at for each in roots):
            self._scalings[done] = self._scaled_at.get(roots[0]) if len(roots) == 1 else None
        else:
            self._scalings.pop(done, None)
        self._has_scaled = self._is_unscaled = False
        self._scaler_steps.clear()

    def _unscaling(self, scaler: GradScaler, *_: Any, **__: Any) -> None:
        self._is_unscaled |= not self._is_in_a_step

    def _stepping(self, scaler: GradScaler, optimizer: Any = None, *_: Any, **__: Any) -> None:
        self._is_in_a_step = True
        is_plain = type(scaler).scale is GradScaler.scale  # a subclass may scale unseen
        if not (scaler.is_enabled() and is_plain and self.run.frames.direct_caller()):
            return
        at = self._scaler_steps[id(optimizer)] = self.run.here()
        passes = self._pending(optimizer)
        if passes and self._scalings.keys().isdisjoint(passes) and not self._is_in_doubt():
            evidence = "no loss was scaled for this step"
            way = [(at, "the scaler divides the gradients here")]
            self.log.fault("GL513", "unscaled", passes[-1].span, evidence, None, way)

    def after_scaler(self, scaler: object, optimizer: Any) -> None:
        self._is_in_a_step = False

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_in_a_step or not self.run.has_scaler:
            return
        if stepped_at := self._scaler_steps.get(id(optimizer)):
            if any(grad_of(each) is not None for each in parameters_of(optimizer)):
                way = [(stepped_at, "the scaler steps it here")]
                self.log.fault("GL513", "twice", self.run.here(), "no backward pass came between", None, way)
            return
        scalings = list(map(self._scalings.get, self._pending(optimizer)))
        if scalings and all(scalings) and not (self._is_unscaled or self._is_in_doubt()):
            origin = [(scalings[-1], "the loss is scaled here")]
            self.log.fault("GL513", "scaled", self.run.here(), "nothing unscaled the gradients", None, origin)

    def after_clearing(self, owner: Optimizer | torch.nn.Module, at: Span | None) -> None:
        self._scaler_steps.clear()

    def on_error(self, error: BaseException, at: Span) -> None:
        if NOT_UPDATED in str(error):
            self.log.fault("GL513", "update", at, "the scaler raised")

    def _pending(self, optimizer: object) -> list[BackwardRecord]:
        record = self.ledger.optimizers.get(optimizer) if isinstance(optimizer, Optimizer) else None
        return list(record.pending) if record else []

    def _is_in_doubt(self) -> bool:
        return self._is_by_hand or self.run.is_compiled
