"""The content of a configuration, as dicts, lists and scalars, of which some may not be settled."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

MOST_VALUES = 5_000  # a larger file is data


class Open(Enum):
    OPEN = "open"


OPEN = Open.OPEN  # a value that is not known; as a key, it says that a dict may have more


@dataclass(frozen=True)
class Likely:
    """It holds unless a part of the command that is not known says otherwise."""

    value: Any


def likely(value: Any) -> Any:
    return value if value is OPEN or isinstance(value, Likely) else Likely(value)


def bare(value: Any) -> Any:
    return value.value if isinstance(value, Likely) else value


def allowance() -> Iterator[int]:
    """Aliases and interpolations can double a value with each line, so each copy takes one of these."""
    return iter(range(MOST_VALUES, 0, -1))


def of(parsed: Any, left: Iterator[int]) -> Any:
    """A copy of what a parser gave."""
    if not next(left, 0):
        return OPEN
    if isinstance(parsed, dict):
        named = {key: of(each, left) for key, each in parsed.items() if isinstance(key, str)}
        return named if len(named) == len(parsed) else named | {OPEN: OPEN}
    if isinstance(parsed, list):
        return [of(each, left) for each in parsed]
    return parsed if parsed is None or isinstance(parsed, (str, int, float)) else OPEN


def merged(earlier: Any, later: Any) -> Any:
    """Dicts are merged key by key. Anything else is replaced."""
    if not isinstance(later, dict) or not (isinstance(earlier, dict) or earlier is OPEN):
        return later
    if earlier is OPEN:
        return {OPEN: OPEN} | later
    kept = {} if OPEN in later else earlier
    return kept | {key: merged(earlier.get(key), each) for key, each in later.items()}


def nested(keys: list[str], value: Any) -> Any:
    for key in reversed(keys):
        value = {key: value}
    return value


def at(tree: Any, keys: list[str]) -> Any:
    for key in keys:
        if isinstance(tree, list) and key.isdecimal() and len(key) < 9 and int(key) < len(tree):
            tree = tree[int(key)]
        else:
            tree = tree.get(key, OPEN) if isinstance(tree, dict) else OPEN
    return tree
