"""Where the supported releases of torch differ."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, _DatasetKind

eval_frame: Any = torch._C._dynamo.eval_frame
COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_reduce", "all_reduce_coalesced"),
    *("reduce_scatter", "reduce_scatter_tensor"),
)


@cache
def unseen_collectives() -> tuple[str, ...]:
    """Those that matter to the tracer, in a release that shows none of them to a function mode."""
    if not torch.distributed.is_available():
        return ()
    code = inspect.unwrap(torch.distributed.distributed_c10d.all_reduce).__code__
    return () if "handle_torch_function" in code.co_names else COLLECTIVES


def never_compile(code: CodeType, nor_its_callees: bool) -> None:
    if hasattr(eval_frame, "set_code_exec_strategy"):
        skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
        strategy = eval_frame._FrameExecStrategy(skip, skip if nor_its_callees else default)
        eval_frame.set_code_exec_strategy(code, strategy)
    else:  # torch 2.6
        eval_frame.skip_code(code)


def is_compiled_call(frame: FrameType, dynamo: ModuleType) -> bool:
    """Whether it runs the wrapper that `torch.compile` returns, whose name differs between releases."""
    return any(each is frame.f_code for each in dynamo._TorchDynamoContext.__call__.__code__.co_consts)


def set_version(tensor: torch.Tensor, version: int) -> None:
    set_counter: Any = torch._C._autograd._unsafe_set_version_counter
    try:
        set_counter((tensor,), (version,))
    except TypeError:  # torch 2.6
        set_counter(tensor, version)


def default_device() -> torch.device | None:
    """None if none is set. In torch 2.6, `get_default_device` fails once one has been unset."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


def script_attributes(module: torch.ScriptModule) -> list[tuple[str, Any]]:
    """The values that a TorchScript module holds, apart from its submodules."""
    attributes = torch._C._jit_debug_module_iterators(module)["named_attributes"]  # type: ignore[attr-defined]
    return [(name, value) for name, value in attributes if not isinstance(value, torch.ScriptModule)]


def iterate_here(loader: DataLoader[Any]) -> Iterator[Any]:
    """Its batches, loaded by this thread instead of by its workers."""
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, timeout=0, persistent_workers=False, _iterator=None)
    return alone._get_iterator()


def batches_from_the_start(iterator: Any, replace: Callable[[Any], Any]) -> Iterator[Any]:
    """What a DataLoader's iterator would give in a new pass. `replace` may swap the parts that it uses."""
    parts = iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._drop_last
    kind, sampler, parts = iterator._dataset_kind, replace(iterator._index_sampler), replace(parts)

    def batches() -> Iterator[Any]:
        fetcher = _DatasetKind.create_fetcher(kind, *parts)
        yield from map(fetcher.fetch, sampler)

    return batches()
