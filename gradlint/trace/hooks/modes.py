"""A function mode that can leave torch's stack of modes from any position."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from threading import get_ident
from traceback import walk_tb
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.patches import Stack, wrap


class RemovableMode(TorchFunctionMode):
    """A torch function mode that can leave the stack from any position, and is inert once it has."""

    active = False
    _lifted_from: tuple[int, int] | None = None  # the thread, and the height of the stack below

    def push_on(self) -> None:
        self.take_off()
        self.active = True
        internals.push_mode(self)

    def take_off(self) -> None:
        self.active, self._lifted_from = False, None
        modes = [internals.pop_mode() for _ in range(internals.count_modes())]
        for mode in reversed(modes):
            # This also sweeps up an observer that an ill-timed interrupt left behind.
            if not isinstance(mode, RemovableMode) or mode.active:
                internals.push_mode(mode)

    def lift(self) -> bool:
        """Leave the stack for a while, if it is on top."""
        if not self.active or internals.top_mode() is not self:
            return False
        self._lifted_from = get_ident(), internals.count_modes() - 1
        internals.pop_mode()
        return True

    def put_back(self) -> None:
        if self._lifted_from and self._lifted_from == (get_ident(), internals.count_modes()):
            self._lifted_from = None
            internals.push_mode(self)


def finish_dispatch(interrupt: BaseException) -> None:
    """Torch lifts a mode off the stack with a generator. One that an interrupt has left half-way would put
    the mode back whenever the traceback is freed, so it is made to do that now."""
    for frame, _ in walk_tb(interrupt.__traceback__):
        if frame.f_globals is vars(contextlib):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if generator and generator.gi_code is internals.LIFTS_MODE:
                generator.close()


def is_on_this_thread(mode: RemovableMode) -> bool:
    return mode in internals.all_modes()


def has_other_modes() -> bool:
    """A default device does not count, since it stays at the bottom of the stack."""
    modes = internals.all_modes()
    return any(
        not isinstance(mode, RemovableMode) and type(mode).__name__ != "DeviceContext" for mode in modes
    )


def keep_fast_paths(stack: Stack) -> None:
    """Attention leaves its fast path, which rounds differently, if it sees a mode. So hide ours."""

    def has_torch_function(original: Callable[[Any], bool], arguments: Any) -> bool:
        hidden = []
        try:
            while isinstance(internals.top_mode(), RemovableMode):
                hidden.append(internals.pop_mode())
            return original(arguments)
        finally:
            for mode in reversed(hidden):
                internals.push_mode(mode)

    wrap(stack, torch.overrides, "has_torch_function", has_torch_function)
