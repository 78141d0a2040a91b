"""Which of the user's lines ran, and which made each node of the graph.

Autograd numbers its nodes in the order in which a thread makes them, so a list of the numbers at which
the user's line changed places every node. Another thread counts by itself, so its nodes carry their lines.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from types import CodeType, FrameType
from typing import Any, NamedTuple

from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.internals import next_number
from gradlint.trace.lines.frames import MODULE_CALL, PLUMBING, Frames, package_of

MOST_MARKS = 100_000
MOST_GRAPHS = 16
PINNED = "gradlint: made at"  # a key of a node's metadata


class Place(NamedTuple):
    """Where a node is among those of one pass."""

    size: int
    number: int


class Timeline:
    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.ran: dict[int, tuple[Span, CodeType]] = {}  # by the span's id, which `frames` keeps stable
        self._rows: set[tuple[str, int | None, int]] = set()  # of these spans, with their file and cell
        self.recording: set[int] = set()  # the ids of those that added to a graph
        self.latest: Span | None = None
        self.marks = 0  # how often the user's code has been seen to call torch
        self.last_backward = 0  # nodes below this number were made before it
        self._numbers: list[int] = []
        self._spans: list[Span] = []
        self._end: int | None = None  # later nodes were made beyond the deep tier
        self._trunk: tuple[Span | None, int, list[int], list[Span]] | None = None
        self._usual: dict[int, tuple[int, list[int], list[Span]]] = {}  # by size: the first number, and marks
        self._has_pins, self._passes = False, 0

    def mark(self, frame: FrameType | None) -> Span | None:
        """Note the user's line behind a call. It is returned if the call is that line's own."""
        is_own, foreign = True, self.frames.foreign
        while frame and (frame.f_code.co_filename in foreign or not self.frames.is_user(frame)):
            if frame.f_code.co_name == MODULE_CALL:
                return None  # the line was noted when that module was called
            is_own = is_own and package_of(frame) in PLUMBING
            frame = frame.f_back
        if frame is None:
            return None
        span, self.marks = self.frames.span(frame), self.marks + 1
        if span is not self.latest:
            if len(self._spans) > MOST_MARKS:
                del self._numbers[: MOST_MARKS // 2], self._spans[: MOST_MARKS // 2]
            self.settle()
            self.latest = span
            self._numbers.append(next_number())
            self._spans.append(span)
            self._note_run(span, frame)
            outer = frame.f_back
            while outer and outer.f_code.co_filename not in foreign and self.frames.is_user(outer):
                self._note_run(self.frames.span(outer), outer)
                outer = outer.f_back
        return span if is_own else None

    def _note_run(self, line: Span, frame: FrameType) -> None:
        if id(line) not in self.ran:
            self._rows.add((line.filename, line.cell, line.row))
            self.ran[id(line)] = line, frame.f_code

    def settle(self) -> None:
        if self.latest and next_number() > self._numbers[-1]:
            self.recording.add(id(self.latest))

    def begin_pass(self, is_deep: bool) -> None:
        """A later graph of the same size is taken to be made by the same lines."""
        size = next_number() - self.last_backward
        if is_deep and (size in self._usual or len(self._usual) < MOST_GRAPHS):
            first = bisect_left(self._numbers, self.last_backward)
            self._usual[size] = self.last_backward, self._numbers[first:], self._spans[first:]

    def place_of(self, node: Any) -> Place:
        """For a node of the pass that begins, in either tier."""
        return Place(next_number() - self.last_backward, internals.number_of(node) - self.last_backward)

    def usual_line(self, place: Place) -> Span | None:
        start, numbers, spans = self._usual.get(place.size, (0, [], []))
        position = bisect_right(numbers, start + place.number)
        return spans[position - 1] if position else None

    def end_pass(self) -> int:
        """How many nodes were made for it."""
        self._passes += 1
        earlier, self.last_backward, self.latest = self.last_backward, next_number(), None
        return self.last_backward - earlier

    def made_at(self, node: Any) -> Span | None:
        if pin := self._pin_of(node):
            return pin[0]
        is_known = node is not None and (self._end is None or internals.number_of(node) < self._end)
        place = bisect_right(self._numbers, internals.number_of(node)) if is_known else 0
        return self._spans[place - 1] if place else None

    def is_old(self, node: Any) -> bool:
        """Whether it was made before the latest backward pass. A leaf's node has the highest number."""
        if pin := self._pin_of(node):
            return pin[1] < self._passes
        return node is not None and internals.number_of(node) < self.last_backward

    def branch(self) -> None:
        """Go on with the calling thread's numbers, while the traced thread waits for it."""
        self._trunk = self.latest, self.last_backward, self._numbers, self._spans
        self._numbers, self._spans = ([next_number()], [self.latest]) if self.latest else ([], [])
        self.last_backward = 0

    def rejoin(self) -> None:
        if self._trunk:
            self.settle()
            (self.latest, self.last_backward, self._numbers, self._spans), self._trunk = self._trunk, None

    def pin(self, node: Any, span: Span | None) -> None:
        node.metadata[PINNED], self._has_pins = (span, self._passes), True

    def _pin_of(self, node: Any) -> tuple[Span | None, int] | None:
        return node.metadata.get(PINNED) if self._has_pins and node is not None else None

    def ran_since_backward(self, span: Span) -> bool:
        return span in self._spans[max(bisect_right(self._numbers, self.last_backward - 1), 0) :]

    def has_recorded(self) -> bool:
        """Whether any node has been made since the latest backward pass."""
        return next_number() > self.last_backward

    def functions(self) -> list[CodeType]:
        """The user's that added to a graph."""
        return list(dict.fromkeys(code for key, (_, code) in self.ran.items() if key in self.recording))

    def has_run(self, span: Span) -> bool:
        return any((span.filename, span.cell, row) in self._rows for row in range(span.row, span.end_row + 1))

    def resume(self) -> None:
        self.latest, self._numbers, self._spans, self._end = None, [], [], None

    def pause(self) -> None:
        self._end = next_number()
