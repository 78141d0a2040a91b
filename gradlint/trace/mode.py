"""The deep tier's view of torch's calls: a function mode, and patches for the calls that it cannot see."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType, MethodWrapperType
from typing import Any

import torch
import torch.utils.checkpoint

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace import intercept
from gradlint.trace.compilers import is_transforming
from gradlint.trace.intercept import Call, Observer, is_inplace, name_of, tensors_in
from gradlint.trace.releases import unseen_collectives
from gradlint.trace.run import Run, Watcher
from gradlint.trace.tags import Operand

UNFOLLOWED = facts.words("metadata", "fresh") | {"backward", "_set_grad_enabled"}
SIZES = facts.words("size")  # these matter only for a partitioned weight
NOT_VALUES = SIZES | {"grad", "grad="}
MOST_NAMES = 2048


class Mode(Observer):
    def __init__(self, run: Run, watchers: Sequence[Watcher]) -> None:
        super().__init__()
        self.run = run
        self.is_updating = False  # inside an optimizer's arithmetic, where only a cleared gradient matters
        self._names: dict[int, tuple[Any, str]] = {}
        self._on_call = [each.on_call for each in watchers if type(each).on_call is not Watcher.on_call]
        self._on_write = [each.on_write for each in watchers if type(each).on_write is not Watcher.on_write]

    def patch(self) -> None:
        patches = self.run.deep
        intercept.keep_fast_paths(patches)
        intercept.wrap(patches, torch.utils, "swap_tensors", self._swap_tensors)
        intercept.wrap(patches, torch.utils.checkpoint, "check_backward_validity", self._checkpoint)
        intercept.wrap(patches, type(torch.autograd.Variable), "__call__", self._variable)
        for name in unseen_collectives():
            intercept.wrap(patches, torch.distributed, name, partial(self._unseen, name))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not (self.active and self.run.is_deep):
            return func(*args, **kwargs)
        if self.is_updating and func is not torch.Tensor.zero_:
            return func(*args, **kwargs)
        name = self._names.get(id(func), (None, None))[1] or self.run.safely(self._name, func)
        if name in UNFOLLOWED or (name in SIZES and not self._follows_sizes()):
            return func(*args, **kwargs)
        if is_transforming():
            return func(*args, **kwargs)
        return self._follow(name, func, args, kwargs, sys._getframe(1))

    def _follows_sizes(self) -> bool:
        return "deepspeed" in sys.modules or bool(self.run.suspected)

    def _name(self, func: Any) -> str:
        name = name_of(func)
        if (
            not isinstance(func, MethodWrapperType) and len(self._names) < MOST_NAMES
        ):  # made anew for each use
            self._names[id(func)] = func, name
        return name

    def _follow(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        safely = self.run.safely
        before = safely(self._before, name, args, kwargs, caller)
        try:
            result = func(*args, **kwargs)
        except Exception:
            safely(self._after, name, args, before, None, True)
            raise
        safely(self._after, name, args, before, result, False)
        return result

    def _before(
        self, name: str, args: Any, kwargs: dict[str, Any], caller: FrameType
    ) -> tuple[list[Operand], Span | None, bool]:
        writes, operand = is_inplace(name, kwargs), self.run.provenance.operand
        operands = [operand(tensor, writes) for tensor in tensors_in((*args, *kwargs.values()))]
        return operands, self.run.timeline.mark(caller), writes

    def _after(self, name: str, args: Any, before: Any, result: Any, raised: bool) -> None:
        operands, at, writes = before
        call = Call(name, args, operands, result, tensors_in([result]), at, raised)
        if not raised and name not in NOT_VALUES:
            self.run.provenance.record(call)
        for observe in self._on_call:
            observe(call)
        for observe in self._on_write if writes and operands and not raised else ():
            observe(call)

    def _variable(self, make: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
        """`Variable(t)` detaches, out of any mode's sight."""
        return self._unseen("detach", partial(make, kind), *args, **kwargs)

    def _unseen(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.run.is_deep and intercept.is_on_this_thread(self) and not is_transforming():
            return self._follow(name, func, args, kwargs, sys._getframe())
        return func(*args, **kwargs)

    def _swap_tensors(self, swap: Callable[..., None], t1: torch.Tensor, t2: torch.Tensor) -> None:
        for tensor in (t1, t2):  # it refuses a tensor that has a weak reference
            self.run.provenance.tags.discard(tensor)
        swap(t1, t2)

    def _checkpoint(self, check: Callable[..., None], inputs: Any) -> None:
        self.run.safely(self.run.provenance.note_checkpoint, inputs)
        check(inputs)
