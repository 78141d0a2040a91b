"""Stopping a program that has done all that a diagnosis needs."""

from __future__ import annotations

import sys

from gradlint.core.text import counted
from gradlint.trace.lines.frames import outwards
from gradlint.trace.run import Run
from gradlint.trace.startup import Stop, insisting


class Halts:
    def __init__(self, run: Run, most_idle_passes: int | None) -> None:
        self.run, self._most_idle_passes = run, most_idle_passes
        self._has_halted = False

    def after_pass(self) -> None:
        if self._most_idle_passes and self.run.idle_passes >= self._most_idle_passes:
            self._halt(self.run.idle_passes, "backward pass", " with no optimizer step")

    def after_step(self) -> None:
        run = self.run
        if run.last_step and run.trace.steps >= run.last_step:
            self._halt(run.trace.steps, "optimizer step")
        if run.last_step and run.hopeless_skips:
            self._halt(run.hopeless_skips, "skipped step", " in a row")

    def _halt(self, count: int, noun: str, more: str = "") -> None:
        when = f"after {counted(count, noun)}{more}"
        if self._has_halted:
            users = filter(self.run.frames.is_user, outwards(sys._getframe()))
            self.run.cheap.callback(insisting(Stop(when), users))
        self._has_halted = True
        raise Stop(when)
