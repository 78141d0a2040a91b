"""Freezes in the middle of training that are not written as a phase of it."""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass, field

from gradlint.core.finding import Span
from gradlint.core.text import counted
from gradlint.trace.keepers.listening import Listening
from gradlint.trace.lines.conditions import is_scheduled
from gradlint.trace.lines.frames import outwards
from gradlint.trace.lines.written import FramePosition
from gradlint.trace.records.ledger import LeafEntry
from gradlint.trace.records.log import named, part
from gradlint.trace.run import OptimizerStep, Run, Watcher

Way = list[FramePosition]  # the user's frames, the outermost first


@dataclass(eq=False)
class RequiresGradSetter:
    """A line that sets `requires_grad`, as it is reached through one chain of calls."""

    way: Way
    kept: set[LeafEntry] = field(default_factory=set)  # it has set these to True
    frozen_at: dict[LeafEntry, int] = field(default_factory=dict)  # the step at which it first froze each
    is_repeated: bool = False
    next_call: Way = field(default_factory=list)  # of a module, after its first freeze
    next_step: Way = field(default_factory=list)

    def slip(self, entry: LeafEntry) -> str:
        """Why its freeze looks like an accident, or "" if it looks meant."""
        if entry in self.kept:
            return ""  # its value is computed, as in `requires_grad_(epoch < 2)`
        call, step = _shared(self.way, self.next_call), _shared(self.way, self.next_step)
        is_own_work = call + 1 in (len(self.way), len(self.next_call))  # it does one of the two itself
        if call > step and is_own_work and not _has_schedule(self.way, self.next_call):
            return "the function that froze them ran the model, and returned without restoring them"
        goes_layer_by_layer = len(set(self.frozen_at.values())) > 1
        if self.is_repeated and not (goes_layer_by_layer or _has_schedule(self.way, self.next_step)):
            return "this line froze them again and again, and nothing undid it"
        return ""


class LateFreezeWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._setters: dict[tuple[tuple[int, int], ...], RequiresGradSetter] = {}
        self._frozen_by: dict[LeafEntry, RequiresGradSetter] = {}
        self._new: set[RequiresGradSetter] = set()  # since the last step
        self._listening = Listening(run, self._called)

    def start(self) -> None:
        self.run.on_set_trainable.append(self._set)

    def _way(self) -> Way:
        return [
            FramePosition.of(frame) for frame in outwards(sys._getframe()) if self.run.frames.is_user(frame)
        ][::-1]

    def _set(self, entry: LeafEntry, was_trainable: bool) -> None:
        if not (entry.trainable or entry.fed) or not self.run.frames.direct_caller():
            return
        way, steps = self._way(), self.run.trace.steps
        setter = self._setters.setdefault(
            tuple((id(each.code), each.row) for each in way), RequiresGradSetter(way)
        )
        if entry.trainable:
            setter.kept.add(entry)
            return
        setter.is_repeated |= setter.frozen_at.setdefault(entry, steps) != steps
        if was_trainable:
            self._frozen_by[entry] = setter
        if was_trainable and not setter.next_step and setter not in self._new:
            self._new.add(setter)
            self._listening.start()

    def _called(self, module: object) -> None:
        self._listening.stop()
        for setter in self._new:
            setter.next_call = setter.next_call or self._way()

    def on_step(self, step: OptimizerStep) -> None:
        self._listening.stop()
        while self._new:
            self._new.pop().next_step = self._way()

    def conclude(self) -> None:
        """They trained, and their optimizer went on stepping without them."""
        groups: dict[tuple[Span, str], list[LeafEntry]] = defaultdict(list)
        for entry, setter in self._frozen_by.items():
            is_left = entry.has_stopped and not (
                entry.trainable or entry.by_hand or entry in self.log.explained
            )
            if is_left and entry.frozen and entry.frozen.by_user:
                groups[entry.frozen.span, setter.slip(entry)].append(entry)
        for (span, slip), stopped in groups.items():
            self.log.explained.update(stopped)
            if slip:
                self._report(span, slip, stopped)

    def _report(self, span: Span, slip: str, stopped: list[LeafEntry]) -> None:
        first = stopped[0]
        evidence = (
            f"{named(stopped)} trained until step {first.steps - first.missed}, and were frozen for the "
            f"{counted(first.missed, 'step')} after it; {slip}"
        )
        held = next(
            (record.span for record in self.ledger.optimizer_records if first in record.entries), None
        )
        way = [(held, "the optimizer still holds them")]
        self.log.fault("GL309", "frozen", span, evidence, None, way, what=part(stopped))


def _shared(one: Way, other: Way) -> int:
    """How many of their outer frames are at the same line."""
    pairs = enumerate(zip(one, other, strict=False))
    return next(
        (n for n, (a, b) in pairs if a.code is not b.code or a.row != b.row), min(len(one), len(other))
    )


def _has_schedule(freeze: Way, other: Way) -> bool:
    """Whether a condition chooses the time of the freeze, from where its way parts with the other."""
    shared = _shared(freeze, other)
    rows = {place.code: place.row for place in other[shared : shared + 1]}
    return any(is_scheduled(place, rows.get(place.code)) for place in freeze[shared:])
