"""Caches that hold nodes, and with each node the whole text that it came from."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_clearers: list[Callable[[], None]] = []


def remembered(most: int) -> Callable[[F], F]:
    def keep(function: F) -> F:
        keeping = lru_cache(most)(function)
        _clearers.append(keeping.cache_clear)
        return cast(F, keeping)

    return keep


def forget() -> None:
    """For a process that sees one version of a file after another."""
    for clear in _clearers:
        clear()
