"""Keeping out of the way of `torch.compile`, TorchScript and `torch.func`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any

import torch

eval_frame: Any = torch._C._dynamo.eval_frame


def is_transforming() -> bool:
    """Whether torch's calls are being recorded or rewritten, so that a look at a tensor would be too."""
    return torch._C._is_tracing() or torch._C._are_functorch_transforms_active()


def compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0


@cache
def never_compile_our_frames() -> None:
    """Where compiled code falls back to Python, Dynamo compiles each function that is called from there.

    It would compile the function mode for one operation, and then run that code for all others.
    """
    modules = [module for name, module in sys.modules.items() if name.startswith("gradlint.")]
    for code in (each for module in modules for each in _code_in(vars(module), module.__name__)):
        if hasattr(eval_frame, "set_code_exec_strategy"):
            skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
            callees = skip if code.co_name == "safely" else default  # others go on to the program's code
            eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, callees))
        else:  # before torch 2.7
            eval_frame.skip_code(code)


def _code_in(namespace: Any, module: str) -> Iterator[CodeType]:
    for value in (getattr(each, "fget", each) for each in list(namespace.values())):
        if getattr(value, "__module__", None) != module:
            continue
        if isinstance(value, type):
            yield from _code_in(vars(value), module)
        elif isinstance(code := getattr(value, "__code__", None), CodeType):
            yield from _nested(code)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()
