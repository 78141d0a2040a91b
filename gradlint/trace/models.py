"""The program's models, found by their being called, and what has been done to their parameters."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Iterable

import torch
from torch.nn import Module, Parameter

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace.frames import Frames, outwards, package_of

Named = list[tuple[str, Parameter]]
ADAPTER_LIBRARIES = frozenset(fact.library for fact in facts.with_effect("inject"))


class Models:
    """Parameters are known by id only: a weak reference to one would break `swap_tensors`."""

    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self._called: dict[int, weakref.ref[Module]] = {}
        self._recent: set[int] = set()  # called since the last backward pass
        self._frozen_at: dict[int, Span] = {}
        self._adapted_at: dict[int, Span] = {}
        self.reached: set[int] = set()  # by a backward pass
        self.optimized: set[int] = set()

    def note_call(self, module: Module) -> None:
        self._called[id(module)] = weakref.ref(module)
        self._recent.add(id(module))

    def note_freeze(self, parameter: torch.Tensor) -> None:
        for frame in outwards(sys._getframe(1)):
            if self.frames.is_user(frame):
                self._frozen_at[id(parameter)] = self.frames.span(frame)
                return
            if package_of(frame) in ADAPTER_LIBRARIES and (span := self.frames.here()):
                self._adapted_at.setdefault(id(parameter), span)

    def end_pass(self) -> None:
        self._recent.clear()

    def was_called(self, module: Module) -> bool:
        return id(module) in self._called and self._called[id(module)]() is module

    def roots(self, only_recent: bool = False, beside: Iterable[Module] = ()) -> list[Module]:
        """The outermost of the called modules, and of some others."""
        references = (self._called[key] for key in self._called if not only_recent or key in self._recent)
        known = {
            id(module): module for module in (*(ref() for ref in references), *beside) if module is not None
        }
        inner: set[int] = set()
        for key, module in known.items():
            if key not in inner:
                inner.update(id(each) for each in module.modules() if each is not module)
        return [module for key, module in known.items() if key not in inner]

    def in_use(self) -> list[Module]:
        """The models behind the present loss. One that holds a called module counts whole."""
        roots = self.roots(only_recent=True, beside=every_module())
        return [root for root in roots if any(id(module) in self._recent for module in root.modules())]

    def around(self, parameter: int) -> Named:
        """All the parameters of the model that holds the one with this id."""
        for others in (tuple, every_module):
            for root in self.roots(beside=others()):
                if parameter in map(id, root.parameters()):
                    return named_parameters([root])
        return []

    def frozen_at(self, parameters: Named) -> Span | None:
        """The line that froze most of these."""
        return _commonest(self._frozen_at, parameters)

    def adapted_at(self, parameters: Named) -> Span | None:
        """The line that put adapters around these."""
        return _commonest(self._adapted_at, parameters)


def named_parameters(roots: list[Module]) -> Named:
    """With several models, each name starts with its model's class."""
    found: dict[int, tuple[str, Parameter]] = {}
    for root in roots:
        for name, parameter in root.named_parameters(type(root).__name__ if len(roots) > 1 else ""):
            found.setdefault(id(parameter), (name, parameter))
    return list(found.values())


def every_module() -> list[Module]:
    """Slow, so kept for symptoms. Reading frames would be quicker, but that keeps their variables alive."""
    found = (each for each in gc.get_objects() if issubclass(type(each), Module))
    return [module for module in found if "_modules" in vars(module)]


def _commonest(spans: dict[int, Span], parameters: Named) -> Span | None:
    counts = Counter(spans[id(parameter)] for _, parameter in parameters if id(parameter) in spans)
    return counts.most_common(1)[0][0] if counts else None
