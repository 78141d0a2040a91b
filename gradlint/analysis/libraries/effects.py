"""The handlers of effects and their kinds, by `Fact.meaning`. Each is in the file for its subject."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from gradlint.analysis.domain.joins import unwrapped
from gradlint.analysis.domain.paths import Path
from gradlint.analysis.domain.values import NONE, Cond, Const, Obj, Value, options, unknown
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.syntax import tree


@dataclass(slots=True)
class LibraryCall:
    """A call that a fact describes."""

    fact: Fact
    name: str
    args: Arguments
    receiver: Obj  # of a method; otherwise a new object of the called name's type

    @property
    def site(self) -> tree.Node:
        return self.args.site

    def given(self, role: str) -> Value | None:
        return self.args.at(self.fact.places(role))

    def value(self, role: str) -> Value:
        return self.given(role) or unknown()

    def for_property(self, kind: str, role: str) -> Value | None:
        """The argument that has this role in a property of what is called."""
        fact = facts.property_of(self.name, kind)
        return self.args.at(fact.places(role)) if fact else None

    def is_set(self, role: str) -> bool:
        """Whether it is given, as anything but None or False."""
        return self.given(role) not in (None, NONE, Const(False))

    def objects(self, role: str) -> list[Obj]:
        return [each for each in options(unwrapped(self.value(role))) if isinstance(each, Obj)]

    def flag(self, role: str, default: bool) -> bool | None:
        """None where the source does not settle it."""
        found = self.given(role)
        if found is None:
            return None if self.args.spread else default
        return bool(found.value) if isinstance(found, Const) else None

    def rest(self) -> Arguments:
        """The arguments after those that have a role, which it passes on."""
        places = [place for role in self.fact.roles.values() for place in role]
        taken = 1 + max((place for place in places if isinstance(place, int)), default=-1)
        keywords = {name: value for name, value in self.args.keywords.items() if name not in places}
        return Arguments(self.site, self.args.positional[taken:], keywords, self.args.spread)


def when(m: Machine, test: bool | Cond, action: Callable[[], object]) -> None:
    """What a library does only under a condition."""

    def arm(assumed: Path, acts: bool) -> Value:
        m.path |= assumed
        if acts:
            action()
        return NONE

    if isinstance(test, Cond):
        m.either(partial(arm, test.if_true, True), partial(arm, test.if_false, False))
    elif test:
        action()


Effect = Callable[[Machine, LibraryCall], Value | None]  # None leaves the call unknown
Constructor = Callable[[Machine, LibraryCall], None]
M = TypeVar("M", bound=Effect)
CALLS: dict[str, Effect] = {}
CONSTRUCTORS: dict[str, Constructor] = {}


def effect(meaning: str) -> Callable[[M], M]:
    def register(handler: M) -> M:
        CALLS[meaning] = handler
        return handler

    return register


def constructor(*meanings: str) -> Callable[[Constructor], Constructor]:
    """The effect of a class's `__init__`, which a subclass in the source may call too."""

    def register(handler: Constructor) -> Constructor:
        CONSTRUCTORS.update(dict.fromkeys(meanings, handler))
        return handler

    return register
