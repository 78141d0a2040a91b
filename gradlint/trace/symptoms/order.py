"""The order of backward, `zero_grad` and step."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import has_zero
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import BackwardRecord, OptimizerRecord, grad_of, parameters_of
from gradlint.trace.records.log import BACKWARD, diagnosis, named
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import OptimizerStep, Run, Watcher

CLEARS = ("zero_", internals.ZEROES_ALL, "fill_", "copy_", "grad=", "data=")
STEPS = "the optimizer steps here"
LOSS_HOOKS = facts.words("loss-hook", "training-step")
IDLE_PASSES = 8  # with no step at all; fewer may be an accumulation that the data ran out on


@dataclass
class GradientStats:
    """Counts of how one optimizer's gradients were applied, reused or cleared."""

    is_stale: bool = False  # they have been applied, and nothing has touched them since
    window: int = 0  # of the deep tier, which alone sees every way of touching them
    left: list[tuple[int, int] | None] = field(default_factory=list)  # by the step, beside compiled code
    weights: list[int] = field(default_factory=list)  # their versions, after a compiled step
    void_steps: int = 0  # compiled ones that wrote to no weight
    stale_steps: int = 0
    fresh_steps: int = 0
    lost: dict[Span, Span] = field(default_factory=dict)  # since its last step: backward -> where cleared
    empty: Counter[Span] = field(default_factory=Counter)  # clears that left a step with nothing
    partial: Counter[tuple[Span, Span]] = field(default_factory=Counter)  # clears inside an accumulation
    accumulations: int = 0  # steps that applied several passes of one line
    wasted: int = 0  # how often its own `zero_grad` threw a gradient away
    cleared_at: Span | None = None  # all of them, by a `zero_grad`
    is_attempted: bool = False  # a scaler skipped its step


class StepOrderWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._stats: dict[OptimizerRecord, GradientStats] = defaultdict(GradientStats)
        self._has_stepped = False  # any optimizer, since the last backward pass
        self._is_stepping = False

    def after_scaler(self, scaler: object, optimizer: Any) -> None:
        """It may have been given a wrapper of the optimizer."""
        self._has_stepped, first = True, [self.ledger.entry(p) for p in parameters_of(optimizer)[:1]]
        for record in self.ledger.optimizer_records:
            if record.entries[:1] == first:
                self._stats[record].is_attempted = True

    def after_clearing(self, owner: Optimizer | Module, at: Span | None) -> None:
        own = self.ledger.optimizer_record(owner) if isinstance(owner, Optimizer) else None
        for optimizer, record in self.ledger.optimizers.items():
            is_own = owner is optimizer
            if own and not is_own and record in self._stats and self._stats[record].is_stale:
                self._stats[record].is_stale = set(own.entries).isdisjoint(record.entries)
            if record.is_kept and (is_own or all(grad_of(p) is None for p in parameters_of(optimizer))):
                self._clear(record, self._stats[record], is_own, at or self.run.trace.start)

    def _clear(self, record: OptimizerRecord, stats: GradientStats, is_own: bool, at: Span) -> None:
        stats.is_stale, stats.cleared_at = False, at
        stats.wasted += is_own and bool(record.pending)
        for done in record.pending:
            done.discarded.add(record)
            if not self._has_stepped:
                stats.lost[done.span] = at
        record.pending.clear()

    def on_call(self, call: TorchCall) -> None:
        """Any other way of clearing, such as `p.grad = None` or `p.grad.data.zero_()`."""
        is_clear = call.name in CLEARS or (call.name[-4:] in ("mul_", "ul__") and has_zero(call.args))
        if is_clear and call.operands and any(stats.is_stale for stats in self._stats.values()):
            target = call.operands[0].tensor
            for optimizer, record in self.ledger.optimizers.items():
                if record in self._stats and self._stats[record].is_stale:
                    self._stats[record].is_stale = not any(
                        _is_gradient(target, p) for p in parameters_of(optimizer)
                    )

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        """Compiled code hides how a gradient is cleared, but not that it has changed."""
        if self.run.is_compiled and self.run.is_due_deep:
            for optimizer, record in self.ledger.optimizers.items():
                if record in self._stats and (stats := self._stats[record]).is_stale:
                    stats.is_stale = stats.left == _versions(optimizer)

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        self._has_stepped = self._is_stepping  # L-BFGS uses each gradient that its closure gives

    def before_update(self, optimizer: Optimizer) -> None:
        self._is_stepping = True

    def on_step(self, step: OptimizerStep) -> None:
        record, self._has_stepped = step.record, True
        if not record.is_kept:
            return
        stats = self._stats[record]
        is_watched = self.run.is_due_deep and stats.window == self.run.window
        if is_watched and record.pending and any(gradient is not None for gradient in step.gradients):
            stats.stale_steps += stats.is_stale
            stats.fresh_steps += not stats.is_stale
        if step.is_late:
            step.on_measured.append(partial(_note_leftover, stats))
            before, stats.weights = stats.weights, list(map(internals.version_of, step.parameters))
            is_empty = not (any(step.fed) or step.optimizer.defaults.get("fused"))  # which writes unseen
            stats.void_steps += bool(record.pending or stats.lost) and is_empty and before == stats.weights
        stats.accumulations += max(record.pending.values(), default=0) > 1
        if stats.lost:
            if not record.pending:
                stats.empty.update(set(stats.lost.values()))
            applied = {done.span for done in record.pending}
            stats.partial.update((span, at) for span, at in stats.lost.items() if span in applied)
            stats.lost.clear()

    def after_update(self, optimizer: Optimizer) -> None:
        self._is_stepping = False
        if (record := self.ledger.optimizer_record(optimizer)) in self._stats:
            is_kept = self.run.is_due_deep and any(grad_of(p) is not None for p in parameters_of(optimizer))
            self._stats[record].is_stale = is_kept
            self._stats[record].window = self.run.window if self.run.is_due_deep else 0
            self._stats[record].left = _versions(optimizer) if is_kept and self.run.is_compiled else []

    def conclude(self) -> None:
        self._no_backward()
        if self.run.by_deepspeed:
            return
        for record in self.ledger.optimizer_records:
            if record.steps and record.stepped_at:
                self._stepped(record, self._stats[record], record.stepped_at)
            elif not self._stats[record].is_attempted:
                self._never_stepped(record, self._stats[record])

    def _stepped(self, record: OptimizerRecord, stats: GradientStats, at: Span) -> None:
        steps, is_by_hand = counted(record.steps, "step"), any(entry.grad_is_read for entry in record.entries)
        self.log.note("GL504", Weight.HARMLESS, f"it took {steps}", record.made_at)
        again = f"{counted(stats.stale_steps, 'step')} applied the last step's gradients again"
        if stats.stale_steps and not stats.fresh_steps:
            self.log.fault("GL501", "missing", at, again)
        elif stats.stale_steps:
            self.log.note("GL501", Weight.SYMPTOM, again, at)
        elif stats.fresh_steps and stats.cleared_at:
            self.log.note(
                "GL501", Weight.HARMLESS, "the gradients were cleared between all steps seen in depth", at
            )
        if 1 < stats.void_steps == record.steps - 1 and record.steps not in stats.empty.values():
            evidence = f"{stats.void_steps} compiled steps after a backward pass found no gradient"
            self.log.explained.update(record.entries)
            self.log.fault(
                "GL502", "between", record.span or at, f"{evidence}; {diagnosis(0)} names the line", about=[]
            )
        for span, count in stats.empty.items():
            evidence = f"{count} of {steps} found no gradient, because this had cleared it"
            if count == record.steps and not any(entry.nonzero for entry in record.entries):
                self.log.explained.update(record.entries)
                self.log.fault("GL502", "between", span, evidence, related=[(at, STEPS)])
            self.log.note("GL502", Weight.SYMPTOM, evidence, span)
        for (backward, span), count in stats.partial.items():
            evidence = f"before {count} of {steps}, this cleared a gradient that had not been applied"
            if count > 1 and 2 * count > record.steps and not is_by_hand:
                self.log.fault(
                    "GL503", "periodic", span, evidence, related=[(backward, BACKWARD), (at, STEPS)]
                )
            self.log.note("GL503", Weight.SYMPTOM, evidence, span)
        if stats.accumulations and not stats.partial:
            evidence = f"{counted(stats.accumulations, 'step')} applied several batches, and lost none"
            self.log.note("GL503", Weight.HARMLESS, evidence, stats.cleared_at or at)

    def _never_stepped(self, record: OptimizerRecord, stats: GradientStats) -> None:
        idle = [entry for entry in record.entries if entry.reached and not entry.steps]
        if not idle or any(entry.by_hand for entry in idle):
            return
        passes, made_at = self.run.trace.backward_passes, record.made_at
        evidence = f"{named(idle)} got gradients, and no step followed in {counted(passes, 'backward pass')}"
        # A run that was cut short may not have come to the phase in which this optimizer steps.
        is_alone, is_whole = not self.run.trace.steps, not self.run.is_cut_short
        is_wasted = stats.wasted > 1 and (is_alone or is_whole)
        is_forgotten = is_alone and is_whole and passes >= IDLE_PASSES
        is_sure = (is_wasted or is_forgotten) and all(not e.layer or e.layer.is_training for e in idle)
        place = made_at or stats.cleared_at
        if is_sure and place and not any(entry.grad_is_read for entry in idle):
            self.log.explained.update(idle)
            way = [(stats.cleared_at, "the gradients are cleared here")]
            self.log.fault("GL504", "missing", place, evidence, None, way, [made_at, stats.cleared_at])
        self.log.note("GL504", Weight.SYMPTOM, evidence, made_at, stats.cleared_at)

    def _no_backward(self) -> None:
        """An optimizer stepped, with no backward pass in the whole run. A hook may be to blame."""
        trace = self.run.trace
        hooks = {code for _, code in self.run.timeline.ran.values() if code.co_name in LOSS_HOOKS}
        has_weights = any(entry.held and entry.layer for entry in self.ledger.entries)
        is_fed = trace.backward_passes or any(entry.fed for entry in self.ledger.entries)
        if is_fed or not trace.steps:
            return
        evidence = f"{counted(trace.steps, 'step')} had no backward pass"
        for record in self.ledger.optimizer_records:
            self.log.note("GL511", Weight.SYMPTOM, evidence, record.stepped_at)
        for code in hooks if has_weights else ():
            lines = self.run.frames.lines(code)
            self.log.explained.update(self.ledger.entries)
            self.log.fault("GL508", "traced", lines[0], evidence, about=lines)


def _note_leftover(stats: GradientStats, readings: Readings) -> None:
    stats.is_stale &= any(readings)


def _versions(optimizer: Optimizer) -> list[tuple[int, int] | None]:
    gradients = map(grad_of, parameters_of(optimizer))
    return [None if each is None else (id(each), internals.version_of(each)) for each in gradients]


def _is_gradient(target: torch.Tensor, parameter: torch.Tensor) -> bool:
    gradient = grad_of(parameter)
    if target is parameter or target is gradient:
        return True
    is_plain = gradient is not None and type(gradient) is type(target) is torch.Tensor
    return is_plain and internals.shares_memory(target, gradient)
