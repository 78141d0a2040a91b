"""A DeepSpeed engine whose own work is left undone or is done past it: counting, stepping and clipping."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradlint.core import facts
from gradlint.core.finding import Severity, Span
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, tree
from gradlint.trace.keepers.shards import DEEPSPEED
from gradlint.trace.lines.frames import mentions
from gradlint.trace.records.ledger import LeafEntry, grad_of
from gradlint.trace.records.log import BACKWARD, named
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import OptimizerStep, Run, Watcher

FEWEST_PASSES = 3  # without a step


@dataclass(eq=False)
class EngineRecord:
    span: Span
    entries: set[LeafEntry]
    length: int  # of an accumulation
    limit: float  # to which it clips; 0 if it does not
    first_pass: int
    passes: int = 0  # since its last step
    has_stepped: bool = False
    is_told: bool = False  # where an accumulation ends
    is_read: bool = False  # the loop may only want to look at the gradients
    bypassed_at: Span | None = None  # by a step of the optimizer that it was given
    late: Counter[Span] = field(default_factory=Counter)  # steps that came after a whole accumulation


class EngineWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._of: WeakTable[Any, EngineRecord] = WeakTable()
        self._engines: list[EngineRecord] = []

    def start(self) -> None:
        self.run.after_import(DEEPSPEED, self._patch)

    def _patch(self, module: Any) -> None:
        run, self._plain = self.run, module.DeepSpeedEngine
        run.after(self._plain, "__init__", lambda _, engine, *__, **___: self._record(engine))
        run.before(self._plain, "backward", self._backward)
        run.before(self._plain, "step", self._step)
        run.before(self._plain, "set_gradient_accumulation_boundary", self._told)
        run.before(*internals.CLIPS_BY_NORM, self._clipping)

    def _record(self, engine: Any) -> EngineRecord:
        """The engine may be older than the trace."""
        if (record := self._of.get(engine)) is None:
            entries = set(map(self.ledger.entry, tree.parameters(engine)))
            settings = engine.gradient_accumulation_steps(), engine.gradient_clipping()
            record = EngineRecord(self.run.here(), entries, *settings, self.run.trace.backward_passes)
            record.has_stepped = type(engine) is not self._plain  # a pipeline steps in a way of its own
            self._of[engine] = record
            self._engines.append(record)
        return record

    def _told(self, engine: Any, *_: Any, **__: Any) -> None:
        self._record(engine).is_told = True

    def _backward(self, engine: Any, *_: Any, **__: Any) -> None:
        record = self._record(engine)
        record.passes += 1
        if self.run.is_deep and (frame := self.run.frames.caller()):
            record.is_read |= mentions(frame, facts.words("full-gradient"))

    def _step(self, engine: Any, *_: Any, **__: Any) -> None:
        record = self._record(engine)
        if record.passes == record.length > 1 and (frame := self.run.frames.direct_caller()):
            record.late[self.run.frames.span(frame)] += 1
        record.passes, record.has_stepped = 0, True

    def on_step(self, step: OptimizerStep) -> None:
        for each in self._engines if step.record.holds_copies else ():
            is_idle = not each.has_stepped and not each.entries.isdisjoint(step.entries)
            if is_idle and self.run.frames.direct_caller():
                each.bypassed_at = step.record.stepped_at

    def _clipping(self, parameters: Any, max_norm: Any, *_: Any, **__: Any) -> None:
        """It does no harm where the engine itself clips at least as hard."""
        if not self._engines:
            return
        if not (self.run.is_deep and isinstance(parameters, Sequence) and isinstance(max_norm, int | float)):
            return
        entries, frame = list(map(self.ledger.entry, parameters)), self.run.frames.direct_caller()
        if not (frame and self.run.arrivals.has_any(entries)) or any(
            grad_of(p) is not None for p in parameters
        ):
            return
        for each in self._engines:
            if not each.entries.isdisjoint(entries) and not 0 < each.limit <= max_norm:
                instead = f"clips only to {each.limit:g}" if each.limit else "does not clip"
                evidence = f"none of {named(entries)} had a `.grad` here, and the engine {instead}"
                self.log.fault("GL402", "clip", self.run.frames.span(frame), evidence, Severity.WARNING)

    def conclude(self) -> None:
        for each in self._engines:
            if not each.has_stepped:
                self._never_stepped(each)
            for at, count in () if each.is_told else each.late.items():
                if count > 1:
                    outcome = f"{count} such calls gave {counted(self.run.trace.steps, 'update')}"
                    evidence = f"it was called once for {each.length} backward passes, and {outcome}"
                    self.log.fault("GL504", "engine", at, evidence, length=each.length)

    def _never_stepped(self, engine: EngineRecord) -> None:
        run, passes = self.run, self.run.trace.backward_passes - engine.first_pass
        idle = [each for each in engine.entries if each.is_managed and each.reached]
        when = counted(passes, "backward pass")
        evidence = f"{named(idle)} got gradients, and their engine took no step in {when}"
        if engine.bypassed_at and idle and passes >= engine.length:
            self.log.fault("GL504", "past-engine", engine.bypassed_at, evidence)
            return
        is_long = passes >= max(FEWEST_PASSES, 2 * engine.length) and not (run.is_cut_short or engine.is_told)
        is_unchanged = not any(each.steps or each.by_hand or each.grad_is_read for each in idle)
        if idle and is_long and is_unchanged and not engine.is_read:
            self.log.fault("GL504", "idle-engine", engine.span, evidence, None, [(run.backward_at, BACKWARD)])
