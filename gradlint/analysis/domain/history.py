"""Everything that one unit did, on all of its paths, in the order in which it ran.

It is a list of marks, such as backward passes, steps, freezes and wraps, each with its time and its path.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, pairwise
from operator import attrgetter
from pathlib import Path as File
from typing import Any, TypeVar, cast

from gradlint.analysis.domain.marks import Appended, BackwardPass, Exposed, Skipped, Unresolved
from gradlint.analysis.domain.paths import Path, contradicts
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Func, Mark, Node, Obj, RanEarly, Value, clock
from gradlint.core.events import Site
from gradlint.syntax import tree

M = TypeVar("M", bound=Mark)
MOST_PASSES, PART = 200, 20
TIME = attrgetter("time")


@dataclass(eq=False, slots=True)
class Stretch:
    """A run of a loop, or one round of it, by the clock."""

    site: Site
    start: int = field(default_factory=clock.__next__)
    end: float = float("inf")
    loop: Stretch | None = None  # of a round
    rounds: list[Stretch] = field(default_factory=list)  # of a loop
    item: Value | None = None  # of a round
    repeats: bool = False  # another round like it may follow
    exits: list[Mark] = field(default_factory=list)  # of a round: where the loop is left

    def __contains__(self, time: int) -> bool:
        return self.start < time < self.end


@dataclass(slots=True)
class Visits:
    """The calls of one function that were followed."""

    file: File
    steps: int = 0  # with those of what it calls
    did: Does = Does.NOTHING
    is_cut_short: bool = False  # the budget ran out in it


class History:
    def __init__(self) -> None:
        self.start = next(clock)
        self.is_script = False  # the unit is a top level, so nothing out of sight runs around it
        self.ran_early = RanEarly.NOTHING  # the most, of the generators that were then read item by item
        self.is_closed = False  # nothing out of sight goes on with what the unit has made
        self.cells: list[tuple[int, int | None]] = []  # when each began, and its number
        self.traits: set[str] = set()  # of the library calls that were made
        self.reads: set[tuple[tree.Attribute, Obj]] = set()  # of a submodule, outside its holder's methods
        self.visits: dict[tree.FunctionDef, Visits] = {}
        self.unpacked: set[Node] = set()  # each stands for several results, and does not tell them apart
        self.passed_on: set[Func] = set()  # as arguments, to code that is not in the source
        self.function: tree.FunctionDef | None = None  # which the unit is
        self.instance: Obj | None = None  # whose method the unit is
        self.set_up: set[tree.FunctionDef] = set()  # what has run to make that object
        self.passes = 0  # how many of its marks are backward passes
        self.has_left_zeros = False  # gradients were cleared, and not set to None
        self.raises: set[Path] = set()  # the paths on which something is raised
        self.rounds: list[Stretch] = []  # inner ones first
        self.repeated_calls: list[int] = []  # when a framework, or a caller out of sight, began each
        self._rounds_with_exits: list[Stretch] = []
        self._marks: list[tuple[Mark, Obj | None]] = []
        self._kinds: set[type] = set()  # of all that were ever added
        self._by_kind: dict[type, tuple[list[Any], list[Any]]] = {}

    def __len__(self) -> int:
        return len(self._marks)

    def kinds(self, since: int) -> set[type[Mark]]:
        """Those of the marks that were added after this length."""
        return {type(mark) for mark, _ in self._marks[since:]}

    def is_eventful(self, since: int = 0) -> bool:
        """Whether more has happened after this length than that unknown code was handed something."""
        return not self.kinds(since) <= {Appended, Exposed, Unresolved}

    def add(self, mark: Mark, target: Obj | None) -> None:
        self._marks.append((mark, target))
        self._kinds.add(type(mark))
        self.passes += type(mark) is BackwardPass
        self._by_kind.clear()

    def rewind(self, length: int) -> None:
        self.passes -= sum(type(mark) is BackwardPass for mark, _ in self._marks[length:])
        del self._marks[length:]
        self._by_kind.clear()
        self.ran_early = RanEarly.NOTHING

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
        self.add_round(this)

    def add_round(self, this: Stretch) -> None:
        """Once it has ended."""
        assert this.loop
        self.rounds.append(this)
        this.loop.rounds.append(this)
        if this.exits:
            self._rounds_with_exits.append(this)

    def begin_repeated_call(self) -> None:
        self.repeated_calls.append(next(clock))

    def hides(self, does: Does, start: float = 0, end: float = float("inf")) -> bool:
        """Whether a call that was not followed may have done any of this."""
        return any(each.may_do & does for each in self.between(Skipped, start, end))

    def every(self, kind: type[M]) -> list[M]:
        """Oldest first."""
        return self._sorted(kind)[0]

    def targets(self, kind: type[M]) -> list[tuple[M, Obj]]:
        return self._sorted(kind)[1]

    def targets_after(self, kind: type[M], time: float) -> list[tuple[M, Obj]]:
        pairs = self.targets(kind)
        return pairs[bisect_right(pairs, time, key=lambda pair: pair[0].time) :]

    def _sorted(self, kind: type[M]) -> tuple[list[M], list[tuple[M, Obj]]]:
        if kind not in self._by_kind:
            if not (kinds := self._kinds & _family(cast(Any, kind))):
                return [], []
            pairs = [pair for pair in self._marks if type(pair[0]) in kinds]
            pairs.sort(key=lambda pair: pair[0].time)
            self._by_kind[kind] = [mark for mark, _ in pairs], [pair for pair in pairs if pair[1]]
        return self._by_kind[kind]

    def between(self, kind: type[M], earlier: float, later: float) -> list[M]:
        marks = self.every(kind)
        return marks[bisect_right(marks, earlier, key=TIME) : bisect_left(marks, later, key=TIME)]

    def round_of(self, *times: int) -> Stretch | None:
        """The innermost round of a loop in which all these moments lie."""
        first, ended = min(times), bisect_right(self.rounds, max(times), key=attrgetter("end"))
        return next((each for each in islice(self.rounds, ended, None) if each.start < first), None)

    def leaves_before(self, earlier: Mark | Node, later: Mark | Node) -> bool:
        """Whether a run that has the earlier one leaves its loop, and the later one is further on in that."""
        return any(
            earlier.time < jump.time < later.time and jump.path <= earlier.path
            for this in self._rounds_with_exits
            if earlier.time in this and this.loop and later.time in this.loop
            for jump in this.exits
        )

    def call_of(self, time: int) -> Stretch | None:
        """The call of the unit's own function, as one round of a loop that is out of sight."""
        began = [each for each in self.repeated_calls if each < time]
        return Stretch(self.function, began[-1], repeats=True) if self.function and began else None

    def loop_of(self, *times: int) -> Stretch | None:
        loops = (each.loop for each in self.rounds if each.loop)
        return next((loop for loop in loops if all(time in loop for time in times)), None)

    def cell_at(self, time: int) -> int | None:
        return next((cell for start, cell in reversed(self.cells) if start < time), None)

    def before(self, kind: type[M], time: float) -> Iterator[M]:
        """The latest first."""
        marks = self.every(kind)
        return (marks[n] for n in reversed(range(bisect_left(marks, time, key=TIME))))

    def after(self, kind: type[M], time: float) -> Iterator[M]:
        marks = self.every(kind)
        return (marks[n] for n in range(bisect_right(marks, time, key=TIME), len(marks)))

    def note_read(self, site: tree.Node, holder: Obj) -> None:
        if isinstance(attribute := getattr(site, "function", site), tree.Attribute):
            self.reads.add((attribute, holder))

    def assuming(self, path: Path) -> History:
        """What happens in the runs that take this path."""
        part = copy(self)
        part._marks, part._by_kind, part.passes = [], {}, 0
        for mark, target in self._marks:
            if not contradicts(path, mark.path):
                part.add(mark.on(path), target)
        return part

    def in_parts(self) -> Iterator[History]:
        """Itself; or, if it is very long, stretches that are each judged as if they were a function.

        The checks compare backward passes with one another, which would cost the square of the length.
        """
        if len(passes := self.every(BackwardPass)) <= MOST_PASSES:
            yield self
            return
        starts = [self.start, *(each.time - 1 for each in passes[PART::PART])]
        marks = sorted(self._marks, key=lambda pair: pair[0].time)
        for start, end in pairwise([*starts, float("inf")]):
            part = History()
            part.start, part.traits, part.ran_early = int(start), self.traits, self.ran_early
            first, last = (bisect_right(marks, time, key=lambda pair: pair[0].time) for time in (start, end))
            for pair in marks[first:last]:
                part.add(*pair)
            first, last = (bisect_right(self.rounds, time, key=attrgetter("end")) for time in (start, end))
            part.rounds = [
                each
                for each in self.rounds[first:last]
                if each.loop and start < each.loop.start and each.loop.end <= end
            ]
            yield part


@cache
def _family(kind: Any) -> frozenset[type]:
    return frozenset({kind}).union(*map(_family, kind.__subclasses__()))
