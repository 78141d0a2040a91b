"""Turning the deep tier on and off: by the schedule, and around compiled code."""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from typing import NamedTuple

from torch.nn import Module

from gradlint.trace.hooks.modes import has_other_modes, is_on_this_thread
from gradlint.trace.hooks.patches import add_module_hook
from gradlint.trace.run import Run
from gradlint.trace.tiers.mode import DeepTierMode
from gradlint.trace.tiers.replicas import Replicas
from gradlint.trace.tiers.schedule import Schedule


class PausedTier(NamedTuple):
    """The state of the deep tier before compiled code started, to go back to when it ends."""

    thread: int
    was_deep: bool
    had_mode: bool


class TierSwitcher:
    def __init__(
        self,
        run: Run,
        mode: DeepTierMode,
        replicas: Replicas,
        before_forward: Callable[[Module, object], None],
    ) -> None:
        self.run, self.schedule = run, Schedule(run)
        self._mode, self._replicas, self._before_forward = mode, replicas, before_forward
        self._aside: PausedTier | None = None

    def choose(self) -> None:
        run = self.run
        if get_ident() != run.thread or run.in_backward or self._aside:
            return
        is_due = run.is_observing and self.schedule.is_due()
        if is_due and not has_other_modes():  # one that is left would take ours off instead
            self.enter_deep()
        elif self._mode.active and (not run.is_observing or self.schedule.is_over()):
            self.leave_deep()
            run.provenance.tags.clear()

    def enter_deep(self) -> None:
        run = self.run
        self.schedule.extend()
        if not run.is_deep:
            run.window += 1
            run.timeline.resume()
            self._hook_deeply()
            self._mode.push_on()

    def leave_deep(self) -> None:
        was_deep, self.run.is_deep = self.run.is_deep, False
        self._mode.take_off()
        self.run.deep.close()
        if was_deep:
            self.run.timeline.pause()

    def _hook_deeply(self) -> None:
        add_module_hook(self.run.deep, self._before_forward)
        self._mode.patch()
        self._replicas.patch()
        self.run.is_deep = self.run.is_observing

    def step_aside(self, is_compiled: bool) -> None:
        """For as long as compiled code runs. During a backward pass the mode is off the stack already."""
        run = self.run
        run.is_compiled |= (
            is_compiled and not self._mode.is_updating
        )  # an optimizer's arithmetic hides nothing
        if self._aside is None and (get_ident() == run.thread or run.in_backward):
            self._aside = PausedTier(get_ident(), run.is_deep, is_on_this_thread(self._mode))
            if self._aside.had_mode:
                self._mode.take_off()
            run.is_deep = False
            run.deep.close()

    def step_back(self) -> None:
        if (aside := self._aside) and aside.thread == get_ident():
            self._aside = None
            if aside.had_mode and self.schedule.is_over():  # its steps may have been in the compiled code
                self.run.timeline.pause()
            elif aside.was_deep:
                self._hook_deeply()
                if aside.had_mode:
                    self._mode.push_on()
