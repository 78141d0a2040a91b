"""Turning the deep tier on and off: by the schedule, and around compiled code."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import NamedTuple

import torch
from torch.nn import Module, Parameter

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.modes import has_other_modes, is_on_this_thread
from gradlint.trace.hooks.patches import add_hook
from gradlint.trace.provenance.compiled import GraphReader
from gradlint.trace.run import Run
from gradlint.trace.tiers.mode import DeepTierMode
from gradlint.trace.tiers.quiet import QuietParts
from gradlint.trace.tiers.replicas import Replicas
from gradlint.trace.tiers.schedule import Schedule

MOST_GRAPHS = 256


class PausedTier(NamedTuple):
    """The state of the deep tier before compiled code started, to go back to when it ends."""

    thread: int
    was_deep: bool
    had_mode: bool
    steps: int


class TierSwitcher:
    # The phases set these.
    before_forward: Callable[[Module, object], None]
    after_compiled_code: Callable[[], None]

    def __init__(self, run: Run) -> None:
        self.run, self.schedule, self.mode = run, Schedule(run), DeepTierMode(run)
        self.replicas, self.quiet = Replicas(run, self.mode), QuietParts(run, self.mode)
        self._aside: PausedTier | None = None

    def choose(self) -> None:
        run = self.run
        if get_ident() != run.thread or run.in_backward or self._aside:
            return
        is_due = run.is_observing and self.schedule.is_due()
        if is_due and not has_other_modes():  # one that is left would take ours off instead
            self.enter_deep()
        elif self.mode.active and (not run.is_observing or self.schedule.is_over()):
            self.leave_deep()
            run.provenance.tags.clear()
            run.ledger.forget_inputs()
            run.changed_at = 0

    def look_now(self) -> None:
        run = self.run
        if get_ident() == run.thread and not (run.in_backward or self._aside or has_other_modes()):
            self.enter_deep()
            run.timeline.mark(run.frames.caller())

    def enter_deep(self) -> None:
        run = self.run
        self.schedule.extend()
        if not run.is_deep:
            run.window, run.is_due_deep = run.window + 1, True
            run.timeline.resume()
            self._hook_deeply()
            self.mode.push_on()

    def leave_deep(self) -> None:
        was_deep, self.run.is_deep, self.run.is_due_deep = self.run.is_deep, False, False
        self.mode.take_off()
        self.quiet.forget()
        self.run.deep.close()
        if was_deep:
            self.run.timeline.pause()

    def _hook_deeply(self) -> None:
        add_hook(self.run.deep, internals.BEFORE_MODULES, self.before_forward)
        self.mode.patch()
        self.replicas.patch()
        self.run.is_deep = self.run.is_observing

    def step_aside(self, is_compiled: bool) -> None:
        """For as long as compiled code runs. During a backward pass the mode is off the stack already."""
        run = self.run
        run.is_compiled |= is_compiled and not self.mode.is_updating  # an optimizer's sums hide nothing
        for stop in run.before_compiled_code:
            stop()
        if self._aside is None and (get_ident() == run.thread or run.in_backward):
            if self.quiet.skipped:
                self.mode.put_back()
            self.quiet.forget()
            self._aside = PausedTier(get_ident(), run.is_deep, is_on_this_thread(self.mode), run.steps)
            if self._aside.had_mode:
                self.mode.take_off()
            run.is_deep = False
            run.deep.close()

    def step_back(self) -> None:
        self.after_compiled_code()
        if (aside := self._aside) and aside.thread == get_ident():
            self._aside = None
            if aside.was_deep:
                self._hook_deeply()
                if aside.had_mode:
                    self.mode.push_on()
            if aside.steps != self.run.steps:
                self.choose()

    def note_graph(self, nodes: list[torch.fx.Node], inputs: list[object]) -> None:
        run = self.run
        if torch.is_grad_enabled() and run.is_observing and len(run.compiled_graphs) < MOST_GRAPHS:
            for parameter in (each for each in inputs if type(each) is Parameter):
                run.ledger.entry(parameter).is_compiled = True
            run.compiled_graphs.append(GraphReader(run.frames, run.provenance.reach.of).read(nodes, inputs))

    def note_eager_call(self) -> None:
        self.run.trace.ran_eagerly = True
