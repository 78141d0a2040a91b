"""Intercepts torch's calls, with a function mode and with patches for the calls that a mode cannot see."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from traceback import walk_tb
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.jit._builtins import _find_builtin, _get_builtin_table
from torch.overrides import TorchFunctionMode

from gradlint.core.finding import Span
from gradlint.trace.tags import Operand

MISSING = object()
DIFFERENTIATE = "autograd.grad"
REDUCTIONS = ("all_reduce", "reduce_scatter")  # the names of such collectives start so
INPLACE_OPERATORS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
)


class TorchCall(NamedTuple):
    """A torch call that has returned or raised."""

    name: str
    args: Sequence[Any]
    operands: list[Operand]
    result: Any
    outputs: list[torch.Tensor]
    at: Span | None  # the user's line, unless a library or a layer made the call
    raised: bool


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


class RemovableMode(TorchFunctionMode):
    """A torch function mode that can leave the stack from any position, and is inert once it has."""

    active = False
    _lifted_from: tuple[int, int] | None = None  # the thread, and the height of the stack below

    def push_on(self) -> None:
        self.take_off()
        self.active = True
        torch._C._push_on_torch_function_stack(self)

    def take_off(self) -> None:
        self.active, self._lifted_from = False, None
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        for mode in reversed(modes):
            # This also sweeps up an observer that an ill-timed interrupt left behind.
            if not isinstance(mode, RemovableMode) or mode.active:
                torch._C._push_on_torch_function_stack(mode)

    def lift(self) -> bool:
        """Leave the stack for a while, if it is on top."""
        if not self.active or torch.overrides._get_current_function_mode() is not self:
            return False
        self._lifted_from = get_ident(), torch._C._len_torch_function_stack() - 1
        torch._C._pop_torch_function_stack()
        return True

    def put_back(self) -> None:
        if self._lifted_from and self._lifted_from == (get_ident(), torch._C._len_torch_function_stack()):
            self._lifted_from = None
            torch._C._push_on_torch_function_stack(self)


def finish_dispatch(interrupt: BaseException) -> None:
    """Torch lifts a mode off the stack with a generator. One that an interrupt has left half-way would put
    the mode back whenever the traceback is freed, so it is made to do that now."""
    lifts = inspect.unwrap(torch.overrides._pop_mode_temporarily).__code__
    for frame, _ in walk_tb(interrupt.__traceback__):
        if frame.f_globals is vars(contextlib):
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if generator and generator.gi_code is lifts:
                generator.close()


def is_on_this_thread(mode: RemovableMode) -> bool:
    return mode in torch.overrides._get_current_function_mode_stack()


def has_other_modes() -> bool:
    """A default device does not count, since it stays at the bottom of the stack."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(
        not isinstance(mode, RemovableMode) and type(mode).__name__ != "DeviceContext" for mode in modes
    )


def name_of(function: Any) -> str:
    """A torch call's name: "add", "shape" for reading an attribute, "data=" for setting one."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        descriptor = function.__self__
        return getattr(descriptor, "__name__", None) or descriptor.fget.__name__  # type: ignore[no-any-return]
    if name == "grad" and isinstance(function, FunctionType):
        return DIFFERENTIATE
    return f"{getattr(function.__self__, '__name__', '')}=" if name == "__set__" else name


def is_inplace(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a call writes to its first argument."""
    is_named_so = name[-1:] == "_" and name[-2:] != "__" and name != "requires_grad_"
    return is_named_so or name in INPLACE_OPERATORS or bool(kwargs.get("inplace"))


def has_zero(args: Sequence[Any]) -> bool:
    return any(isinstance(each, int | float) and each == 0 for each in args)


def tensors_in(values: Sequence[Any]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple) and value and not isinstance(value[-1], int):
            found += [each for each in value if isinstance(each, torch.Tensor)]
    return found


def tensors_inside(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    """Through nested dictionaries, lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors_inside(each, depth - 1)


def patch(stack: Stack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute for a while. If someone has patched over it meanwhile, theirs is left alone."""
    before = vars(owner).get(name, MISSING)

    def undo() -> None:
        if vars(owner).get(name) is value:
            if before is MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    stack.callback(undo)
    setattr(owner, name, value)


def add_hook(stack: Stack, table: dict[Any, Any], hook: Callable[..., Any]) -> int:
    """What `register_..._hook` does to one of torch's global tables, but undoable from the start."""
    key = torch.utils.hooks.RemovableHandle(table).id
    stack.callback(lambda: table.pop(key, None))
    table[key] = hook
    return key


def add_module_hook(stack: Stack, hook: Callable[..., Any]) -> None:
    """Run it before every module's call. `torch.compile` would warn of it, so it is not told."""
    tables = torch.nn.modules.module

    def has_any_hook(original: Callable[[], object]) -> object:
        hooks = (*tables._global_forward_pre_hooks.values(), *tables._global_forward_hooks.values())
        others = [each for each in hooks if not str(getattr(each, "__module__", "")).startswith("gradlint.")]
        return others or tables._global_backward_hooks

    add_hook(stack, tables._global_forward_pre_hooks, hook)
    if hasattr(tables, "_has_any_global_hook"):
        wrap(stack, tables, "_has_any_global_hook", has_any_hook)


def add_module_post_hook(stack: Stack, hook: Callable[..., Any]) -> None:
    """Run it after every module's call, also one that raises."""
    tables = torch.nn.modules.module
    key = add_hook(stack, tables._global_forward_hooks, hook)
    stack.callback(lambda: tables._global_forward_hooks_always_called.pop(key, None))
    tables._global_forward_hooks_always_called[key] = True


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
    if operator := _find_builtin(original):  # TorchScript knows its functions by their ids
        stack.callback(lambda: _get_builtin_table().pop(id(wrapper), None))
        _get_builtin_table()[id(wrapper)] = operator
    stack.callback(is_open.clear)  # a module imported meanwhile may have kept the wrapper
    is_static = isinstance(vars(owner).get(name), staticmethod)
    patch(stack, owner, name, staticmethod(wrapper) if is_static else wrapper)


def keep_fast_paths(stack: Stack) -> None:
    """Attention leaves its fast path, which rounds differently, if it sees a mode. So hide ours."""

    def has_torch_function(original: Callable[[Any], bool], arguments: Any) -> bool:
        hidden = []
        try:
            while isinstance(torch.overrides._get_current_function_mode(), RemovableMode):
                hidden.append(torch._C._pop_torch_function_stack())
            return original(arguments)
        finally:
            for mode in reversed(hidden):
                torch._C._push_on_torch_function_stack(mode)

    wrap(stack, torch.overrides, "has_torch_function", has_torch_function)
