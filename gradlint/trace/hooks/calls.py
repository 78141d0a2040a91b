"""The names of torch's calls, and the tensors among their arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch

from gradlint.core import facts

DIFFERENTIATE = "autograd.grad"
REDUCTIONS = ("all_reduce", "reduce_scatter")  # the names of such collectives start so
CLASS_LOSSES, DISTANCES = facts.words("takes-classes"), facts.words("distance")
LOSSES = facts.words("takes-logits", "takes-log-probabilities", "takes-probabilities", "distance")
LIKELIHOODS = frozenset({"gaussian_nll_loss", "poisson_nll_loss"})  # these broadcast as the distances do
PRODUCTS = frozenset({"mul", "__mul__"})
INPLACE_OPERATORS = frozenset(
    {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"}
)
# The keywords that stand for a call's first argument, and for its second.
LEADING_KEYWORDS = (("input", "self", "tensors", "data", "obj"), ("other", "target", "exponent"))


def name_of(function: Any) -> str:
    """A torch call's name: "add", "shape" for reading an attribute, "data=" for setting one."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        descriptor = function.__self__
        return getattr(descriptor, "__name__", None) or descriptor.fget.__name__  # type: ignore[no-any-return]
    if name == "grad" and isinstance(function, FunctionType):
        return DIFFERENTIATE
    return f"{getattr(function.__self__, '__name__', '')}=" if name == "__set__" else name


def by_position(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The same arguments, with the first two operands in their places even if they were named."""
    for keywords in LEADING_KEYWORDS[len(args) :] if kwargs else ():
        if (keyword := next((each for each in keywords if each in kwargs), None)) is None:
            break
        kwargs = dict(kwargs)
        args = (*args, kwargs.pop(keyword))
    return args, kwargs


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
