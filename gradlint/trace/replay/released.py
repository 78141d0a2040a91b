"""Finds the tensors that a replayed cell has let go of, and that only the snapshot still holds.

The real run would free them: last step's gradients, the optimizer that the cell makes anew. Unless the
replay frees them too, it needs more memory than the cell. So this counts references again, less the
snapshot's own. A mistake here can spoil a replay, but not the session: the values have been copied.
"""

from __future__ import annotations

import gc
import operator
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache
from itertools import compress, count
from typing import Any

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.replay.tensors import is_leaf

REST = 10  # between searches, as a multiple of the time that one takes


class ReleasedTensors:
    def __init__(
        self, objects: Iterable[Any], references: Counter[int], let_go: Callable[[torch.Tensor], None]
    ) -> None:
        """`references` counts the snapshot's own, by id."""
        self._objects = list(objects)
        self._places = {id(each): place for place, each in enumerate(self._objects)}
        # The count at which an object is dead. The list above and `getrefcount` each add one.
        self._floors = [references[id(each)] + 2 for each in self._objects]
        self._tensors = {
            place for place, each in enumerate(self._objects) if issubclass(type(each), torch.Tensor)
        }
        self._views: Counter[int] = Counter()  # how many dead views a tensor has
        self._let_go, self._next_search = let_go, 0.0

    def search(self, is_urgent: bool) -> None:
        if not is_urgent and time.perf_counter() < self._next_search:
            return
        self._next_search, start = float("inf"), time.perf_counter()
        at_floor = map(operator.eq, map(sys.getrefcount, self._objects), self._floors)
        pending = [*compress(count(), at_floor), *self._tensors]
        while pending:
            if self._is_dead(place := pending.pop()):
                pending += self._bury(place)
        self._next_search = time.perf_counter() + REST * (time.perf_counter() - start)

    def _is_dead(self, place: int) -> bool:
        references = sys.getrefcount(self._objects[place])
        if place not in self._tensors:
            return references == self._floors[place]
        tensor = self._objects[place]
        # A graph holds the parameters that it was computed from, but needs no value that it has not saved.
        is_in_use = internals.use_count(tensor) - self._views[place] > 1 and not (
            is_leaf(tensor) and tensor.requires_grad
        )
        by_torch = _references_by_torch() if internals.use_count(tensor) > 1 else 0
        return not is_in_use and references - by_torch == self._floors[place]

    def _bury(self, place: int) -> list[int]:
        """Count what a dead object holds as no longer held, and return the places of that."""
        dead = self._objects[place]
        self._floors[place] = -1
        held = [self._places[id(each)] for each in gc.get_referents(dead) if id(each) in self._places]
        for each in held:
            self._floors[each] += self._floors[each] > 0
        if place in self._tensors:
            self._tensors.remove(place)
            if (base := self._places.get(id(internals.base_of(dead)))) is not None:
                self._views[base] += 1
                held.append(base)
            if is_leaf(dead) and (grad := self._places.get(id(dead.grad))) is not None:
                held.append(grad)
            self._let_go(dead)
        return held


@cache
def _references_by_torch() -> int:
    """Newer releases hold the Python object for as long as compiled code holds the tensor."""
    tensor = torch.zeros(1, device="cpu")
    alone = sys.getrefcount(tensor)
    view = tensor.view(1)
    return sys.getrefcount(tensor) - alone if internals.is_view(view) else 0
