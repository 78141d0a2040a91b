"""When the deep tier runs: for the first steps, now and then, and when the cheap tier sees a change."""

from __future__ import annotations

import math
from collections import deque

from gradlint.core.catalog import CUT_CODES
from gradlint.trace.run import DEEP_STEPS, Run

DEEP_PASSES = 32  # for programs that seldom or never step
FIRST_VISIT = 8  # it returns after this step, then after four times as many, and so on
LONGEST_ABSENCE = 1024  # steps
FIRST_CALLS = 8  # by the cheap tier, of which half may be for a new shape of the graph
STEPS_PER_CALL = 256  # for each further one
STEADY_PASSES = 8
MOST_SHAPES = 64
NEED_DEPTH = frozenset({*CUT_CODES.values(), "GL207", "GL403", "GL605", "GL801", "GL802"})


class Habit:
    """Some trait of each pass's graph. A new value, after many of the same, means that something changed."""

    def __init__(self) -> None:
        self._latest: deque[object] = deque(maxlen=STEADY_PASSES)
        self._known: deque[object] = deque(maxlen=MOST_SHAPES)

    def is_broken_by(self, value: object) -> bool:
        is_new = value not in self._latest and value not in self._known and self._is_steady()
        if is_new:
            self._known.append(value)
        self._latest.append(value)
        return is_new

    def _is_steady(self) -> bool:
        return len(self._latest) == STEADY_PASSES and len(set(self._latest)) <= STEADY_PASSES // 2


class Schedule:
    def __init__(self, run: Run) -> None:
        self.run, self.trace = run, run.trace
        self._awaited = [each.span for each in run.suspected if each.fails and each.code in NEED_DEPTH]
        self._last_step = self._last_pass = self._calls = self._new_shapes = 0
        self._next_visit = FIRST_VISIT
        self._sizes, self._outlines = Habit(), Habit()

    def extend(self, steps: int = DEEP_STEPS, passes: int = DEEP_PASSES) -> None:
        self._last_step = max(self._last_step, self.trace.steps + steps)
        self._last_pass = max(self._last_pass, self.trace.backward_passes + passes)

    def note_graph(self, size: int, outline: object) -> None:
        """`outline` is that of its last operations, which a newly detached term changes."""
        is_new = self._sizes.is_broken_by(size) | self._outlines.is_broken_by(outline)
        if is_new and 2 * self._new_shapes < self._most_calls:
            self._new_shapes += 1
            self.run.call_deep_tier(self.run.steps + 1)

    @property
    def _most_calls(self) -> int:
        return FIRST_CALLS + self.trace.steps // STEPS_PER_CALL

    def is_due(self) -> bool:
        """A diagnosis looks closely at its last steps too."""
        run, steps = self.run, self.trace.steps
        is_called, run.wants_depth = run.wants_depth and self._calls < self._most_calls, False
        self._calls += is_called
        if not (is_called or run.is_due_deep):
            run.changed_at = 0
        if is_time := run.has_visits and steps >= self._next_visit:
            self._next_visit += min(3 * self._next_visit, LONGEST_ABSENCE)
        is_ending = steps > 0 and steps + DEEP_STEPS >= (run.last_step or math.inf)
        return is_called or is_time or is_ending

    def is_over(self) -> bool:
        """It stays on while a flagged line has yet to run, and then for two steps more."""
        awaited = [span for span in self._awaited if not self.run.timeline.has_run(span)]
        if len(awaited) < len(self._awaited) and self._has_run_out():
            self.extend(steps=2)
        self._awaited = awaited
        return not awaited and self._has_run_out()

    def _has_run_out(self) -> bool:
        return self.trace.steps >= self._last_step or self.trace.backward_passes >= self._last_pass
