"""Choosing rules by code, prefix or name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from gradlint.core import data
from gradlint.core.text import suggestion

OPT_IN = frozenset({"GL006"})
INPUT = "GL0"  # `select` leaves these on: a file that went unchecked must not pass for a clean one


@cache
def names() -> dict[str, str]:
    """Each rule's name by its code. The files' names give both, so none has to be read."""
    return {path.stem[:5]: path.stem[6:] for path in sorted(data.RULES.glob("GL*.toml"))}


def default() -> frozenset[str]:
    return frozenset(names()) - OPT_IN


def prefix_of(selector: str) -> str:
    """What the codes of the selected rules start with. Raises ValueError if there are none."""
    by_name = {name: code for code, name in names().items()} | {"all": ""}
    prefix = by_name.get(selector.lower(), selector.upper())
    if not (selector and any(code.startswith(prefix) for code in names())):
        raise ValueError(f"there is no rule `{selector}`{suggestion(selector, [*names(), *by_name])}")
    return prefix


def codes_of(prefixes: Iterable[str]) -> frozenset[str]:
    starts = tuple(prefixes)
    return frozenset(code for code in names() if code.startswith(starts))


def changed(codes: frozenset[str], added: Sequence[str], removed: Sequence[str]) -> frozenset[str]:
    """The longer prefix wins, and between equals the one that removes."""
    for prefix in sorted({*added, *removed}, key=len):
        codes = codes - codes_of([prefix]) if prefix in removed else codes | codes_of([prefix])
    return codes
