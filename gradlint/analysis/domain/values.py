"""What an expression may evaluate to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from copy import copy
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from itertools import count
from pathlib import Path as File
from typing import TYPE_CHECKING, TypeVar

from gradlint.analysis.domain.paths import ANYWHERE, Path, contradicts
from gradlint.analysis.domain.summary import Does
from gradlint.core.events import Certainty, CutKind, Site, Step
from gradlint.syntax import tree

REST = object()  # the key of a mapping's entries whose keys are not known
clock = count()
M = TypeVar("M", bound="Mark")

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    T = TypeVar("T")

    @dataclass_transform(frozen_default=True, field_specifiers=(field,))
    def immutable(cls: type[T]) -> type[T]: ...

    @dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
    def record(cls: type[T]) -> type[T]: ...
else:  # only the type checker enforces it: a frozen instance takes three times as long to make
    immutable = dataclass(slots=True, unsafe_hash=True, repr=False)
    record = dataclass(eq=False, repr=False)


class Value:
    __slots__ = ()


class Cells(dict[Hashable, Value]):
    """Mutable storage. Writes go through `State`, which can undo them."""

    __slots__ = ("born",)

    def __init__(self, items: Iterable[tuple[Hashable, Value]] = ()) -> None:
        self.born = next(clock)
        if items:
            self.update(items)

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Graph(IntEnum):
    """Whether a value is attached to the autograd graph."""

    NONE = 0
    UNKNOWN = 1
    LIVE = 2


class RanEarly(IntEnum):
    """What a generator that was run whole has done earlier than it would in a real run."""

    NOTHING = 0
    ACTIONS = 1  # such as steps and `zero_grad`
    ANYTHING = 2


class Source(Enum):
    GIVEN = "given"  # an argument or name from outside the code in sight
    COMPUTED = "computed"  # the result of a call that was not followed
    BUILT = "built"  # constructed in sight
    LOADED = "loaded"  # a pretrained model


@immutable
class Const(Value):
    value: object
    site: Site | None = field(default=None, compare=False)


@immutable
class Ref(Value):
    """A module, class or function of a library, by qualified name."""

    name: str


@immutable
class Cut:
    """Why no gradient passes. Where grad mode is off, `site` is what switched it off."""

    kind: CutKind
    site: Site
    is_inference: bool = False  # its results cannot even be saved for another backward
    says: str = "gradients are switched off here"
    certainty: Certainty = Certainty.ALWAYS  # less where a setting out of sight may lift it


@dataclass(eq=False, slots=True)
class Node:
    """One operation in the history of a tensor. Unlike autograd's, this history goes on past a cut.

    `effect` is a tensor operation's, or "layer" (a module is called), "weight", "leaf", "loss", "target",
    "unknown" (a call that was not followed), "given" (an unknown operand) or "join" (one of the inputs).
    """

    effect: str
    inputs: tuple[Node, ...] = ()
    site: Site | None = None
    name: str = ""
    path: Path = ANYWHERE
    source: Obj | None = None  # what it would train, besides its inputs
    cut: Cut | None = None
    is_term: bool = False  # a scalar, or the result of a loss function
    maker: Obj | None = None  # the layer without weights, the loss or the distribution that computed it
    divisor: tuple[Value, ...] = ()  # of a division: see `amounts`
    time: int = field(init=False, default_factory=clock.__next__)

    @property
    def place(self) -> Site | None:
        """The call that holds its options. For a layer or a loss object, that is where the object is made."""
        return self.maker.site if self.maker else self.site


@dataclass(eq=False, slots=True)
class Obj(Value):
    """Any object with an identity. With no `type` and no `cls` it is the unknown value."""

    source: Source = Source.GIVEN
    graph: Graph = Graph.UNKNOWN
    type: str = ""  # the library class that it is, or derives from
    cls: Class | None = None
    site: Site | None = None
    is_module: bool = False  # may be learned late, from how it is used
    parent: Obj | None = None  # it is `parent.label`
    label: str = ""
    attrs: Cells = field(default_factory=Cells)
    parts: dict[str, Obj] = field(default_factory=dict)  # attributes that were read but never seen set
    owners: dict[Obj, Mark] = field(default_factory=dict)  # modules that it was registered in, and where
    node: Node | None = None  # for the result of a call on tensors
    variable: tuple[int, str] | None = None  # the outermost that it is assigned to, with the calls' depth
    wraps: Obj | None = None  # a data-parallel wrapper is this module in all but its call

    @property
    def born(self) -> int:
        return self.attrs.born

    def part(self, label: str) -> Obj:
        if label not in self.parts:
            self.parts[label] = Obj(self.source, self.graph, parent=self, label=label, node=self.node)
        return self.parts[label]


@immutable
class Generated:
    """A value comes from the `generate` call at `site`."""

    site: Site
    path: Path = field(compare=False)
    recognised: bool = True  # the call is known to be what its name suggests
    sure: bool = True  # nothing unknown has been mixed in since
    floats: bool = False  # scores or hidden states, not token ids
    way: tuple[Step, ...] = field(default=(), compare=False)


@immutable
class Tensor(Value):
    """A tensor, or anything computed from one."""

    graph: Graph
    cuts: tuple[Generated, ...] = ()  # why all of it has no graph, on the cut's path
    terms: tuple[Generated, ...] = ()  # why one of its summands has none
    fed: frozenset[Site] = frozenset()  # cuts whose values it uses as constants
    scalar: bool = False
    is_loss: bool = False
    given: bool = field(default=False, compare=False)  # an unknown argument or attribute, as it came
    node: Node | None = None  # None for a constant
    window: tree.Opaque | None = field(default=None, compare=False)  # the slice of its last axis that made it
    factors: tuple[Value, ...] = field(default=(), compare=False)  # if it may be a number: see `amounts`


@immutable
class Param(Value):
    """One weight of a module or, with no name, any member of its `parameters()`."""

    owner: Obj
    name: str
    site: Site = field(compare=False)
    identity: Hashable
    birth: Path = field(default=ANYWHERE, compare=False)  # the path on which its loop began
    passed: Path = ANYWHERE  # tests that it passed before it was put into a container
    picked: bool = False  # taken by position or key, so it stands for some members only
    is_detached: bool = False  # the `.data` of a weight that may be partitioned


@immutable
class Grad(Value):
    parameter: Param
    site: Site = field(compare=False)
    time: int = field(default_factory=clock.__next__, compare=False)


@immutable
class Cond(Value):
    """An undecided test, with what either outcome tells."""

    if_true: Path
    if_false: Path


@immutable
class Items(Value):
    values: tuple[Value, ...]
    exact: bool  # otherwise each item is one of the values


@dataclass(eq=False, slots=True)
class Seq(Value):
    cells: Cells
    lazy: Site | None = None  # where it was made, if it can be read only once
    ran_early: RanEarly = RanEarly.NOTHING

    @property
    def items(self) -> Items:
        return self.cells[REST]  # type: ignore[return-value]


Reader = Callable[[Value], bool]  # takes a generator's item, and says whether the generator goes on


@dataclass(eq=False, slots=True)
class Pending(Value):
    """A generator that has not been read. Only a variable can hold one."""

    run_whole: Callable[[], Value]
    run_in_turns: Callable[[Reader], object]
    code: tree.FunctionDef | None = None
    cells: Cells = field(default_factory=Cells)  # its items, once it has run


@dataclass(eq=False, slots=True)
class Map(Value):
    cells: Cells = field(default_factory=Cells)
    why: tuple[Step, ...] = ()  # the file that it was read from
    is_record: bool = False  # its keys are attributes too
    sought: set[str] | None = None  # if it may be a registry: the keys whose entries have been looked for


@dataclass(eq=False, slots=True)
class Scope:
    parent: Scope | None
    module: Namespace
    cells: Cells = field(default_factory=Cells)
    outer: dict[str, Scope] = field(default_factory=dict)  # by `global` and `nonlocal`
    is_captured: bool = False  # a function that was defined in it may outlive it
    function: tree.FunctionDef | None = None  # whose variables it holds

    @property
    def outermost(self) -> tree.Body | None:
        """That of the outermost function around it."""
        own = self.function.later if self.function else None
        return own or (self.parent.outermost if self.parent else None)

    def look_up(self, name: str) -> Value | None:
        scope: Scope | None = self
        while scope:
            if (found := scope.cells.get(name)) is not None:
                return found
            scope = scope.parent
        return None

    def capture(self) -> None:
        self.is_captured = True
        if self.parent:
            self.parent.capture()


@dataclass(eq=False)
class Namespace(Value):
    """A Python module, package or notebook of the project. A name is defined when it is first read."""

    file: File
    is_script: bool = False  # its top level runs in order
    sought: set[str] = field(default_factory=set)
    has_run: set[object] = field(default_factory=set)  # of its top-level statements
    starred: list[Value] = field(default_factory=list)  # by a `from x import *` that has run

    def __post_init__(self) -> None:
        self.scope = Scope(None, self)


@immutable
class Func(Value):
    node: tree.FunctionDef
    scope: Scope
    owner: Class | None = None
    kind: str = ""  # what a decorator of Python's has made of it, such as "property" or "cached"
    managers: tuple[Manager | Pending, ...] = ()  # decorators such as `no_grad`
    receiver: Value | None = None  # once it is bound
    defaults: tuple[tuple[str, Value], ...] = ()  # those that are not literals


@dataclass(eq=False, slots=True)
class Partial(Value):
    function: Value
    positional: tuple[Value, ...]
    keywords: tuple[tuple[str, Value], ...]


@dataclass(eq=False, slots=True)
class Probe(Value):
    """Stands in for a function, to see how it is called."""

    calls: list[tuple[list[Value], Ambient]] = field(default_factory=list)
    result: Value = field(default_factory=Obj)


@dataclass(eq=False, slots=True)
class Class(Value):
    node: tree.ClassDef
    ancestors: list[Class]  # those in the source, nearest first
    type: str  # its library base, if any
    is_foreign: bool  # it has a base that is not in the source
    file: File
    cells: Cells = field(default_factory=Cells)

    def defines(self, name: str) -> bool:
        return any(name in each.cells for each in (self, *self.ancestors))


@immutable
class Super(Value):
    after: Class
    receiver: Value


@immutable
class Manager(Value):
    """What a `with` block changes while it runs."""

    grad: Cut | bool | None = None  # a cut switches it off, True on
    gathered: tuple[Value, ...] = ()
    read_only: Site | None = None
    partitions: tuple[Mark, ...] = ()
    value: Value = Const(None)
    keeps_inference: bool = False  # it cannot lift inference mode
    at_exit: tuple[tuple[Mark, Obj | None], ...] = ()  # what a generator does after its `yield`
    ran_early: RanEarly = RanEarly.NOTHING
    suppresses: bool = False  # an exception ends only its block


@immutable
class Ambient(Value):
    """What the open `with` blocks and calls have changed."""

    off: Cut | None = None  # only where grad mode is off on every path
    gathered: tuple[Value, ...] = ()
    read_only: Site | None = None  # a gather that will drop what is written inside it
    partitions: tuple[Mark, ...] = ()
    in_forward: bool = False


@immutable
class Assumed(Value):
    path: Path


@record
class Mark:
    """Something that happened, on some path."""

    site: Site
    path: Path
    time: int = field(init=False, default_factory=clock.__next__)
    does = Does.NOTHING  # for the kinds that tell what the functions around them do

    def on(self: M, path: Path) -> M:
        """The same moment, in a run that takes this path too."""
        narrowed = copy(self)
        object.__setattr__(narrowed, "path", self.path | path)
        return narrowed


@immutable
class Marks(Value):
    marks: tuple[Mark, ...] = ()


@dataclass(eq=False, slots=True)
class Either(Value):
    options: tuple[Value, ...]
    branches: tuple[tuple[Value | None, Path], ...] = ()  # that it was joined from: each one's value and path

    def may_be(self, option: Value, path: Path) -> bool:
        """Whether a run on this path can have taken a branch that gives the option."""
        giving = [taken for value, taken in self.branches if value and option in options(value)]
        return not giving or any(not contradicts(taken, path) for taken in giving)


NONE = Const(None)
NEVER = Const(NotImplemented)  # the result of a call that ends the program
PLAIN = Tensor(Graph.NONE)
CONSTANT = Node("fresh")


def unknown() -> Obj:
    return Obj(Source.COMPUTED)


def data() -> Obj:
    """An unknown number, string, setting or batch: whatever it is, it has no graph."""
    return Obj(graph=Graph.NONE)


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)
