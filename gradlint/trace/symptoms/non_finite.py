"""Gradients that are not finite: the first that a step applies, or those whose steps keep being skipped."""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from gradlint.core.finding import Span
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, scalers
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import LeafEntry, grad_of, parameters_of
from gradlint.trace.records.log import BACKWARD, named
from gradlint.trace.records.meter import Readings, are_finite
from gradlint.trace.run import OptimizerStep, Run, Watcher
from gradlint.trace.symptoms.probes import NonFiniteSearch

PROBED_STEPS = 3
MOST_EXAMINED = 8  # losses that are NaN; a loop may throw their gradients away
HOST_FLOATS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
HUGE_SCALE = 2.0**64  # a smaller one overflows only float16
# Steps that a scaler skips in a row:
FEW_SKIPS = 3  # more than a bad batch or a raised scale explains
MANY_SKIPS = 8  # more than it takes to adjust a scale that has worked
MOST_SKIPS = 24  # by then the usual scale is far below one


@dataclass
class SkipStreak:
    """A scaler's steps with one optimizer, and the latest of them that it skipped."""

    entries: list[LeafEntry] = field(default_factory=list)
    who: str = "the scaler"
    scaler: int = 0  # its id
    steps: int = 0
    skips: int = 0
    scale: float = math.inf  # at the latest skip
    is_seeking: bool = True  # that scale was above one and falling, so a lower one may do
    has_worked: bool = False  # this scaler has let a step through
    backward: Span = field(default_factory=lambda: Span(""))
    search: NonFiniteSearch = field(default_factory=NonFiniteSearch)
    spoilt: dict[LeafEntry, float] = field(default_factory=dict)

    def add(self, scaler: int, scale: float, is_skipped: bool, search: NonFiniteSearch) -> None:
        self.steps += 1
        self.has_worked = not is_skipped or (self.has_worked and scaler == self.scaler)
        self.scaler = scaler
        if not is_skipped:
            self.skips, self.scale, self.search, self.spoilt = 0, math.inf, NonFiniteSearch(), {}
            return
        self.skips, self.is_seeking, self.scale = self.skips + 1, 1 < scale < self.scale, scale
        if search.probes and (search.is_no_overflow or not self.is_sure):  # a lower scale hides less
            self.search = search

    @property
    def is_sure(self) -> bool:
        """Whether no scale would have saved the step."""
        return self.search.is_no_overflow and self.scale < HUGE_SCALE

    @property
    def is_hopeless(self) -> bool:
        return self.skips >= MOST_SKIPS and (self.is_sure or not self.is_seeking)

    @property
    def ends_badly(self) -> bool:
        """If the run ends here."""
        if self.skips >= MANY_SKIPS and (self.has_worked or not self.is_seeking):
            return True
        return self.is_sure and self.skips >= min(FEW_SKIPS, self.steps)


class NonFiniteWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._search, self._has_stepped = NonFiniteSearch(), False
        # By the first parameter, since a scaler may be given a wrapper, or a new optimizer for each epoch.
        self._streaks: dict[LeafEntry, SkipStreak] = defaultdict(SkipStreak)
        self._hopeless: SkipStreak | None = None  # a copy, since the run may still recover
        self._is_reported, self._examined = False, 0

    def _is_searching(self) -> bool:
        """One search serves every optimizer that steps before the next pass."""
        if self._has_stepped:
            self._search, self._has_stepped = NonFiniteSearch(), False
        steps, last = self.run.trace.steps, self.run.last_step or math.inf
        is_due = steps < PROBED_STEPS or steps >= last - PROBED_STEPS or self.run.is_skipping
        return is_due and self.run.is_deep and not self._is_reported

    def on_call(self, call: TorchCall) -> None:
        if call.at and call.outputs and call.outputs[0].requires_grad and self._is_searching():
            self._search.probe_call(self.run, call)

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        run = self.run
        if self._is_searching():
            if run.has_scaler:
                self._search.probe_losses(run, roots)
        elif not (self._is_reported or run.has_scaler):
            self._search.probe_end(run, roots)
            if self._examined < MOST_EXAMINED and any(map(_is_nan_at_hand, roots)):
                self._examined += 1
                with suppress(RuntimeError):  # a saved tensor is gone, which the backward pass will say
                    self._search.examine(run, roots)

    def on_step(self, step: OptimizerStep) -> None:
        self._has_stepped, number, at = True, self.run.steps + 1, self.run.backward_at
        step.on_measured.append(partial(self._applied, step.entries, number, at, self._search))

    def _applied(
        self, entries: list[LeafEntry], step: int, at: Span, search: NonFiniteSearch, readings: Readings
    ) -> None:
        if not (self._is_reported or are_finite(readings)):
            evidence = f"at step {step}, {_described(_spoilt(entries, readings))}"
            cause = search.cause or search.line_of_singular(self.run)
            evidence += (
                f"; it began at `{search.singular[1]}`" if search.singular and not search.cause else ""
            )
            self._report(entries, step, cause, at, evidence)

    def after_scaler(self, scaler: object, optimizer: Any) -> None:
        run, self._has_stepped = self.run, True
        if not (overflows := scalers.overflows(scaler, optimizer)):
            return
        parameters = parameters_of(optimizer)
        streak = self._streaks[self.ledger.entry(parameters[0])]
        if not streak.entries or (streak.skips and run.is_skipping):
            streak.entries = list(map(self.ledger.entry, parameters))
            run.meter.largest(list(map(grad_of, parameters)), partial(_note_spoilt, streak, streak.entries))
        then = partial(self._scaled, streak, id(scaler), run.backward_at, self._search)
        run.meter.largest([internals.loss_scale(scaler), *overflows], then)

    def after_engine(self, engine: Any, is_skipped: bool) -> None:
        run, self._has_stepped = self.run, True
        record = self.ledger.optimizers.get(getattr(engine.optimizer, "optimizer", engine.optimizer))
        if not (record and record.entries):
            return
        streak, scale = self._streaks[record.entries[0]], float(getattr(engine.optimizer, "loss_scale", 1))
        streak.who, streak.entries = "DeepSpeed", record.entries
        if is_skipped:
            run.meter.largest(
                list(map(run.arrivals.take, record.entries)), partial(_note_spoilt, streak, record.entries)
            )
            self._search.probes += 1
            self._search.is_no_overflow |= not engine.fp16_enabled()
        self._scaled(streak, id(engine), run.backward_at, self._search, [scale, is_skipped])

    def _scaled(
        self, streak: SkipStreak, scaler: int, at: Span, search: NonFiniteSearch, readings: Readings
    ) -> None:
        run, (scale, *overflows) = self.run, readings
        streak.add(scaler, scale or 0.0, any(overflows), search)
        streak.backward = at
        run.wants_depth |= streak.skips in (FEW_SKIPS, MOST_SKIPS - 1) and not run.is_deep
        if streak.is_hopeless:
            run.log.has_news |= not self._hopeless
            run.hopeless_skips, self._hopeless = streak.skips, replace(streak)
        run.is_skipping = not run.hopeless_skips and any(each.skips for each in self._streaks.values())

    def conclude(self) -> None:
        if self._hopeless:
            self._report_skips(self._hopeless)
        if self.run.is_going_on:
            return
        for streak in self._streaks.values():
            if streak.ends_badly:
                self._report_skips(streak)
            elif streak.skips == streak.steps and not self._is_reported:
                steps = counted(streak.steps, "step")
                self.log.gap(f"a scaler was still seeking its scale after {steps}, and had applied none")

    def _report_skips(self, streak: SkipStreak) -> None:
        first = streak.steps - streak.skips + 1
        evidence = f"{streak.who} skipped {counted(streak.skips, 'step')} in a row from step {first}"
        evidence += f", the last at a scale of {streak.scale:g}" if streak.scale != 1 else ""
        evidence += f"; {_described(streak.spoilt)}" if streak.spoilt else ""
        self._report(streak.entries, first, streak.search.cause, streak.backward, evidence)
        for entry, value in streak.spoilt.items():
            entry.gradient, entry.reached = value, True

    def _report(
        self, entries: list[LeafEntry], step: int, cause: Span | None, at: Span, evidence: str
    ) -> None:
        self.log.explained.update(entries)
        if not self._is_reported:
            self._is_reported, message = not self.run.is_going_on, "operation" if cause else "backward"
            self.log.fault("GL111", message, cause or at, evidence, None, [(at, BACKWARD)], step=step)


def _is_nan_at_hand(loss: torch.Tensor) -> bool:
    """Only for a loss in the host's memory, which can be read with no wait for a device."""
    kind = HOST_FLOATS.get(loss.dtype) if type(loss) is torch.Tensor and loss.is_cpu else None
    address = loss.data_ptr() if kind and loss.numel() == 1 and loss.layout is torch.strided else 0
    return bool(kind and address and math.isnan(kind.from_address(address).value))


def _note_spoilt(streak: SkipStreak, entries: list[LeafEntry], readings: Readings) -> None:
    streak.spoilt = _spoilt(entries, readings)


def _spoilt(entries: list[LeafEntry], readings: Readings) -> dict[LeafEntry, float]:
    pairs = zip(entries, readings, strict=True)
    return {entry: value for entry, value in pairs if value and not math.isfinite(value)}


def _described(spoilt: dict[LeafEntry, float]) -> str:
    value = "NaN" if any(map(math.isnan, spoilt.values())) else "infinite"
    return f"the gradient of {named(spoilt)} was {value}"
