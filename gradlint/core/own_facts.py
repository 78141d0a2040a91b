"""A team's own library-facts file, held to the vocabulary of the built-in ones."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from gradlint.core import data, facts
from gradlint.core.facts import Fact, Library
from gradlint.core.text import suggestion

SUBJECTS = ("calls", "methods", "operations", "attributes", "keywords")
LISTS = (*SUBJECTS, "excepts", "bypasses", "receives", "traits")
KEYS = ("id", "effect", "kind", "roles", "children", "versions", *LISTS)


def read(path: Path) -> Library:
    table = data.read(path)
    try:
        _require_known(table, ("packages", "fact"), "key")
        packages, entries = table.get("packages"), table.get("fact", [])
        if not (isinstance(packages, list) and _is_list(packages, str) and _is_list(entries, dict)):
            raise ValueError("it needs `packages`, a list of top-level import names, and `[[fact]]` tables")
        name = next(iter(packages), path.stem)
        return Library(packages, [_fact(entry, number, name) for number, entry in enumerate(entries, 1)])
    except ValueError as error:
        raise data.BadFile(f"{path}: {error}") from error


def _fact(entry: dict[str, Any], number: int, library: str) -> Fact:
    fact = Fact(library=library, id=str(number), effect="")
    try:
        _require_known(entry, KEYS, "key")
        fact = Fact(**{**vars(fact), **entry})
        _check_types(fact)
        fact = _migrated(fact)
        _check_vocabulary(fact)
    except ValueError as error:
        raise ValueError(f"fact {fact.id}: {error}") from error
    return fact


def _migrated(fact: Fact) -> Fact:
    """One that names a former effect, in today's vocabulary."""
    if fact.kind or not (now := _former_effects().get(fact.effect)):
        return fact
    added = [trait for trait in now.get("traits", ()) if trait not in fact.traits]
    return replace(fact, effect=now["effect"], kind=now.get("kind", ""), traits=[*added, *fact.traits])


@cache
def _former_effects() -> dict[str, dict[str, Any]]:
    table = data.read(data.RULES / "former-effects.toml")
    kinds = {kind: {"effect": effect, "kind": kind} for effect, of in table["kinds"].items() for kind in of}
    return {**kinds, **table["folded"]}


def _check_types(fact: Fact) -> None:
    for key in LISTS:
        if not (_is_list(getattr(fact, key), str) and all(getattr(fact, key))):
            raise ValueError(f"`{key}` must be a list of names")
    if not (_is_list([fact.id, fact.effect, fact.kind, fact.versions], str) and fact.effect):
        raise ValueError("it needs an `effect`; that, `kind`, `id` and `versions` are strings")
    if not (isinstance(fact.roles, dict) and all(_is_list(at, int, str) for at in fact.roles.values())):
        raise ValueError("`roles` must give each role a list of positions and keywords")
    if not (isinstance(fact.children, dict) and _is_list([*fact.children.values()], str)):
        raise ValueError("`children` must give each submodule a class name")


def _check_vocabulary(fact: Fact) -> None:
    known = [each for library in facts.built_in() for each in library.facts]
    _require_known([fact.effect], [each.effect for each in known], "effect")
    kinds = dict.fromkeys(each.kind for each in known if each.effect == fact.effect)
    if fact.kind:
        _require_known([fact.kind], kinds, f"kind of `{fact.effect}`")
    elif "" not in kinds:
        raise ValueError(f"the effect `{fact.effect}` needs a `kind`, one of: {', '.join(kinds)}")
    alike = [each for each in known if each.meaning == fact.meaning]
    _require_known(fact.roles, [role for each in alike for role in each.roles], "role for this effect")
    _require_known(fact.traits, [trait for each in known for trait in each.traits], "trait")
    _require_known(fact.receives, [kind for each in known for kind in each.receives], "thing to receive")
    if fact.versions and not any(each.versions for each in alike):
        raise ValueError(f"`{fact.meaning}` cannot be limited to `versions`")
    if not (fact.versions or any(getattr(fact, key) for key in SUBJECTS)):
        raise ValueError("it needs `calls`, `methods`, `operations` or `attributes` to be about")
    if bare := next((name for name in fact.calls if "." not in name), None):
        raise ValueError(f"`calls` takes qualified names, such as `{fact.library}.{bare}`")


def _require_known(words: Iterable[str], known: Collection[str], kind: str) -> None:
    for word in words:
        if word not in known:
            raise ValueError(f"`{word}` is no known {kind}{suggestion(word, known)}")


def _is_list(value: object, *kinds: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kinds) for item in value)
