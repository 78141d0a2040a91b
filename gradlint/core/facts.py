"""What libraries do to gradients, read from rules/libraries/ and from a team's own files.

docs/libraries.md has the format.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

from gradlint.core import data

F = TypeVar("F", bound=Callable[..., object])
# The kinds of operation that make a term of a loss, and those that carry one on towards `backward`.
SUMS = ("add", "subtract", "stack")
LINEAR = (*SUMS, "scale", "reduce", "convert")


@dataclass(frozen=True, eq=False)
class Fact:
    id: str
    library: str
    effect: str
    kind: str = ""  # which of the effect's kinds; no two effects share one
    calls: list[str] = field(default_factory=list)  # globs over qualified names
    excepts: list[str] = field(default_factory=list)  # globs that `calls` must not cover
    methods: list[str] = field(default_factory=list)  # on any object whose class is not in the source
    operations: list[str] = field(default_factory=list)  # both `torch.name(t)` and `t.name()`
    attributes: list[str] = field(default_factory=list)
    roles: dict[str, list[int | str]] = field(default_factory=dict)  # where an argument may stand
    keywords: list[str] = field(default_factory=list)  # arguments by which such a call is known
    children: dict[str, str] = field(default_factory=dict)  # submodule path -> class
    bypasses: list[str] = field(default_factory=list)  # children that `forward` never calls
    receives: list[str] = field(default_factory=list)  # what a framework passes to a hook
    traits: list[str] = field(default_factory=list)  # what else is true of it
    versions: str = ""  # the library's releases for which it holds, as in a requirement

    @property
    def meaning(self) -> str:
        """The word by which it is looked up and handled."""
        return self.kind or self.effect

    def covers(self, qualified: str) -> bool:
        """A `*` also covers inner modules, but a pattern that ends in a class never matches its methods."""
        owner, _, last = qualified.rpartition(".")
        is_member = owner.rpartition(".")[2].lstrip("_")[:1].isupper()
        return any(
            _matches(qualified, pattern) and (not is_member or pattern.endswith(f".{last}"))
            for pattern in self.calls
        ) and not _matches_any(qualified, self.excepts)

    def places(self, role: str) -> Sequence[int | str]:
        return self.roles.get(role, ())


def _matches(name: str, pattern: str) -> bool:
    """Most patterns fail on their plain beginning or end, which saves compiling them."""
    start, end = _plain_ends(pattern)
    return name.startswith(start) and name.endswith(end) and fnmatchcase(name, pattern)


def _matches_any(name: str, patterns: list[str]) -> bool:
    return any(_matches(name, pattern) for pattern in patterns)


@cache
def _plain_ends(pattern: str) -> tuple[str, str]:
    parts = re.split(r"[][*?]", pattern)
    return parts[0], parts[-1]


@dataclass(frozen=True)
class Library:
    packages: list[str]
    facts: list[Fact]


_own: list[Library] = []
_caches: list[Callable[[], None]] = []


def use(own: Sequence[Library]) -> None:
    """From now on know these libraries too, ahead of the built-in ones."""
    if list(own) != _own:
        _own[:] = own
        for forget in _caches:
            forget()


def cached(lookup: F) -> F:
    """Keep its answers for as long as the same facts are in force."""
    keeping = cache(lookup)
    _caches.append(keeping.cache_clear)
    return cast(F, keeping)


@cache
def built_in() -> list[Library]:
    return [_read(path) for path in sorted((data.RULES / "libraries").glob("*.toml"))]


def _read(path: Path) -> Library:
    table = data.read(path)
    name = next(iter(table["packages"]), path.stem)
    return Library(table["packages"], [Fact(library=name, **entry) for entry in table["fact"]])


@cached
def every() -> list[Fact]:
    return [fact for library in (*_own, *built_in()) for fact in library.facts]


@cached
def packages() -> frozenset[str]:
    """The top-level packages that the facts describe."""
    return frozenset(package for library in (*_own, *built_in()) for package in library.packages)


@cached
def claimed() -> frozenset[Fact]:
    """Those of the files that name their packages. The calls of any other count only by an import."""
    return frozenset(fact for library in (*_own, *built_in()) if library.packages for fact in library.facts)


def packages_of(fact: Fact) -> list[str]:
    return next(library.packages for library in (*_own, *built_in()) if fact in library.facts)


def is_library(module: str) -> bool:
    """Such a module is known through the facts or by name, even where the project holds its source."""
    package = module.partition(".")[0]
    return package in packages() or package in sys.stdlib_module_names


@cached
def for_call(qualified: str) -> Fact | None:
    """The first fact, in file order, about a function, class or `Class.method`."""
    close = (
        fact
        for start, end, fact in _patterns(qualified[:2], qualified[-1:])
        if qualified.startswith(start) and qualified.endswith(end)
    )
    return next((fact for fact in close if fact.covers(qualified)), None)


@cached
def _patterns(first: str, last: str) -> list[tuple[str, str, Fact]]:
    """The plain ends of those that may start and end with these letters."""
    return [each for each in _ends(first) if each[1][-1:] in (last, "")]


@cached
def _ends(first: str) -> list[tuple[str, str, Fact]]:
    if first:
        return [each for each in _ends("") if first.startswith(each[0][: len(first)])]
    return [(*_plain_ends(pattern), fact) for fact in _newest() for pattern in fact.calls]


@cached
def for_helper(qualified: str) -> Fact | None:
    """A helper counts only where it is called by its imported name, so no other lookup finds it."""
    for fact in _helpers():
        if _matches_any(qualified, fact.calls) and not _matches_any(qualified, fact.excepts):
            return fact
    return None


@cached
def _helpers() -> list[Fact]:
    return [fact for fact in every() if fact.effect == "helper"]


@cached
def property_of(qualified: str, kind: str) -> Fact | None:
    """A property adds to what another fact says of a call, so no other lookup finds it."""
    return next((fact for fact in with_effect(kind) if fact.covers(qualified)), None)


def for_method(name: str) -> Fact | None:
    return _by_method().get(name)


@cached
def _by_method() -> dict[str, Fact]:
    return {name: fact for fact in reversed(_newest()) for name in fact.methods}


@cached
def _newest() -> list[Fact]:
    return [fact for fact in every() if not fact.versions and fact.effect not in ("helper", "property")]


@cached
def _limited() -> list[Fact]:
    return [fact for fact in every() if fact.versions]


@cached
def by_release(qualified: str, method: str) -> list[Fact]:
    """The fact about a call, after those that go ahead of it in some releases."""
    usual = for_call(qualified) or for_method(method)
    limited = [fact for fact in _limited() if method in fact.methods or fact.covers(qualified)]
    if not usual:
        return limited
    return [*(fact for fact in limited if every().index(fact) < every().index(usual)), usual]


def for_operation(name: str) -> Fact | None:
    return _by_operation().get(name)


@cached
def _by_operation() -> dict[str, Fact]:
    return {name: fact for fact in reversed(every()) for name in fact.operations}


@cached
def of_operation(name: str) -> str:
    """The kind of a tensor operation or attribute; most just compute."""
    fact = for_operation(name)
    return fact.meaning if fact else "compute"


@cached
def has_trait(name: str, trait: str) -> bool:
    """Whether an operation, or a class by its qualified name, has the trait."""
    fact = for_call(name) if "." in name else for_operation(name)
    return fact is not None and trait in fact.traits


def for_attribute(name: str) -> Fact | None:
    return _by_attribute().get(name)


@cached
def of_attribute(name: str) -> str:
    fact = for_attribute(name)
    return fact.meaning if fact else ""


@cached
def _by_attribute() -> dict[str, Fact]:
    return {name: fact for fact in reversed(every()) for name in fact.attributes}


@cached
def with_effect(meaning: str) -> list[Fact]:
    """The facts of this kind, or those of this effect that name no kind."""
    return [fact for fact in every() if fact.meaning == meaning]


@cached
def keywords(meaning: str) -> frozenset[str]:
    return frozenset(name for fact in with_effect(meaning) for name in fact.keywords)


@cached
def words(*meanings: str, without: str = "") -> frozenset[str]:
    """The names by which source code would mention such facts, but for those with a trait."""
    return frozenset(
        name.rpartition(".")[2].lstrip("*")
        for meaning in meanings
        for fact in with_effect(meaning)
        if without not in fact.traits
        for name in (*fact.calls, *fact.methods, *fact.operations, *fact.attributes)
    )


@cached
def unimported(name: str) -> str | None:
    """What a name means in a fragment that leaves out its imports, if it is a library's own."""
    if name in packages():
        return name
    return _by_last_name().get(name) if name[0].isupper() or "_" in name else None


@cached
def _by_last_name() -> dict[str, str]:
    known = (fact for fact in every() if fact in claimed() and fact.effect not in ("helper", "property"))
    patterns = (each for fact in known for each in fact.calls)
    names = [each.replace("*", "") for each in sorted(patterns, key=lambda each: each[0] == "*")]
    return {each.rpartition(".")[2]: each for each in reversed(names)}
