"""What an expression may evaluate to, and how two possibilities become one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from functools import reduce
from itertools import count
from pathlib import Path as File

from gradlint.core.events import CutKind, Site, Step
from gradlint.flow.paths import ANYWHERE, Path
from gradlint.syntax import tree

MOST_OPTIONS = 5
MOST_ITEMS = 12
MOST_CUTS = 6
REST = object()  # the key of a mapping's entries whose keys are not known
clock = count()


class Value:
    __slots__ = ()


class Cells(dict[Hashable, Value]):
    """Mutable storage. Writes go through `State`, which can undo them."""

    __slots__ = ("born",)

    def __init__(self, items: Iterable[tuple[Hashable, Value]] = ()) -> None:
        super().__init__(items)
        self.born = next(clock)

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class Graph(IntEnum):
    """Whether a value is attached to the autograd graph."""

    NONE = 0
    UNKNOWN = 1
    LIVE = 2


class Source(Enum):
    GIVEN = "given"  # an argument or name from outside the code in sight
    COMPUTED = "computed"  # the result of a call that was not followed
    BUILT = "built"  # constructed in sight
    LOADED = "loaded"  # a pretrained model


@dataclass(frozen=True, slots=True)
class Const(Value):
    value: object
    site: Site | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class Ref(Value):
    """A module, class or function of a library, by qualified name."""

    name: str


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
    owners: list[Obj] = field(default_factory=list)  # modules that it was assigned into

    def part(self, label: str) -> Obj:
        if label not in self.parts:
            self.parts[label] = Obj(self.source, self.graph, parent=self, label=label)
        return self.parts[label]


@dataclass(frozen=True, slots=True)
class Cut:
    site: Site
    kind: CutKind
    path: Path = field(compare=False)
    recognised: bool = True  # the call is known to be what its name suggests
    sure: bool = True  # nothing unknown has been mixed in since
    floats: bool = False  # scores or hidden states, not token ids
    way: tuple[Step, ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Tensor(Value):
    """A tensor, or anything computed from one."""

    graph: Graph
    cuts: tuple[Cut, ...] = ()  # why all of it has no graph, on the cut's path
    terms: tuple[Cut, ...] = ()  # why one of its summands has none
    fed: frozenset[Site] = frozenset()  # cuts whose values it uses as constants
    scalar: bool = False
    is_loss: bool = False
    given: bool = field(default=False, compare=False)  # an unknown argument or attribute, as it came


@dataclass(frozen=True, slots=True)
class Param(Value):
    """One weight of a module or, with no name, any member of its `parameters()`."""

    owner: Obj
    name: str
    site: Site = field(compare=False)
    identity: Hashable
    birth: Path = field(default=ANYWHERE, compare=False)  # the path on which its loop began
    passed: Path = ANYWHERE  # tests that it passed before it was put into a container
    picked: bool = False  # taken by position or key, so it stands for some members only


@dataclass(frozen=True, slots=True)
class Grad(Value):
    parameter: Param


@dataclass(frozen=True, slots=True)
class Cond(Value):
    """An undecided test, with what either outcome tells."""

    if_true: Path
    if_false: Path


@dataclass(frozen=True, slots=True)
class Items(Value):
    values: tuple[Value, ...]
    exact: bool  # otherwise each item is one of the values


@dataclass(eq=False, slots=True)
class Seq(Value):
    cells: Cells

    @classmethod
    def of(cls, values: Iterable[Value], exact: bool = True) -> Seq:
        return cls(Cells([(REST, items(values, exact))]))

    @property
    def items(self) -> Items:
        found = self.cells[REST]
        assert isinstance(found, Items)
        return found


@dataclass(eq=False, slots=True)
class Map(Value):
    cells: Cells = field(default_factory=Cells)
    why: tuple[Step, ...] = ()  # the file that it was read from
    is_record: bool = False  # its keys are attributes too


@dataclass(eq=False, slots=True)
class Scope:
    parent: Scope | None
    module: Namespace
    cells: Cells = field(default_factory=Cells)
    outer: dict[str, Scope] = field(default_factory=dict)  # by `global` and `nonlocal`


@dataclass(eq=False)
class Namespace(Value):
    """A Python module, package or notebook of the project."""

    file: File
    body: tree.Block = field(default_factory=list)
    words: frozenset[str] = frozenset()
    starred: list[Value] = field(default_factory=list)  # by `from x import *`
    hints_at_zero3: bool | None = None

    def __post_init__(self) -> None:
        self.scope = Scope(None, self)


@dataclass(frozen=True, slots=True)
class Func(Value):
    node: tree.FunctionDef
    scope: Scope
    owner: Class | None = None
    kind: str = ""  # "staticmethod", "classmethod", "property" or "contextmanager"
    managers: tuple[Manager, ...] = ()  # decorators such as `no_grad`
    receiver: Value | None = None  # once it is bound


@dataclass(eq=False, slots=True)
class Partial(Value):
    function: Value
    positional: tuple[Value, ...]
    keywords: tuple[tuple[str, Value], ...]


@dataclass(eq=False, slots=True)
class Class(Value):
    node: tree.ClassDef
    ancestors: list[Class]  # those in the source, nearest first
    type: str  # its library base, if any
    is_foreign: bool  # it has a base that is not in the source
    cells: Cells = field(default_factory=Cells)


@dataclass(frozen=True, slots=True)
class Super(Value):
    after: Class
    receiver: Value


@dataclass(frozen=True, slots=True)
class Manager(Value):
    """What a `with` block changes while it runs."""

    grad: bool | None = None
    gathered: tuple[Value, ...] = ()
    partitions: tuple[Mark, ...] = ()
    value: Value = Const(None)


@dataclass(frozen=True, slots=True)
class Ambient(Value):
    """What the open `with` blocks and calls have changed."""

    grad: bool = True  # off only where it is off on every path
    gathered: tuple[Value, ...] = ()
    partitions: tuple[Mark, ...] = ()
    in_forward: bool = False


@dataclass(frozen=True, slots=True)
class Assumed(Value):
    path: Path


@dataclass(frozen=True, eq=False)
class Mark:
    """Something that happened to an object, on some path."""

    site: Site
    path: Path
    time: int = field(init=False, default_factory=lambda: next(clock))


@dataclass(frozen=True, slots=True)
class Marks(Value):
    marks: tuple[Mark, ...] = ()


@dataclass(eq=False, slots=True)
class Either(Value):
    options: tuple[Value, ...]


NONE = Const(None)
NEVER = Const(NotImplemented)  # the result of a call that ends the program
PLAIN = Tensor(Graph.NONE)


def unknown() -> Obj:
    return Obj(Source.COMPUTED)


def data() -> Obj:
    """An unknown number, string, setting or batch: whatever it is, it has no graph."""
    return Obj(graph=Graph.NONE)


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def items(values: Iterable[Value], exact: bool) -> Items:
    listed = tuple(values)
    if exact and (len(listed) <= MOST_ITEMS or all(isinstance(value, Const) for value in listed)):
        return Items(listed, exact=True)
    distinct = tuple(dict.fromkeys(listed))
    return Items(distinct if len(distinct) <= MOST_ITEMS else (unknown(),), exact=False)


def distinct_cuts(cuts: Iterable[Cut]) -> tuple[Cut, ...]:
    found: dict[Cut, Cut] = {}
    for cut in cuts:
        first = found.setdefault(cut, cut)
        if first.path is not cut.path:
            found[cut] = replace(first, path=first.path & cut.path)
    return tuple(found.values())[:MOST_CUTS]


def join_all(values: Iterable[Value]) -> Value:
    listed = list(values)
    return reduce(join, listed) if listed else unknown()


def join(a: Value, b: Value) -> Value:
    match a, b:
        case _ if a is b:
            return a
        case Tensor(), Tensor():
            return Tensor(
                max(a.graph, b.graph),
                distinct_cuts(a.cuts + b.cuts),
                distinct_cuts(a.terms + b.terms),
                a.fed | b.fed,
                a.scalar and b.scalar,
                a.is_loss and b.is_loss,
            )
        case Assumed(), Assumed():
            return Assumed(a.path & b.path)
        case Marks(), Marks():
            return Marks(tuple(dict.fromkeys(a.marks + b.marks)))
        case Items(), Items() if a.exact and b.exact and len(a.values) == len(b.values):
            return Items(tuple(map(join, a.values, b.values)), exact=True)
        case Items(), Items():
            return items(a.values + b.values, exact=False)
        case Ambient(), Ambient():
            gathered = tuple(dict.fromkeys(a.gathered + b.gathered))
            return Ambient(a.grad or b.grad, gathered, a.partitions, a.in_forward or b.in_forward)
    merged = list(dict.fromkeys(options(a) + options(b)))
    if len(tensors := [value for value in merged if isinstance(value, Tensor)]) > 1:
        merged = [join_all(tensors), *(value for value in merged if not isinstance(value, Tensor))]
    if len(merged) > MOST_OPTIONS:
        # Keep what carries a cut, and one unknown in place of the rest.
        merged = [*(value for value in merged if isinstance(value, Tensor)), unknown()]
    if isinstance(a, Either) and tuple(merged) == a.options:
        return a
    return merged[0] if len(merged) == 1 else Either(tuple(merged))
