"""Sees a write to a large tensor coming, so that only the tensors that a replay changes are copied."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import is_inplace, name_of, tensors_in
from gradlint.trace.hooks.modes import RemovableMode
from gradlint.trace.hooks.patches import Patches, wrap
from gradlint.trace.replay.tensors import reach_older_graph

# Calls that only read, and that torch's table of operators does not know by these names.
READS = frozenset({
    *("bfloat16", "bool", "byte", "cpu", "cuda", "double", "float", "half", "int", "long", "type", "tolist"),
    *("element_size", "nelement", "ndimension", "get_device", "is_shared", "grad=", "new", "new_tensor"),
    *("multi_head_attention_forward", "interpolate", "normalize", "cross_entropy", "as_tensor", "tensor"),
})  # fmt: skip
# These write, or hand out the memory, though neither their names nor their schemas say so.
HIDDEN_WRITES = ("batch_norm", "instance_norm", "__array", "__cuda_array", "__dlpack", "__setstate", "__del")
PLAIN_OPERATORS = ("__index__", "__int__", "__invert__", "__iter__")


class WriteDetector(RemovableMode):
    """Tells `before_write` of each tensor that a call is not known only to read."""

    def __init__(
        self, before_write: Callable[[torch.Tensor], None], before_call: Callable[[bool], None]
    ) -> None:
        """`before_call` is told whether a backward pass is about to start."""
        super().__init__()
        self._before_write, self._before_call = before_write, before_call

    def watch(self, patches: Patches) -> None:
        wrap(patches, *internals.RUNS_BACKWARD, self._backward)
        for scripted in (torch.ScriptFunction, torch.ScriptMethod):
            wrap(patches, scripted, "__call__", self._scripted)
        patches.callback(self.take_off)
        self.push_on()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.active and not torch.compiler.is_compiling():
            with internals.unseen_by_modes():
                self._before_call(False)
                for tensor in _written(func, args, kwargs):
                    self._before_write(tensor)
        return func(*args, **kwargs)

    def _scripted(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        for tensor in tensors_in([*args, *kwargs.values()]):
            tensor.data_ptr()  # the mode takes this for a coming write
        return call(*args, **kwargs)

    def _backward(
        self, run: Any, /, roots: Any, grads: Any, keeps_graph: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """It must not use up a graph from before the replay. And hooks may write, so the mode goes along."""
        with internals.unseen_by_modes():
            self._before_call(True)
            keeps_graph = keeps_graph or reach_older_graph(tensors_in([roots]))
        with self:
            return run(roots, grads, keeps_graph, *args, **kwargs)


def _written(function: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    name, given = name_of(function), [*args, *kwargs.values()]
    if name in ("requires_grad_", "requires_grad="):
        return tensors_in(given) if all(given[1:]) else []
    if any(each in name for each in HIDDEN_WRITES) or kwargs.get("max_norm") is not None:
        return tensors_in(given)
    if is_inplace(name, kwargs) and args and not name.startswith(("_foreach", "_fused", "_amp")):
        return tensors_in(given[:1])
    is_read = getattr(function, "__name__", "") == "__get__" or _only_reads(name)
    return tensors_in([kwargs.get("out")] if is_read else given)


@cache
def _only_reads(name: str) -> bool:
    if name.startswith("__"):
        return name in PLAIN_OPERATORS or not name.startswith("__i")
    schemas = internals.schemas_of(f"aten::{name}") if name.isidentifier() else []
    written = (
        each
        for schema in schemas
        for each in schema.arguments
        if each.alias_info and each.alias_info.is_write
    )
    return name in READS or (
        bool(schemas) and all(each.is_out or "Tensor" not in str(each.type) for each in written)
    )
