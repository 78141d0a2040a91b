"""Patches and hooks that can be taken out again, whenever an interrupt comes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gradlint.trace.hooks import internals

MISSING = object()
# Patches that were undone beneath another, as of a second tracer, each with what it had replaced.
_covered: dict[tuple[int, str, int], tuple[object, object]] = {}


class Patches:
    """Changes to torch. Each is listed before it is made, so an interrupt at any moment loses none."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def callback(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def close(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


Stack = Patches | contextlib.ExitStack


def patch(stack: Stack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute for a while. If someone has patched over it meanwhile, theirs is left alone."""
    before = vars(owner).get(name, MISSING)

    def undo() -> None:
        if vars(owner).get(name) is value:
            restored = before
            while below := _covered.pop((id(owner), name, id(restored)), None):
                restored = below[1]
            if restored is MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, restored)
        elif callable(value) or isinstance(value, property):
            _covered[id(owner), name, id(value)] = value, before

    stack.callback(undo)
    setattr(owner, name, value)


def add_hook(stack: Stack, table: dict[Any, Any], hook: Callable[..., Any]) -> int:
    """What `register_..._hook` does to one of torch's global tables, but undoable from the start."""
    key = torch.utils.hooks.RemovableHandle(table).id
    stack.callback(lambda: table.pop(key, None))
    table[key] = hook
    return key


def hide_module_hooks(stack: Stack) -> None:
    """`torch.compile` would warn of the tracer's, so it is not told."""

    def has_any_hook(original: Callable[[], object]) -> object:
        hooks = (*internals.BEFORE_MODULES.values(), *internals.AFTER_MODULES.values())
        others = [each for each in hooks if not str(getattr(each, "__module__", "")).startswith("gradlint.")]
        return others or internals.MODULE_BACKWARDS

    if hasattr(*internals.FINDS_MODULE_HOOKS):
        wrap(stack, *internals.FINDS_MODULE_HOOKS, has_any_hook)


def add_module_post_hook(stack: Stack, hook: Callable[..., Any]) -> None:
    """Run it after every module's call, also one that raises."""
    key = add_hook(stack, internals.AFTER_MODULES, hook)
    stack.callback(lambda: internals.EVEN_ON_ERROR.pop(key, None))
    internals.EVEN_ON_ERROR[key] = True


def wrap(stack: Stack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until the stack closes, send a function's calls through `around(original, *args, **kwargs)`."""
    original, is_open = getattr(owner, name), [True]

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_open:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    if isinstance(owner, ModuleType):
        wrapper.__module__ = owner.__name__  # where pickle will look for it
    if operator := internals.script_operator(original):  # TorchScript knows its functions by their ids
        stack.callback(lambda: internals.script_operators().pop(id(wrapper), None))
        internals.script_operators()[id(wrapper)] = operator
    stack.callback(is_open.clear)  # a module imported meanwhile may have kept the wrapper
    is_static = isinstance(vars(owner).get(name), staticmethod)
    patch(stack, owner, name, staticmethod(wrapper) if is_static else wrapper)
