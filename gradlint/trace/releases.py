"""Where the supported releases of torch differ."""

from __future__ import annotations

import inspect
from functools import cache
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch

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
