"""Variables and attributes, with a journal of writes so that a branch can be undone and merged.

A branch runs each arm, undoes it, and merges the outcomes with joins.py.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gradlint.analysis.domain.joins import join
from gradlint.analysis.domain.paths import ANYWHERE, Equals, Path
from gradlint.analysis.domain.values import Assumed, Cells, Const, Either, Obj, Value, clock, data

Changes = dict[tuple[Cells, Any], Value]


@dataclass(slots=True)
class Checkpoint:
    position: int
    time: int


class State:
    def __init__(self) -> None:
        self._journal: list[tuple[Cells, Hashable, Value | None]] = []
        self.world = Cells()  # those that hold the path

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
        if len(self._journal) == to.position:
            return
        for cells, key, old in reversed(self._journal[to.position :]):
            if old is None:
                cells.pop(key, None)
            else:
                cells[key] = old
        del self._journal[to.position :]

    def merge(self, since: Checkpoint, outcomes: Sequence[Changes]) -> None:
        """Go back to the checkpoint, and on to a state that covers each of the outcomes."""
        self.undo(since)
        places: Changes = {}
        for outcome in outcomes:
            places |= outcome
        for place, value in places.items():
            cells, key = place
            old = cells.get(key)
            if len(outcomes) > 1:
                values = [outcome.get(place) or self._narrowed(old, outcome) for outcome in outcomes]
                value = _joined(values, cells.born < since.time)
                if type(value) is Either and value not in values:
                    value.branches = tuple(zip(values, map(self._path_of, outcomes), strict=True))
            if value is not old:
                self._journal.append((cells, key, old))
                cells[key] = value

    def _narrowed(self, value: Value | None, outcome: Changes) -> Value | None:
        """Without the options that only a run with other settings has."""
        if type(value) is not Either or not value.branches or not (path := self._path_of(outcome)):
            return value
        possible = [each for each in value.options if value.may_be(each, path)]
        return possible[0] if len(possible) == 1 else value

    def _path_of(self, outcome: Changes) -> Path:
        """What it has assumed of the program's settings, which hold for a whole run."""
        assumed = outcome.get((self.world, Assumed))
        return frozenset(filter(_is_lasting, assumed.path)) if isinstance(assumed, Assumed) else ANYWHERE

    def fork(self, *arms: Callable[[], bool]) -> bool:
        """Run each arm from the present state, and merge those that say they ran to their end."""
        start = self.checkpoint()
        outcomes = []
        for number, arm in enumerate(arms):
            if number:
                self.undo(start)
            if arm():
                outcomes.append(self.changes(start))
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


def _is_lasting(assumption: tuple[Hashable, bool]) -> bool:
    claim = assumption[0]
    subject = claim.subject if type(claim) is Equals else claim
    return type(subject) is Obj and not subject.node


def _joined(values: list[Value | None], is_old: bool) -> Value:
    """What a place holds after branches, on some of which it may not have been set."""
    joined, is_always_set = None, True
    for value in values:
        if value is None:
            is_always_set = False
        else:
            joined = value if joined is None else join(joined, value)
    assert joined
    if is_old and not is_always_set and isinstance(joined, Const):
        return join(joined, data())  # on the other path it is whatever it was out of sight
    return joined
