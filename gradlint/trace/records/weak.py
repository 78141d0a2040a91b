"""A table of values for objects, which neither keeps the objects alive nor changes them."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
SLACK = 256  # dead entries that may gather between sweeps


class WeakTable(Generic[Key, Value]):
    """A mapping from objects to values, by identity, that does not keep the objects alive.

    An attribute would leak into checkpoints, and a weak reference's callback can swallow Ctrl-C.
    """

    def __init__(self) -> None:
        self.rows: dict[int, tuple[weakref.ref[Key], Value]] = {}
        self._sweep_at = SLACK

    def __bool__(self) -> bool:
        return bool(self.rows)

    def get(self, key: Key) -> Value | None:
        row = self.rows.get(id(key))
        return row[1] if row and row[0]() is key else None

    def key_with_id(self, number: int) -> Key | None:
        row = self.rows.get(number)
        return row[0]() if row else None

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self.rows) > self._sweep_at:
            self._sweep()
        self.rows[id(key)] = weakref.ref(key), value

    def discard(self, key: Key) -> None:
        self.rows.pop(id(key), None)

    def clear(self) -> None:
        self.rows.clear()

    def items(self) -> list[tuple[Key, Value]]:
        rows = list(self.rows.values())
        return [(key, value) for reference, value in rows if (key := reference()) is not None]

    def _sweep(self) -> None:
        self.rows = {key: row for key, row in list(self.rows.items()) if row[0]() is not None}
        self._sweep_at = SLACK + 2 * len(self.rows)
