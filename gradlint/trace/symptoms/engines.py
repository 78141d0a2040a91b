"""A DeepSpeed engine that is stepped only at the end of each accumulation, which it counts by itself."""

from __future__ import annotations

from collections import Counter
from typing import Any

from gradlint.core.finding import Span
from gradlint.core.text import counted
from gradlint.trace.keepers.shards import DEEPSPEED
from gradlint.trace.run import Run, Watcher


class EngineWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._passes: Counter[int] = Counter()  # by the engine's id, since its last step
        self._late: Counter[tuple[Span, int]] = Counter()  # steps that came after a whole accumulation
        self._is_told = False  # where an accumulation ends

    def start(self) -> None:
        self.run.after_import(DEEPSPEED, self._patch)

    def _patch(self, module: Any) -> None:
        self.run.before(module.DeepSpeedEngine, "backward", self._backward)
        self.run.before(module.DeepSpeedEngine, "step", self._step)
        self.run.before(module.DeepSpeedEngine, "set_gradient_accumulation_boundary", self._told)

    def _told(self, *_: Any, **__: Any) -> None:
        self._is_told = True

    def _backward(self, engine: Any, *_: Any, **__: Any) -> None:
        self._passes[id(engine)] += 1

    def _step(self, engine: Any, *_: Any, **__: Any) -> None:
        passes, length = self._passes.pop(id(engine), 0), engine.gradient_accumulation_steps()
        if passes == length > 1 and (frame := self.run.frames.direct_caller()):
            self._late[self.run.frames.span(frame), length] += 1

    def conclude(self) -> None:
        for (at, length), count in () if self._is_told else self._late.items():
            if count > 1:
                steps = counted(self.run.trace.steps, "update")
                evidence = (
                    f"it was called once for {length} backward passes, and {count} such calls gave {steps}"
                )
                self.log.fault("GL504", "engine", at, evidence, length=length)
