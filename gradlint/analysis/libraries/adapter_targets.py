"""Which of a model's modules the configuration of an adapter names."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradlint.analysis.domain import configured, names, paths
from gradlint.analysis.domain.marks import StrayTarget, Target
from gradlint.analysis.domain.names import Entry, Roster
from gradlint.analysis.domain.values import NONE, REST, Const, Obj, Value, options
from gradlint.analysis.libraries import inventory, kinds
from gradlint.analysis.python import containers
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.syntax import tree

Pattern = tuple[Const, bool]  # a name, and whether it is a regular expression
EVERY_LINEAR = "all-linear"
ARCHITECTURE = "model_type"  # in a model's configuration
EXPECTS_AN_ERROR = frozenset({"raises", "assertRaises", "assertRaisesRegex"})  # of pytest and unittest


def setting(config: Obj, role: str) -> Value:
    fact = facts.for_call(config.type)
    return config.attrs.get(attribute(fact, role), NONE) if fact and role in fact.roles else NONE


def attribute(fact: Fact, role: str) -> str:
    """A configuration keeps an argument under its keyword."""
    return next((place for place in fact.roles[role] if isinstance(place, str)), role)


def patterns(m: Machine, value: Value) -> list[Pattern | None]:
    """None for one that is not known."""
    found: list[Pattern | None] = []
    for option in options(value):
        if (given := configured.known(option)) and given.is_sure:
            option = given.value
        if isinstance(option, Const):
            found += [(option, True)] if option.value else []
        else:
            listed = (each for item in containers.iterate(m, option).values for each in options(item))
            found += [(name, False) if isinstance(name, Const) else None for name in listed]
    return found


def selected(m: Machine, model: Obj, config: Obj, site: tree.Node) -> Iterator[Target]:
    if kinds.effect_of(config.type) != "adapter-config":
        return
    targets, exclusions, saved = (patterns(m, setting(config, r)) for r in ("targets", "excluded", "saved"))
    if None in exclusions or not any(targets):
        return
    passed: tuple[str, ...] = ()  # what is adapted, or trained whole, has nothing adapted inside it
    for entry in inventory.take(m, model).entries:
        if not entry.cls or entry.rest is not None or entry.name.startswith(passed):
            continue
        is_excluded = any(each and _matches(each, entry) for each in exclusions)
        pattern = next((each[0] for each in targets if each and _matches(each, entry)), None)
        if any(each and _matches(each, entry) for each in saved):
            passed = (f"{entry.name}.",)
        elif pattern and not is_excluded:
            passed = (f"{entry.name}.",)
            layer = None if entry.path else entry.owner
            yield Target(pattern.site or site, str(pattern.value), entry.name, entry.bypassed_by, layer)


def unmatched(m: Machine, model: Obj, config: Obj, site: tree.Node) -> Iterator[StrayTarget]:
    """The targets, and the modules to save, that the model surely does not have."""
    if any(frame.function and frame.function.node.has(EXPECTS_AN_ERROR) for frame in m.frames):
        return
    tested = (subject for claim, _ in m.path for subject in paths.subjects(claim))
    if m.is_in_a_try or any(getattr(each, "label", "") == ARCHITECTURE for each in tested):
        return  # other models take another way
    has_other_targets = REST in config.attrs or setting(config, "weights") != NONE
    roster: Roster | None = None
    for role in ("targets", "saved"):
        given = configured.known(setting(config, role))
        listed = [each for each in patterns(m, given.value) if each] if given else []
        if not (given and listed) or (role == "saved" and listed[0][1]):
            continue
        roster = roster or inventory.roster(m, model, "modules")
        absent = [each for each in listed if _is_absent(each, roster)]
        layers = [each for each in roster.entries if each.cls and each.rest is None]
        taken = {each for each in layers if any(_matches(pattern, each) for pattern in listed)}
        inside = tuple(f"{each.name}." for each in taken)
        for name, _ in absent:
            yield StrayTarget(
                name.site or config.site or site,
                str(name.value),
                role,
                taken=tuple(each for each in layers if each in taken),
                others=tuple(each for each in layers if not f"{each.name}.".startswith(inside)),
                is_fatal=role == "targets" and len(absent) == len(listed) and not has_other_targets,
                is_default=roster.is_default or not given.is_sure,
            )


def _is_absent(pattern: Pattern, roster: Roster) -> bool:
    text, is_regex = str(pattern[0].value), pattern[1]
    if text.lower() == EVERY_LINEAR or re.search(r"\d" if is_regex else names.NUMBER, text):
        return False
    words = roster.optional.union(*(each.rest or () for each in roster.entries))
    may_be_added = names.may_spell(text, words, is_regex) if is_regex else text.rpartition(".")[2] in words
    return roster.is_complete and not may_be_added and not any(_matches(pattern, e) for e in roster.entries)


def _matches(pattern: Pattern, entry: Entry) -> bool:
    text, is_regex = str(pattern[0].value), pattern[1]
    if not is_regex:
        return f".{entry.name}".endswith(f".{text}")
    if text.lower() == EVERY_LINEAR:
        return entry.cls.endswith(".Linear")
    try:
        return re.fullmatch(text, entry.name) is not None
    except re.error:
        return False
