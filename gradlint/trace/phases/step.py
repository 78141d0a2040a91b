"""An optimizer's steps, whether plain, scaled, skipped or compiled, and the clearing of gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module
from torch.optim import Optimizer

from gradlint.trace.hooks import internals, scalers
from gradlint.trace.hooks.patches import add_hook, wrap
from gradlint.trace.keepers.shards import DEEPSPEED
from gradlint.trace.keepers.steps import describe_step
from gradlint.trace.phases.halts import Halts
from gradlint.trace.records.ledger import is_torchs_own
from gradlint.trace.run import Run
from gradlint.trace.startup import Stop
from gradlint.trace.tiers.switcher import TierSwitcher

STEPS_PER_WAIT = 16  # for the cheap tier's readings


class StepPhase:
    def __init__(
        self, run: Run, tiers: TierSwitcher, halts: Halts, on_news: Callable[[], None] | None
    ) -> None:
        """`on_news` is called after the first step, after a visit of the deep tier, and after a new fault."""
        self.run, self._tiers, self._mode = run, tiers, tiers.mode
        self._halts, self._on_news = halts, on_news
        self.compiled: list[Optimizer] = []  # whose steps in compiled code are not yet counted
        self._scaler: object = None  # that is taking a step
        self._updates = 0
        self._told_in = 0  # the window of the deep tier

    def hook(self) -> None:
        patches = self.run.cheap
        add_hook(patches, internals.BEFORE_STEPS, self._before_step)
        add_hook(patches, internals.AFTER_STEPS, self._after_step)
        wrap(patches, torch.amp.GradScaler, "step", self._scaled_step)
        self.run.after_import(
            DEEPSPEED, lambda found: wrap(patches, found.DeepSpeedEngine, "step", self._engine_step)
        )
        self._tiers.after_compiled_code = self.count_compiled

    def hook_clearing(self) -> None:
        for owner in (Optimizer, Module):
            wrap(self.run.cheap, owner, "zero_grad", self._clearing)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            self.run.contained(self._begin, optimizer, args, kwargs)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            # Dynamo repeats this after each run of its graph. A call of ours would break the graph in two.
            self.compiled.append(optimizer)
        else:
            self.run.contained(self._finish, optimizer, args, kwargs)
            self._end_update()

    def _end_update(self) -> None:
        if not self._scaler:
            self.run.contained(self._between_steps)
            self.run.contained(self._halts.after_step)

    def _clearing(self, zero_grad: Callable[..., None], owner: Any, /, *args: Any, **kwargs: Any) -> None:
        run = self.run
        if self.compiled:
            run.contained(self.count_compiled)
        if run.is_deep and isinstance(owner, Optimizer):
            self._mode.unwatched(zero_grad, owner, *args, **kwargs)
        else:
            zero_grad(owner, *args, **kwargs)
        run.safely(self._note_clearing, owner)

    def _note_clearing(self, owner: Optimizer | Module) -> None:
        self.run.tell("after_clearing", owner, self.run.frames.here())

    def count_compiled(self) -> None:
        """At the first chance after them, so that their gradients are still there."""
        run = self.run
        while self.compiled:
            optimizer, run.has_compiled_steps = self.compiled.pop(0), True
            run.safely(run.tell, "before_update", optimizer)
            run.safely(self._note_step, optimizer, {}, True)
            run.safely(run.tell, "after_update", optimizer)
            if not self._scaler:
                self._between_steps()

    def _scaled_step(
        self, step: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A step that is skipped reaches no hook, unless the optimizer is fused."""
        run, outer = self.run, self._scaler
        try:
            self._scaler = scaler
            result = step(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaler = outer
        run.safely(run.tell, "after_scaler", scaler, optimizer)
        try:
            self._end_update()
        except Stop:  # `update` will not run, and a program that swallows this must get to its next step
            run.contained(scalers.forget_step, scaler)
            raise
        return result

    def _engine_step(self, step: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed skips a step as a scaler does, at any precision."""
        steps, skips = engine.global_steps, engine.skipped_steps
        result = step(engine, *args, **kwargs)
        if engine.global_steps != steps:  # or else it is accumulating
            self.run.safely(self.run.tell, "after_engine", engine, engine.skipped_steps != skips)
        if engine.skipped_steps != skips:
            self._end_update()
        return result

    def _begin(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        run = self.run
        self._mode.is_updating = not _has_closure(args, kwargs)
        run.safely(run.tell, "before_update", optimizer)
        if self._mode.is_updating:
            run.safely(self._note_step, optimizer, kwargs, False)
            if self._mode.active and is_torchs_own(optimizer) and not run.in_backward:
                self._mode.lift()

    def _finish(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        run = self.run
        if not run.in_backward:
            self._mode.put_back()
        if _has_closure(args, kwargs):
            run.safely(self._note_step, optimizer, kwargs, True)
        self._mode.is_updating = False
        run.safely(run.tell, "after_update", optimizer)

    def _note_step(self, optimizer: Optimizer, kwargs: Any, is_done: bool) -> None:
        """Subclasses and ZeRO call `step` several times for one update, with no backward pass between."""
        run, trace = self.run, self.run.trace
        record, passes = run.ledger.optimizer_record(optimizer), trace.backward_passes
        if record.last_pass == passes and passes:
            return
        record.stepped_at = run.here()
        run.ledger.take_stock(optimizer, record)
        given = kwargs.get("grad_scaler")
        run.tell("on_step", describe_step(run, optimizer, record, given, self._scaler, is_done))
        record.steps, record.last_pass = record.steps + 1, passes
        record.pending.clear()
        run.steps, trace.steps = max(run.steps, record.steps), max(trace.steps, record.updates)
        run.idle_passes = 0

    def _between_steps(self) -> None:
        """A fused step counts until its reading shows that it was skipped, so the last one waits for that."""
        run, trace, last = self.run, self.run.trace, self.run.last_step or math.inf
        if not run.is_observing and (run.idle_passes or not trace.backward_passes):
            trace.steps += 1  # no record is kept after a fault, and stopping depends on this
        self._updates, run.idle_passes = self._updates + 1, 0
        if run.is_due_deep or run.is_skipping or trace.steps >= last or not self._updates % STEPS_PER_WAIT:
            run.safely(run.meter.flush)
        run.contained(self._tiers.choose)
        has_looked = not run.is_due_deep and self._told_in != run.window
        if self._on_news and (has_looked or run.log.has_news or self._updates == 1) and trace.steps < last:
            self._told_in = run.window if has_looked else self._told_in
            run.safely(self._on_news)


def _has_closure(args: Any, kwargs: Any) -> bool:
    """Lightning and L-BFGS run the forward and backward passes inside the step."""
    return any(map(callable, (*args[1:], *kwargs.values())))
