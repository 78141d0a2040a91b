"""The interpreter's state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path as File
from typing import Protocol, TypeVar, cast

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.code import Code
from gradlint.analysis.domain.configured import Lessons
from gradlint.analysis.domain.history import History, Visits
from gradlint.analysis.domain.joins import join_all
from gradlint.analysis.domain.marks import Asserted
from gradlint.analysis.domain.paths import Path
from gradlint.analysis.domain.state import Changes, Checkpoint, State
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import (
    NONE,
    Ambient,
    Assumed,
    Cells,
    Class,
    Cond,
    Either,
    Func,
    Mark,
    Marks,
    Namespace,
    Obj,
    Reader,
    Scope,
    Value,
    data,
)
from gradlint.core.events import Certainty
from gradlint.sources.launch import Launch, Zero
from gradlint.syntax import tree

M = TypeVar("M", bound=Mark)
STEPS_PER_REHEARSAL = 500
MOST_MARKS = 200  # that the interpreter keeps on one object; the history has them all
MARKS = object()
RESULT = object()
REQUIRED = object()
NO_MARKS = Marks()
Remainders = list[tuple[list[object], Obj]]  # each with what it was computed from


@dataclass(slots=True)
class Arguments:
    site: tree.Node
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    spread: Value | None = None  # a `*` or `**` argument that could fill any parameter
    reader: Reader | None = None  # runs at each `yield` of the function that is called

    @property
    def values(self) -> list[Value]:
        return [*self.positional, *self.keywords.values(), *([self.spread] if self.spread else [])]

    def at(self, places: Iterable[int | str]) -> Value | None:
        """The argument at the first of these positions and keywords that has one."""
        for place in places:
            if isinstance(place, int) and place < len(self.positional):
                return self.positional[place]
            if isinstance(place, str) and place in self.keywords:
                return self.keywords[place]
        return None


@dataclass(slots=True)
class OpenLoop:
    start: Checkpoint  # of the present round
    continues: list[Changes] = field(default_factory=list)
    breaks: list[Changes] = field(default_factory=list)
    exits: list[Mark] = field(default_factory=list)  # by `break` or `return`
    remainders: Remainders = field(default_factory=list)


@dataclass(slots=True)
class OpenTry:
    start: Checkpoint
    last: tree.Node  # statement of its block
    raises: list[Changes] = field(default_factory=list)


@dataclass(slots=True)
class Frame:
    scope: Scope
    start: Checkpoint
    function: Func | None = None
    receiver: Value | None = None
    site: tree.Node | None = None  # of the call
    owner: Class | None = None  # the class whose body is running
    host: Scope | None = None  # of a comprehension: where `:=` binds
    reader: Reader | None = None
    returns: list[Changes] = field(default_factory=list)  # each holds its value, under `RESULT`
    yields: list[tuple[Value, Ambient]] = field(default_factory=list)
    yield_paths: set[Path] = field(default_factory=set)
    paused: int = 0  # the length of the history at the last `yield`
    loops: list[OpenLoop] = field(default_factory=list)
    changed: dict[str, tuple[Value, Value]] = field(default_factory=dict)  # in place: from what, to what
    tries: list[OpenTry] = field(default_factory=list)  # those that have a handler
    remainders: Remainders = field(default_factory=list)  # outside its loops


class Machine(ABC):
    """The state of a run under one launch.

    Expressions, statements and calls contain one another, so each reaches the others through the abstract
    methods. `interpreter.py` fills those in.
    """

    watched = ""  # `saw` is told of the variables with this name

    def __init__(
        self, code: Code, libraries: Libraries, script: File, launch: Zero | None, is_only_launch: bool
    ) -> None:
        self.code, self.libraries, self.script = code, libraries, script
        self.launch = launch
        self.launch_certainty = Certainty.ALWAYS if is_only_launch else Certainty.SOMETIMES
        self.commands: Sequence[Launch] = ()  # those that it stands for; with none, every setting is open
        self.lessons = Lessons()
        self.state = State()
        self.modules: dict[File, Namespace] = {}
        self.functions: dict[tree.FunctionDef, Func] = {}  # all that have been defined
        self.transparent: dict[Hashable, bool] = {}  # what is known of decorators
        self.zero3_hints: dict[File, bool] = {}
        self.frames: list[Frame] = []
        self.begin(0)

    @abstractmethod
    def evaluate(self, node: tree.Node, /) -> Value: ...

    @abstractmethod
    def deferred(self, node: tree.Node, /) -> Value:
        """As `evaluate`, but a generator is left `Pending`."""

    @abstractmethod
    def run(self, block: tree.Block, /) -> bool:
        """Says whether control can reach the block's end."""

    @abstractmethod
    def assign(self, target: tree.Node, value: Value, /, is_rebinding: bool = False) -> None: ...

    @abstractmethod
    def read(self, holder: Value, name: str, site: tree.Node, /) -> Value: ...

    @abstractmethod
    def call(self, callee: Value, args: Arguments, /) -> Value: ...

    @abstractmethod
    def method(self, receiver: Value, name: str, args: Arguments, /) -> Value: ...

    def saw(self, node: tree.Node, value: Value) -> None:  # noqa: B027
        """The watched name is read or assigned."""

    def bind(self, name: str, value: Value) -> None:
        scope = self.frame.scope
        self.state.set(scope.outer.get(name, scope).cells, name, value)

    def begin(self, budget: int, cares_about: Does = ANYTHING) -> None:
        """Start a unit. A call that does none of what it `cares_about` need not be followed."""
        anywhere = Assumed(paths.ANYWHERE)
        self.world = Obj(attrs=Cells([(Assumed, anywhere), (REQUIRED, anywhere), (Ambient, Ambient())]))
        self.state.world, self.history = self.world.attrs, History()
        self.steps, self.limit = 0, budget  # in statements; past the limit, calls give way to their summaries
        self.budget, self.cares_about = budget, cares_about
        self.sets_up = False  # a script's imports are running
        self.repeats = 1  # how many times over the open loops run their bodies
        self.last_return: tree.Node | None = None

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def exhausted(self) -> bool:
        return self.steps > self.limit

    @property
    def path(self) -> Path:
        return self.world.attrs[Assumed].path  # type: ignore[attr-defined, no-any-return]

    @path.setter
    def path(self, path: Path) -> None:
        if path is not self.path:
            self.state.set(self.world.attrs, Assumed, Assumed(path))

    @property
    def required(self) -> Path:
        """What the assertions on the way here have shown."""
        return self.world.attrs[REQUIRED].path  # type: ignore[attr-defined, no-any-return]

    @required.setter
    def required(self, path: Path) -> None:
        self.state.set(self.world.attrs, REQUIRED, Assumed(path))

    @property
    def ambient(self) -> Ambient:
        return self.world.attrs[Ambient]  # type: ignore[return-value]

    @ambient.setter
    def ambient(self, ambient: Ambient) -> None:
        self.state.set(self.world.attrs, Ambient, ambient)

    @contextmanager
    def under(self, ambient: Ambient) -> Iterator[None]:
        before, self.ambient = self.ambient, ambient
        yield
        self.ambient = before

    @contextmanager
    def entering(self, frame: Frame) -> Iterator[Frame]:
        self.frames.append(frame)
        try:
            yield frame
        finally:
            self.frames.pop()

    @contextmanager
    def rehearsing(self, cares_about: Does = Does.NOTHING) -> Iterator[None]:
        """What runs inside has a history and a budget of its own, and is then undone."""
        before = self.history, self.steps, self.limit, self.last_return, self.cares_about
        start = self.state.checkpoint()
        self.history, self.steps, self.limit = History(), 0, STEPS_PER_REHEARSAL
        self.cares_about |= cares_about
        try:
            yield
        finally:
            self.state.undo(start)
            self.history, self.steps, self.limit, self.last_return, self.cares_about = before

    def mentions(self, words: frozenset[str]) -> bool:
        """Whether the running function has one of the words, or the running file if no function runs."""
        return self.function.node.has(words) if self.function else self.file_has(words)

    def file_has(self, words: Iterable[str], frame: Frame | None = None) -> bool:
        return self.code.has((frame or self.frame).scope.module.file, tuple(sorted(words)))

    def mark(self, target: Obj, mark: Mark) -> None:
        earlier = cast(Marks, target.attrs.setdefault(MARKS, NO_MARKS)).marks
        if len(earlier) > MOST_MARKS:
            earlier = _thinned(earlier)
        self.state.set(target.attrs, MARKS, Marks((*earlier, mark)))
        self.record(mark, target)

    def record(self, mark: Mark, target: Obj | None = None) -> None:
        """Note something that only the checks will ask about."""
        self.history.add(mark, target)
        if mark.does:
            for visit in self.open_visits():
                visit.did |= mark.does

    def open_visits(self) -> list[Visits]:
        visits = self.history.visits
        return [
            visits[each.function.node]
            for each in self.frames
            if each.function and each.function.node in visits
        ]

    def note_assertion(self, site: tree.Node) -> None:
        if self.history.has_left_zeros:  # nothing else asks, and assertions are everywhere
            self.record(Asserted(site, self.path))

    def marks(self, target: Obj, kind: type[M]) -> list[M]:
        """The object's marks of one kind that may hold on the present path, oldest first."""
        if MARKS not in target.attrs:
            return []
        every = cast(Marks, target.attrs[MARKS]).marks
        found = [
            mark for mark in every if isinstance(mark, kind) and not paths.contradicts(mark.path, self.path)
        ]
        return sorted(found, key=lambda mark: mark.time)

    @property
    def function(self) -> Func | None:
        """The innermost that is running."""
        return next((frame.function for frame in reversed(self.frames) if frame.function), None)

    def each_option(self, value: Either, run: Callable[[Value], Value]) -> Value:
        """What happens to one option does not happen in the same run as what happens to another."""

        def assuming(option: Value) -> Value:
            self.path |= {(paths.Equals(value, option), True)}
            return run(option)

        possible = [each for each in value.options if each != NONE]
        possible = [
            each
            for each in possible
            if (paths.Equals(value, each), False) not in self.path and value.may_be(each, self.path)
        ] or possible
        if len(possible) == 1:
            return run(possible[0])
        chosen = [each for each in possible if (paths.Equals(value, each), True) in self.path]
        return self.either(*(partial(assuming, each) for each in chosen or possible))

    def path_given(self, option: Value) -> Path:
        """The path, without the assumption that this option of a value is the one."""
        return frozenset(
            (claim, truth)
            for claim, truth in self.path
            if not (isinstance(claim, paths.Equals) and claim.constant is option)
        )

    def either(self, *arms: Callable[[], Value]) -> Value:
        """The joined results of alternatives, each run from the present state."""
        if len(arms) == 1:
            return arms[0]()
        results: list[Value] = []

        def collecting(arm: Callable[[], Value]) -> Callable[[], bool]:
            def run() -> bool:
                results.append(arm())
                return True

            return run

        self.state.fork(*map(collecting, arms))
        return join_all(results) if results else data()

    @property
    def is_training(self) -> bool:
        """Whether the unit may have a backward pass."""
        return Does.BACKWARD in self.cares_about

    @property
    def forward_began(self) -> int | None:
        """When the innermost `forward` that is running did."""
        running = (f for f in reversed(self.frames) if f.function and f.function.node.name == "forward")
        return next((each.start.time for each in running), None)

    @property
    def is_in_a_try(self) -> bool:
        return any(frame.tries for frame in self.frames)


class Libraries(Protocol):
    """What Python's semantics ask about values that are not Python's own. None leaves a case to Python."""

    def is_library(self, module: str) -> bool: ...

    def describes(self, qualified: str) -> bool: ...

    def unimported(self, name: str) -> str | None:
        """What a name means in a fragment that leaves out its imports."""

    def is_module(self, type_name: str) -> bool: ...

    def is_tensor(self, type_name: str) -> bool: ...

    def is_manager(self, qualified: str) -> bool:
        """Whether it serves as a decorator without being called."""

    def passes_items_on(self, qualified: str) -> bool:
        """Whether it wraps an iterable, as a progress bar does."""

    def call(self, m: Machine, callee: Value, args: Arguments) -> Value:
        """Of anything whose code is not in the source."""

    def method(self, m: Machine, receiver: Value, name: str, args: Arguments) -> Value | None:
        """Comes before the receiver's own methods."""

    def inherited(self, m: Machine, receiver: Obj | Class, name: str, args: Arguments) -> Value:
        """A method that the source does not define."""

    def summarised(self, m: Machine, function: Func, args: Arguments, does: Does) -> Value:
        """A call of the project's that is not followed."""

    def entering(self, m: Machine, function: Func, site: tree.Node) -> None: ...

    def returned(self, m: Machine, value: Value, site: tree.Node, function: tree.FunctionDef) -> Value: ...

    def constructed(self, m: Machine, made: Obj, site: tree.Node) -> None: ...

    def attribute(self, m: Machine, holder: Value, name: str, site: tree.Node) -> Value | None: ...

    def set_attribute(self, m: Machine, holder: Value, name: str, value: Value, site: tree.Node) -> None:
        """On anything but a class, a namespace or a record."""

    def rebinding(self, m: Machine, target: tree.Node, heir: Obj, site: tree.Node) -> None:
        """An object is about to be assigned."""

    def items_in(self, m: Machine, holder: Obj) -> list[Value]: ...

    def item(self, m: Machine, holder: Value, key: Hashable, site: tree.Node) -> Value | None: ...

    def set_item(self, m: Machine, holder: Value, key: Hashable, value: Value, site: tree.Node) -> Value:
        """Gives what the holder now is."""

    def operate(self, m: Machine, name: str, operands: Sequence[Value], site: tree.Node) -> Value: ...

    def compare(
        self, m: Machine, operator: str, left: Value, right: Value, site: tree.Node
    ) -> Value | None: ...

    def truth(self, value: Obj) -> Cond | None: ...

    def assumed_in(self, m: Machine, arm: tree.Block, other: tree.Block) -> Path:
        """What the code in the two arms of an `if` tells about its test."""

    def may_step(self, branch: tree.If) -> bool:
        """Whether it has a call that may step an optimizer."""

    def shown(self, m: Machine, value: Value, site: tree.Node) -> None:
        """A value is printed or formatted."""

    def discarded(self, m: Machine, value: Value, call: tree.Call | tree.Compare) -> None:
        """A call or a comparison is a statement of its own."""


def _thinned(marks: tuple[Mark, ...]) -> tuple[Mark, ...]:
    """The first and the latest of each kind."""
    by_kind: dict[type, list[Mark]] = {}
    for mark in marks:
        by_kind.setdefault(type(mark), []).append(mark)
    return tuple(dict.fromkeys(mark for alike in by_kind.values() for mark in (*alike[:5], *alike[-20:])))
