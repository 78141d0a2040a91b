"""The names that a model gives to its parameters and modules, and which of them a test picks.

A loop over `named_parameters()` runs once, for any member. A test of that member's name is worked out for all
names at once, as two bit masks: those that surely pass, and those that surely fail.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.values import Obj, Value
from gradlint.core.events import Site

NAME = object()  # the key of a `Name` among the attributes of the string that stands for it
NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")  # a whole segment of a name


class Entry(NamedTuple):
    """A parameter or a module of a model."""

    name: str
    owner: Obj  # the innermost module around it that the source knows as an object
    path: str = ""  # from there
    cls: str = ""  # of a module
    is_sure: bool = True  # every run has it
    is_numbered: bool = False  # the numbers in its name stand for any block's
    rest: frozenset[str] | None = None  # it stands for more names, which go on with these words, or with any
    bypassed_by: Site | None = None  # where the parent that never calls it is built


@dataclass(eq=False)
class Roster:
    """What one loop goes over."""

    module: Obj
    entries: list[Entry]
    optional: frozenset[str] = frozenset()  # the words of parts that another configuration would add
    prefixes: tuple[str, ...] = ("",)  # that a wrapper may put before each name
    is_default: bool = False  # the model is the one that a setting names by default
    has_all_weights: bool = False  # each of the model's parameters has its entry
    new_heads: list[Obj] = field(default_factory=list)  # that a library has made for new labels
    _masks: dict[Obj, int] = field(default_factory=dict)

    @property
    def everything(self) -> int:
        """The last bit stands for the optional parts."""
        return (2 << len(self.entries)) - 1

    @property
    def is_complete(self) -> bool:
        return all(entry.rest != frozenset() for entry in self.entries)

    def mask_of(self, module: Obj) -> int:
        """The parameters of a module of the source's, or of a part of a library's model."""
        if module not in self._masks:
            root, *parts = structure.lineage(module)
            path, inside = "".join(f"{each.label.strip('[]')}." for each in parts), structure.below(module)
            self._masks[module] = sum(
                1 << number
                for number, entry in enumerate(self.entries)
                if not entry.cls
                and (entry.owner in inside or (entry.owner is root and entry.path.startswith(path)))
            )
        return self._masks[module]

    def at(self, mask: int) -> Iterator[Entry]:
        return (entry for number, entry in enumerate(self.entries) if mask >> number & 1)


@dataclass(eq=False)
class Members:
    """The roster of a loop, which is drawn up only if a name is tested."""

    draw_up: Callable[[], Roster]
    member: Value  # the parameter or module that goes with the name
    prefix: str | None = None  # where it is known through which wrapper they are read

    @cached_property
    def roster(self) -> Roster:
        roster = self.draw_up()
        roster.prefixes = roster.prefixes if self.prefix is None else (self.prefix,)
        return roster


@dataclass(eq=False)
class Name(Value):
    """A member's name, or what methods of strings have made of it."""

    members: Members
    steps: tuple[Callable[[object], object], ...] = ()
    matches: dict[object, Match] = field(default_factory=dict)  # so that a test that recurs is the same test


@dataclass(eq=False)
class Match:
    members: Members
    passing: int
    failing: int
    how: str  # "contains", "starts with", "ends with", "is", "matches" or "always"
    text: str
    site: Site
    is_default: bool = False  # the text is a setting's
    is_chosen: bool = False  # it is not written in the code, but given for this run

    @property
    def is_empty(self) -> bool:
        return self.failing == self.members.roster.everything


class Selection(NamedTuple):
    """What passes all the tests on a path."""

    roster: Roster
    passing: int
    failing: int
    matches: tuple[Match, ...]

    @property
    def is_empty(self) -> bool:
        return self.failing == self.roster.everything

    @property
    def is_all(self) -> bool:
        return self.passing == self.roster.everything

    @property
    def is_default(self) -> bool:
        return self.roster.is_default or any(each.is_default for each in self.matches)

    def picks(self, module: Obj) -> bool | None:
        """True if it has all of the module's parameters, and False if it surely has none."""
        mask = self.roster.mask_of(module)
        if mask and mask & self.passing == mask:
            return True
        if module is self.roster.module and not self.is_empty:
            return None  # it may have one of the optional parts
        return False if mask and mask & self.failing == mask else None


def name_in(value: Value) -> Name | None:
    found = value.attrs.get(NAME) if isinstance(value, Obj) else None
    return found if isinstance(found, Name) else None


def may_spell(text: str, words: frozenset[str], is_regex: bool) -> bool:
    """Whether a name may pass a test of this text by having one of the words."""
    text = re.sub(r"\d", "", text.lower())
    pieces = re.findall(r"[a-z_]+" if is_regex else r"(?=(\.[a-z_]+\.?|^[a-z_]+\.?))", text)
    if not pieces or (is_regex and re.search(r"\\[a-z]|\[|\(\?!", text)):
        return bool(words)
    spelt = re.sub(r"\d", "", f".{'.'.join(words).lower()}.")
    return any(piece in spelt for piece in pieces)


def matches_in(path: Iterable[tuple[object, bool]]) -> list[Match]:
    """In the order of the source."""
    found: list[Match] = []
    for claim, _ in path:
        if isinstance(claim, paths.Both):
            found += matches_in([*claim.left.if_true, *claim.right.if_true])  # type: ignore[attr-defined]
        elif isinstance(claim, paths.Contains) and isinstance(claim.match, Match):
            found.append(claim.match)
    return sorted(set(found), key=lambda each: (getattr(each.site, "serial", 0), each.text))


def selection(tests: paths.Path) -> Selection | None:
    """None unless they test the names of one loop. Any other test may fail for any member."""
    matches = matches_in(tests)
    if len({each.members for each in matches}) != 1:
        return None
    roster = matches[0].members.roster
    unguarded = [(claim, truth) for claim, truth in tests if not isinstance(claim, paths.Guard)]
    return Selection(roster, *_masks(unguarded, roster), tuple(matches))


def _masks(tests: Iterable[tuple[object, bool]], roster: Roster) -> tuple[int, int]:
    passing, failing = roster.everything, 0
    for claim, truth in tests:
        masks = 0, 0
        if isinstance(claim, paths.Both):
            masks = _masks([*claim.left.if_true, *claim.right.if_true], roster)  # type: ignore[attr-defined]
        elif isinstance(claim, paths.Contains) and isinstance(claim.match, Match):
            masks = claim.match.passing, claim.match.failing
        passing &= masks[not truth]
        failing |= masks[truth]
    return passing, failing
