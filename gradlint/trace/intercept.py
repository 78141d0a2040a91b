"""The two ways in: a function mode that sees torch's calls, and patches for what it cannot see."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

MISSING = object()


class Observer(TorchFunctionMode):
    """A mode that can leave the stack from any position, and is inert once it has."""

    active = False

    def push_on(self) -> None:
        self.active = True
        torch._C._push_on_torch_function_stack(self)

    def take_off(self) -> None:
        self.active = False
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            # This also sweeps up an observer that an ill-timed interrupt left behind.
            if not isinstance(mode, Observer) or mode.active:
                torch._C._push_on_torch_function_stack(mode)


def name_of(function: Any) -> str:
    """A torch call's name: "add", "shape" for reading an attribute, "data=" for setting one."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        descriptor = function.__self__
        return getattr(descriptor, "__name__", None) or descriptor.fget.__name__  # type: ignore[no-any-return]
    return f"{getattr(function.__self__, '__name__', '')}=" if name == "__set__" else name


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[-1], int):
            found += [each for each in value if isinstance(each, torch.Tensor)]
    return found


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while. If someone has patched over it meanwhile, theirs is left alone."""
    before = vars(owner).get(name, MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            if before is MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, before)


def wrap(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until the stack closes, send a function's calls through `around(original, *args, **kwargs)`."""
    original, is_open = getattr(owner, name), [True]

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_open:
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    stack.enter_context(patched(owner, name, wrapper))
    stack.callback(is_open.clear)  # a module imported meanwhile may have kept the wrapper


def keep_fast_paths(stack: ExitStack) -> None:
    """Attention leaves its fast path, which rounds differently, if it sees a mode. So hide ours."""

    def has_torch_function(original: Callable[[Any], bool], arguments: Any) -> bool:
        hidden = []
        try:
            while isinstance(torch.overrides._get_current_function_mode(), Observer):
                hidden.append(torch._C._pop_torch_function_stack())
            return original(arguments)
        finally:
            for mode in reversed(hidden):
                torch._C._push_on_torch_function_stack(mode)

    wrap(stack, torch.overrides, "has_torch_function", has_torch_function)
