"""Notes about objects that neither keep them alive nor show on them."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
SLACK = 256  # dead entries that may gather between sweeps


class WeakTable(Generic[Key, Value]):
    """An attribute would leak into checkpoints, and a weak reference's callback can swallow Ctrl-C."""

    def __init__(self) -> None:
        self._rows: dict[int, tuple[weakref.ref[Key], Value]] = {}
        self._sweep_at = SLACK

    def __bool__(self) -> bool:
        return bool(self._rows)

    def get(self, key: Key) -> Value | None:
        row = self._rows.get(id(key))
        return row[1] if row and row[0]() is key else None

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self._rows) > self._sweep_at:
            self._sweep()
        self._rows[id(key)] = weakref.ref(key), value

    def discard(self, key: Key) -> None:
        self._rows.pop(id(key), None)

    def clear(self) -> None:
        self._rows.clear()

    def items(self) -> list[tuple[Key, Value]]:
        rows = list(self._rows.values())
        return [(key, value) for reference, value in rows if (key := reference()) is not None]

    def _sweep(self) -> None:
        self._rows = {key: row for key, row in list(self._rows.items()) if row[0]() is not None}
        self._sweep_at = SLACK + 2 * len(self._rows)
