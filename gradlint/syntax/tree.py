"""The small tree that the interpreter walks. Sugar is gone: a comprehension is loops around a `Yield`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gradlint.core.finding import Span
from gradlint.syntax.outline import Function
from gradlint.syntax.remembering import remembered


class Origin(Protocol):
    def locate(self, serial: int) -> Span: ...


@dataclass(slots=True, eq=False, repr=False)
class Node:
    origin: Origin = field(init=False, repr=False)
    serial: int = field(init=False, repr=False)  # from 1, in the order of lowering

    def span(self) -> Span:
        return self.origin.locate(self.serial)


Block = list[Node]


@dataclass(slots=True, eq=False, repr=False)
class Name(Node):
    id: str


@dataclass(slots=True, eq=False, repr=False)
class Literal(Node):
    value: object


@dataclass(slots=True, eq=False, repr=False)
class Attribute(Node):
    value: Node
    name: str


@dataclass(slots=True, eq=False, repr=False)
class Subscript(Node):
    value: Node
    index: Node


@dataclass(slots=True, eq=False, repr=False)
class Starred(Node):
    value: Node


@dataclass(slots=True, eq=False, repr=False)
class Call(Node):
    function: Node
    positional: list[Node]
    keywords: list[tuple[str | None, Node]]  # None for `**`

    @property
    def method(self) -> str:
        """The `f` of `x.f()`; empty for a plain `f()`."""
        return getattr(self.function, "name", "")

    @property
    def called(self) -> str:
        """The `f` of either."""
        return self.method or getattr(self.function, "id", "")


@dataclass(slots=True, eq=False, repr=False)
class Operation(Node):
    """Arithmetic, named as torch names it: "add", "neg", or "mul_" for `*=`."""

    name: str
    operands: list[Node]


@dataclass(slots=True, eq=False, repr=False)
class Compare(Node):
    operator: str  # "is", "==", "in", or another; `a != b` is `Not(Compare("=="))`
    left: Node
    right: Node


@dataclass(slots=True, eq=False, repr=False)
class Not(Node):
    operand: Node


@dataclass(slots=True, eq=False, repr=False)
class Logical(Node):
    is_and: bool
    left: Node
    right: Node


@dataclass(slots=True, eq=False, repr=False)
class Choice(Node):
    test: Node
    then: Node
    otherwise: Node


@dataclass(slots=True, eq=False, repr=False)
class Sequence(Node):
    items: list[Node]


@dataclass(slots=True, eq=False, repr=False)
class Mapping(Node):
    items: list[tuple[Node | None, Node]]  # None for `**`


@dataclass(slots=True, eq=False, repr=False)
class Comprehension(Node):
    body: Block
    is_mapping: bool
    is_filtered: bool  # it has an `if`, or one inside it has
    is_lazy: bool = False


@dataclass(slots=True, eq=False, repr=False)
class Text(Node):
    """A formatted string."""

    parts: list[Node]


@dataclass(slots=True, eq=False, repr=False)
class Opaque(Node):
    """Something whose parts run but whose value is not followed, such as a slice."""

    parts: list[Node]
    starts_one_later: bool = False  # as `[1:]` and `[i + 1 : j]` do
    ends: slice | None = None  # of a slice such as `[:2]` or `[1:-1]`


@dataclass(slots=True, eq=False, repr=False)
class Yield(Node):
    value: Node


@dataclass(slots=True, eq=False, repr=False)
class Assign(Node):
    """A statement, or `:=`."""

    targets: list[Node]
    value: Node
    annotation: Node | None = field(default=None, kw_only=True)  # it never runs


@dataclass(slots=True, eq=False, repr=False)
class Declare(Node):
    """An annotation with no value. It does nothing, except to give a dataclass a field."""

    targets: list[Node]
    annotation: Node | None = field(default=None, kw_only=True)


@dataclass(slots=True, eq=False, repr=False)
class If(Node):
    test: Node
    then: Block
    otherwise: Block


@dataclass(slots=True, eq=False, repr=False)
class Loop(Node):
    """`for`; or `while`, with no target and its test at the top of the body."""

    target: Node | None
    iterable: Node | None
    body: Block


@dataclass(slots=True, eq=False, repr=False)
class With(Node):
    manager: Node
    target: Node | None
    body: Block


@dataclass(slots=True, eq=False, repr=False)
class Try(Node):
    body: Block
    handlers: list[Block]
    finally_: Block


@dataclass(slots=True, eq=False, repr=False)
class Return(Node):
    value: Node


@dataclass(slots=True, eq=False, repr=False)
class Jump(Node):
    kind: str  # "break", "continue" or "raise"


@dataclass(slots=True, eq=False, repr=False)
class Import(Node):
    module: str
    level: int
    name: str | None  # after `from module import`; "*" for all
    alias: str | None


@dataclass(slots=True, eq=False, repr=False)
class Outer(Node):
    """`global` or `nonlocal`."""

    names: list[str]
    is_global: bool


@dataclass(slots=True, eq=False, repr=False)
class Parameter(Node):
    name: str
    kind: str  # "" where it may be positional, "keyword", "*" or "**"
    default: Node | None
    annotation: Node | None


class Body(NamedTuple):
    """That of a function which is not inside another."""

    outline: Function
    parse: Callable[[], tuple[list[Parameter] | None, Block]]


@dataclass(slots=True, eq=False, repr=False)
class FunctionDef(Node):
    name: str  # empty for a lambda
    parameters: list[Parameter]
    body: Block
    decorators: list[Node]
    words: tuple[str, ...]  # the names, attributes and short strings in it
    is_generator: bool
    later: Body | None = field(default=None, init=False, repr=False)  # its inside is parsed when first read

    def has(self, words: frozenset[str]) -> bool:
        return not words.isdisjoint(self.words)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name not in ("parameters", "body"):
                raise AttributeError(name)
            parameters, self.body = self.later.parse()
            if parameters is not None:
                self.parameters = parameters
            return getattr(self, name)


@dataclass(slots=True, eq=False, repr=False)
class ClassDef(Node):
    name: str
    bases: list[Node]
    body: Block
    decorators: list[Node]


def descend(*roots: object) -> Iterator[Node]:
    """Every node at or below the given nodes and blocks."""
    pending = list(roots)
    while pending:
        item = pending.pop()
        if isinstance(item, Node):
            yield item
            parts: tuple[str, ...] = item.__match_args__
            pending += [getattr(item, part) for part in parts]
        elif isinstance(item, (list, tuple)):
            pending += item


def calls(*roots: object) -> Iterator[Call]:
    return (each for each in descend(*roots) if isinstance(each, Call))


def mentions(words: frozenset[str], block: Block) -> bool:
    """Whether one of the words stands in the block as a name, an attribute or a string."""
    return any(not words.isdisjoint(_words(statement)) for statement in block)


@remembered(10_000)
def _words(statement: Node) -> frozenset[object]:
    if isinstance(statement, FunctionDef):
        return frozenset(statement.words).union(*map(_words, statement.decorators))
    if isinstance(statement, ClassDef):
        return frozenset().union(*map(_words, statement.body))
    holds = {Name: "id", Attribute: "name", Literal: "value"}
    return frozenset(getattr(node, holds[type(node)]) for node in descend(statement) if type(node) in holds)
