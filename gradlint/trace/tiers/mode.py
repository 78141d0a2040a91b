"""The deep tier's view of torch's calls: a function mode, and patches for the calls that it cannot see."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace.hooks.calls import (
    DIFFERENTIATE,
    LIKELIHOODS,
    LOSSES,
    REDUCTIONS,
    by_position,
    is_inplace,
    name_of,
    tensors_in,
)
from gradlint.trace.hooks.compilers import is_transforming
from gradlint.trace.hooks.internals import SETS_GRAD_MODE, count_modes, is_jit_tracing, unseen_collectives
from gradlint.trace.hooks.modes import RemovableMode, is_on_this_thread, keep_fast_paths
from gradlint.trace.hooks.patches import wrap
from gradlint.trace.provenance.tags import Operand, TorchCall
from gradlint.trace.provenance.tracker import ENTERS_TORCH, FLAT, GATHERS, LEAVES_TORCH
from gradlint.trace.run import Run


class OperationKind(Enum):
    UNFOLLOWED = auto()
    SIZE = auto()
    GRADIENT = auto()  # a read of `.grad`
    PLAIN = auto()  # it computes a new value
    SMOOTH = auto()  # the same, with a finite value and derivative for any usual activations
    SHAPE = auto()  # it only rearranges values
    SUM = auto()
    NEW = auto()  # it makes a tensor of Python's values, or copies one
    OTHER = auto()  # it may cut, write or communicate


# A member is slow to look up.
UNFOLLOWED, SIZE, GRADIENT, PLAIN, SMOOTH, SHAPE, SUM, NEW, OTHER = OperationKind
SPECIAL = {DIFFERENTIATE, "requires_grad_", *GATHERS, *LEAVES_TORCH, *LOSSES, *LIKELIHOODS}
IGNORED = facts.words("metadata", "fresh") | {"backward", SETS_GRAD_MODE}
SIZES = facts.words("size")  # these matter only for a partitioned weight
NOT_VALUES = SIZES | {"grad", "grad="}
REARRANGES = {"chunk", "contiguous", "flatten", "permute", "reshape", "split", "transpose", "unbind", "view"}
SMOOTH_LAYERS = {"dropout", "gelu", "relu", "scaled_dot_product_attention", "silu", "tanh"}
MOST_NAMES = 2048


class DeepTierMode(RemovableMode):
    """The torch function mode that shows each call to the deep tier."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.is_updating = False  # inside an optimizer's arithmetic, where only a cleared gradient matters
        self.noteworthy = 0  # how many losses and writes to weights it has seen
        self._operations: dict[Any, tuple[str, OperationKind]] = {}
        self.on_call: Callable[[str], list[Callable[[TorchCall], None]]] = lambda name: []
        self.on_write: list[Callable[[TorchCall], None]] = []

    def patch(self) -> None:
        patches = self.run.deep
        keep_fast_paths(patches)
        wrap(patches, torch.utils.checkpoint, "check_backward_validity", self._checkpoint)
        wrap(patches, type(torch.autograd.Variable), "__call__", self._variable)
        for name in unseen_collectives():
            wrap(patches, torch.distributed, name, partial(self._unseen, name))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `torch.jit.trace` records the line of each call, and requires two runs to agree.
        if is_dynamo_compiling() or is_jit_tracing() or not (self.active and self.run.is_deep):
            return func(*args, **kwargs)
        if "generator" in kwargs:
            self.run.draws += 1
        if self.is_updating and func is not Tensor.zero_:
            return func(*args, **kwargs)
        try:
            name, kind = self._operations[func]
        except (KeyError, TypeError):
            name, kind = self.run.safely(self._classify, func) or ("", UNFOLLOWED)
        if kind is UNFOLLOWED or (kind is SIZE and not (self.run.suspected or "deepspeed" in sys.modules)):
            return func(*args, **kwargs)
        caller = sys._getframe(1)
        try:
            is_routine = kind is not OTHER and self._is_routine(kind, args, kwargs, caller)
        except Exception as error:
            is_routine = False
            self.run.give_up(error)
        if not is_routine:
            return self._follow(name, func, args, kwargs, caller)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.run.safely(self._afterwards, name, args, kwargs, None, True)
            raise
        has_graph = type(result) is Tensor and result.requires_grad
        is_residual = kind is SUM and has_graph and self.run.contained(_is_wide, result)
        if (
            ((kind is PLAIN or kind is SMOOTH) and not has_graph)
            or (kind is SHAPE and not _all_have_graphs(result))
            or (kind is SUM and not is_residual)
        ):
            self.run.safely(self._afterwards, name, args, kwargs, result, False)
        return result

    def _is_routine(self, kind: OperationKind, args: Any, kwargs: dict[str, Any], caller: FrameType) -> bool:
        """Whether no watcher cares for a call, unless it loses the graph or raises. Most calls are such.

        `safely` would cost too much here, so this reads no tensor that has code of its own, or that a mode
        would see.
        """
        run = self.run
        if count_modes() or not args or "other" in kwargs:
            return False
        if kind is GRADIENT:  # the caller is the watch on `Parameter.grad`
            return type(args[0]) is Parameter and run.frames.is_foreign(caller.f_back)
        if run.follows_weights or kwargs.get("inplace"):
            return False
        if "deepspeed" in sys.modules and _has_partitions((*args, *kwargs.values())):
            return False
        if kind is NEW and tensors_in((*args, *kwargs.values())):
            return False
        if run.frames.is_in_layer(caller):
            return run.provenance.is_clear(args, kwargs)
        # The user's own calls matter more, but not those that only pass activations on, as a layer would.
        if kind is SMOOTH:
            is_plain = all(map(_is_roomy_activation, tensors_in((*args, *kwargs.values()))))
        else:
            is_plain = (kind is SHAPE or (kind is SUM and not run.suspected)) and type(args[0]) is Tensor
        if not is_plain or Parameter in map(type, args) or not run.provenance.is_clear(args, kwargs):
            return False
        if kind is SUM and _may_cross([each for each in args if type(each) is Tensor]):
            return False
        run.timeline.mark(caller)
        return True

    def _classify(self, func: Any) -> tuple[str, OperationKind]:
        operation = (name := name_of(func)), _kind_of(name)
        if isinstance(func, Hashable) and len(self._operations) < MOST_NAMES:
            self._operations[func] = operation
        return operation

    def _follow(self, name: str, func: Any, args: Any, kwargs: dict[str, Any], caller: FrameType) -> Any:
        safely, arguments = self.run.safely, by_position(args, kwargs)
        if (before := safely(self._before, name, *arguments, caller)) is None:
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception:
            safely(self._after, name, *arguments, before, None, True)
            raise
        safely(self._after, name, *arguments, before, result, False)
        return result

    def _afterwards(self, name: str, args: Any, kwargs: dict[str, Any], result: Any, raised: bool) -> None:
        """A routine call writes to nothing, so its operands are still as they were."""
        matters = raised or facts.of_operation(name) in facts.SUMS
        if not is_transforming() and (matters or _may_be_cut(args, kwargs, result)):
            self._after(name, args, kwargs, self._before(name, args, kwargs, None), result, raised)

    def _before(
        self, name: str, args: Any, kwargs: dict[str, Any], caller: FrameType | None
    ) -> tuple[list[Operand], Span | None, bool] | None:
        if is_transforming():
            return None
        writes, operand = is_inplace(name, kwargs), self.run.provenance.operand
        operands = [operand(tensor, writes) for tensor in tensors_in((*args, *kwargs.values()))]
        return operands, self.run.timeline.mark(caller), writes

    def _after(self, name: str, args: Any, kwargs: Any, before: Any, result: Any, raised: bool) -> None:
        operands, at, writes = before
        call = TorchCall(name, args, kwargs, operands, result, tensors_in([result]), at, raised)
        self.noteworthy += name in LOSSES
        if not raised and name not in NOT_VALUES:
            self.run.provenance.record(call)
        for observe in self.on_call(name):
            observe(call)
        if writes and operands and not raised:
            self.noteworthy += isinstance(operands[0].tensor, Parameter)
            for observe in self.on_write:
                observe(call)

    def unwatched(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function of torch's whose many calls would tell nothing new."""
        run = self.run
        if not (run.is_deep and run.contained(self.lift)):
            return function(*args, **kwargs)
        try:
            run.safely(run.timeline.mark, sys._getframe())
            return function(*args, **kwargs)
        finally:
            run.contained(self.put_back)

    def _variable(self, make: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
        """`Variable(t)` detaches, out of any mode's sight."""
        return self._unseen("detach", partial(make, kind), *args, **kwargs)

    def _unseen(self, name: str, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.run.is_deep and self.run.contained(is_on_this_thread, self):
            return self._follow(name, func, args, kwargs, sys._getframe())
        return func(*args, **kwargs)

    def _checkpoint(self, check: Callable[..., None], inputs: Any) -> None:
        self.run.safely(self.run.provenance.note_checkpoint, inputs)
        check(inputs)


def _has_partitions(values: Sequence[Any]) -> bool:
    return any(type(each) is not Tensor and "ds_status" in vars(each) for each in tensors_in(values))


def _may_cross(tensors: list[Tensor]) -> bool:
    """Whether a column may meet a row."""
    one, other = tensors[0], tensors[-1]
    if one.dim() != other.dim():
        return True
    is_plain = not (one.is_nested or other.is_nested)
    return is_plain and one.shape != other.shape and one.numel() == other.numel()


def _is_roomy_activation(tensor: Tensor) -> bool:
    """Not a mask or the data, which may bring a NaN in, nor in float16, which may overflow."""
    return type(tensor) is Tensor and tensor.requires_grad and tensor.dtype is not torch.float16


def _all_have_graphs(result: Any) -> bool:
    first = result[0] if type(result) is tuple and result else result
    return type(first) is Tensor and first.requires_grad


def _is_wide(result: Tensor) -> bool:
    """A sum of such tensors is a residual, not a loss. A transform would record a look at a size."""
    return is_transforming() or result.numel() > 1


def _may_be_cut(args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    outputs = tensors_in([result])
    if not outputs or outputs[0].requires_grad:
        return False
    return any(each.requires_grad for each in tensors_in((*args, *kwargs.values())))


def _kind_of(name: str) -> OperationKind:
    effect = facts.of_operation(name)
    if name in IGNORED:
        return UNFOLLOWED
    if name in SIZES or name == "grad":
        return GRADIENT if name == "grad" else SIZE
    if name in ENTERS_TORCH:
        return NEW
    is_special = name in SPECIAL or name.endswith("=") or name.startswith(REDUCTIONS) or is_inplace(name, {})
    if is_special or effect in ("detach", "stack", *FLAT):
        return OTHER
    if effect in facts.SUMS:
        return SUM
    return SHAPE if name in REARRANGES else SMOOTH if name in SMOOTH_LAYERS else PLAIN
