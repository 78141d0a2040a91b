"""Everything that one entry did, on all of its paths, in the order in which it ran."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path as File
from typing import TypeVar

from gradlint.analysis.domain.marks import Escaped
from gradlint.analysis.domain.values import Mark, Namespace, Obj, RanEarly, clock
from gradlint.core.events import Site

M = TypeVar("M", bound=Mark)


@dataclass(eq=False, slots=True)
class Stretch:
    """A run of a loop, or one round of it, by the clock."""

    site: Site
    start: int = field(default_factory=clock.__next__)
    end: float = float("inf")
    loop: Stretch | None = None  # of a round
    repeats: bool = False  # another round like it may follow

    def __contains__(self, time: int) -> bool:
        return self.start < time < self.end


class History:
    def __init__(self, modules: dict[File, Namespace]) -> None:
        self.modules = modules
        self.start = next(clock)
        self.is_script = False  # the entry is a top level, so nothing out of sight runs around it
        self.is_complete = True  # every call into the project was followed
        self.ran_early = RanEarly.NOTHING  # the most, of the generators that were then read item by item
        self.has_left_zeros = False  # gradients were cleared, and not set to None
        self.rounds: list[Stretch] = []  # inner ones first
        self.repeated_calls: list[int] = []  # when a framework, or a caller out of sight, began each
        self._marks: list[tuple[Mark, Obj | None]] = []
        self._kinds: set[type] = set()  # of all that were ever added
        self._by_kind: dict[type, list[tuple[Mark, Obj | None]]] = {}

    def __len__(self) -> int:
        return len(self._marks)

    def kinds(self, since: int) -> set[type]:
        """Those of the marks that were added after this length."""
        return {type(mark) for mark, _ in self._marks[since:]}

    def is_eventful(self, since: int = 0) -> bool:
        """Whether more has happened after this length than that unknown code was handed something."""
        return not self.kinds(since) <= {Escaped}

    def add(self, mark: Mark, target: Obj | None) -> None:
        self._marks.append((mark, target))
        self._kinds.add(type(mark))
        self._by_kind.clear()

    def rewind(self, length: int) -> None:
        del self._marks[length:]
        self._by_kind.clear()
        self.is_complete, self.ran_early = True, RanEarly.NOTHING

    def withdraw(self, kind: type[Mark], since: int) -> list[tuple[Mark, Obj | None]]:
        """Take out the marks of one kind that were added after this length."""
        later = self._marks[since:]
        self._marks[since:] = [pair for pair in later if not isinstance(pair[0], kind)]
        self._by_kind.clear()
        return [pair for pair in later if isinstance(pair[0], kind)]

    @contextmanager
    def repeating(self, site: Site) -> Iterator[None]:
        """One round of a loop that a framework runs."""
        loop = Stretch(site)
        this = Stretch(site, loop=loop, repeats=True)
        yield
        this.end, loop.end = next(clock), next(clock)
        self.rounds.append(this)

    def begin_repeated_call(self) -> None:
        self.repeated_calls.append(next(clock))

    def every(self, kind: type[M]) -> list[M]:
        return [mark for mark, _ in self._of(kind)]

    def targets(self, kind: type[M]) -> list[tuple[M, Obj]]:
        return [(mark, target) for mark, target in self._of(kind) if target]

    def between(self, kind: type[M], earlier: float, later: float) -> list[M]:
        return [mark for mark in self.every(kind) if earlier < mark.time < later]

    def round_of(self, *times: int) -> Stretch | None:
        """The innermost round of a loop in which all these moments lie."""
        return next((each for each in self.rounds if all(time in each for time in times)), None)

    def loop_of(self, *times: int) -> Stretch | None:
        loops = (each.loop for each in self.rounds if each.loop)
        return next((loop for loop in loops if all(time in loop for time in times)), None)

    def _of(self, kind: type[M]) -> list[tuple[M, Obj | None]]:
        if kind not in self._by_kind:
            kinds = {each for each in self._kinds if issubclass(each, kind)}
            self._by_kind[kind] = [pair for pair in self._marks if type(pair[0]) in kinds] if kinds else []
        return self._by_kind[kind]  # type: ignore[return-value]
