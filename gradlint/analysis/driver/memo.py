"""Answers about files, which can be dropped file by file."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from gradlint.analysis.driver.source import SourceFile

K = TypeVar("K", bound=tuple[Any, ...])  # its first item is the file
V = TypeVar("V")


class Memo(dict[K, V]):
    def __init__(self, work: Callable[[K], V]) -> None:
        self._work = work
        self._keys: dict[SourceFile, list[K]] = {}

    def __missing__(self, key: K) -> V:
        return self.keep(key, self._work(key))

    def keep(self, key: K, answer: V) -> V:
        if key not in self:
            self._keys.setdefault(key[0], []).append(key)
        self[key] = answer
        return answer

    def forget(self, sources: Iterable[SourceFile]) -> None:
        for source in sources:
            for key in self._keys.pop(source, ()):
                del self[key]
