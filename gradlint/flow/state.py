"""Variables and attributes, with a journal of writes so that a branch can be undone and merged."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from gradlint.flow.values import Cells, Const, Value, clock, data, join, join_all

Changes = dict[tuple[Cells, Any], Value]


class Checkpoint(NamedTuple):
    position: int
    time: int


class State:
    def __init__(self) -> None:
        self._journal: list[tuple[Cells, Hashable, Value | None]] = []

    def set(self, cells: Cells, key: Hashable, value: Value) -> None:
        self._journal.append((cells, key, cells.get(key)))
        cells[key] = value

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(len(self._journal), next(clock))

    def changes(self, since: Checkpoint) -> Changes:
        return {(cells, key): cells[key] for cells, key, _ in self._journal[since.position :]}

    def overwritten(self, since: Checkpoint) -> Iterator[Hashable]:
        """The keys that had another value at the checkpoint."""
        oldest = {(cells, key): old for cells, key, old in reversed(self._journal[since.position :])}
        for (cells, key), old in oldest.items():
            if old is not None and cells.born < since.time and cells[key] is not old:
                yield key

    def undo(self, to: Checkpoint) -> None:
        while len(self._journal) > to.position:
            cells, key, old = self._journal.pop()
            if old is None:
                cells.pop(key, None)
            else:
                cells[key] = old

    def merge(self, since: Checkpoint, outcomes: Sequence[Changes]) -> None:
        """Go back to the checkpoint, and on to a state that covers each of the outcomes."""
        self.undo(since)
        for place in dict.fromkeys(place for outcome in outcomes for place in outcome):
            cells, key = place
            found = [outcome.get(place, cells.get(key)) for outcome in outcomes]
            value = join_all(each for each in found if each is not None)
            if isinstance(value, Const) and cells.born < since.time and any(each is None for each in found):
                value = join(value, data())  # on the other path it is whatever it was out of sight
            self.set(cells, key, value)

    def fork(self, *arms: Callable[[], bool]) -> bool:
        """Run each arm from the present state, and merge those that say they ran to their end."""
        start = self.checkpoint()
        outcomes = []
        for arm in arms:
            if arm():
                outcomes.append(self.changes(start))
            self.undo(start)
        self.merge(start, outcomes)
        return bool(outcomes)

    def keep(self, cells: Cells, since: Checkpoint) -> None:
        """Put writes to a finished scope beyond undoing: closures may still read them."""
        self._journal[since.position :] = [w for w in self._journal[since.position :] if w[0] is not cells]

    @contextmanager
    def permanently(self) -> Iterator[None]:
        journal, self._journal = self._journal, []
        try:
            yield
        finally:
            self._journal = journal
