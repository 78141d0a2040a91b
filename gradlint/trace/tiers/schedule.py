"""When the deep tier runs: for the first steps, now and then, and when the cheap tier sees a change."""

from __future__ import annotations

from collections import deque

from gradlint.core.catalog import CUT_CODES
from gradlint.trace.run import Run

DEEP_STEPS = 3  # with warm-up, LoRA's A gets its first gradient in the third
DEEP_PASSES = 32  # for programs that seldom or never step
FIRST_VISIT = 8  # it returns after this step, then after four times as many, and so on
MOST_CALLS = 8  # by the cheap tier, of which half may be for a graph's size
STEADY_PASSES = 8
NEED_DEPTH = frozenset({*CUT_CODES.values(), "GL207", "GL403", "GL605", "GL801", "GL802"})


class Schedule:
    def __init__(self, run: Run) -> None:
        self.run, self.trace = run, run.trace
        self._awaited = [each.span for each in run.suspected if each.fails and each.code in NEED_DEPTH]
        self._last_step = self._last_pass = self._calls = 0
        self._next_visit = FIRST_VISIT
        self._sizes: deque[int] = deque(maxlen=STEADY_PASSES)
        self._new_sizes: set[int] = set()

    def extend(self, steps: int = DEEP_STEPS, passes: int = DEEP_PASSES) -> None:
        self._last_step = max(self._last_step, self.trace.steps + steps)
        self._last_pass = max(self._last_pass, self.trace.backward_passes + passes)

    def note_size(self, nodes: int) -> None:
        """A graph of a new size, after many of the same, means that the program does something new."""
        is_steady = len(self._sizes) == STEADY_PASSES and len(set(self._sizes)) <= STEADY_PASSES // 2
        is_new = nodes not in self._sizes and nodes not in self._new_sizes
        if is_steady and is_new and len(self._new_sizes) < MOST_CALLS // 2:
            self._new_sizes.add(nodes)
            self.run.wants_depth = True
        self._sizes.append(nodes)

    def is_due(self) -> bool:
        is_called, self.run.wants_depth = self.run.wants_depth and self._calls < MOST_CALLS, False
        is_time = self.trace.steps >= self._next_visit
        self._calls += is_called
        self._next_visit *= 4 if is_time else 1
        return is_called or is_time

    def is_over(self) -> bool:
        """It stays on while a flagged line has yet to run, and then for two steps more."""
        awaited = [span for span in self._awaited if not self.run.timeline.has_run(span)]
        if len(awaited) < len(self._awaited) and self._has_run_out():
            self.extend(steps=2)
        self._awaited = awaited
        return not awaited and self._has_run_out()

    def _has_run_out(self) -> bool:
        return self.trace.steps >= self._last_step or self.trace.backward_passes >= self._last_pass
