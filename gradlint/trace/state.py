"""The state of a model's parameters now, from `requires_grad`, `.grad` and the live optimizers."""

from __future__ import annotations

import gc
import math

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradlint.core.observation import ParameterState, Status
from gradlint.trace import tree
from gradlint.trace.ledger import is_deepspeeds
from gradlint.trace.meter import Meter, Readings


class NotAModule(TypeError):
    pass


def states(model: object) -> list[ParameterState]:
    if not isinstance(model, torch.nn.Module):
        raise NotAModule(f"its type is `{type(model).__name__}`, which is not a `torch.nn.Module`")
    named = dict(tree.named_parameters(model))
    trainable = {id(each): each for each in named.values() if each.requires_grad}
    gradients = {key: each.grad for key, each in trainable.items() if each.is_leaf and each.grad is not None}
    largest = _largest(gradients)
    optimizers = _optimized()
    nonzero = {key for key, value in largest.items() if value}

    def status(parameter: Tensor) -> Status:
        key = id(parameter)
        # Only parameters that are cleared together tell an empty gradient from a cleared one.
        peers = [held for held in optimizers if key in held]
        if not parameter.requires_grad:
            return Status.FROZEN
        if not math.isfinite(largest.get(key, 0)):
            return Status.NON_FINITE
        if is_deepspeeds(parameter):
            return Status.UNKNOWN
        if optimizers and not peers:
            return Status.NOT_IN_OPTIMIZER
        if key in nonzero:
            return Status.LEARNING
        if key not in gradients:
            is_passed_over = any(not held.isdisjoint(gradients) for held in peers or [set(gradients)])
            return Status.UNREACHED if is_passed_over and _size(parameter) else Status.UNKNOWN
        is_whole = key in largest and not hasattr(parameter, "_local_tensor")
        is_fresh = any(not held.isdisjoint(nonzero) for held in peers or [nonzero])
        return Status.ZERO if is_whole and is_fresh else Status.UNKNOWN

    return [
        ParameterState(name, p.requires_grad, id(p) in gradients, status(p), _size(p), largest.get(id(p)))
        for name, p in named.items()
    ]


def _size(parameter: Tensor) -> int:
    return 0 if is_lazy(parameter) else getattr(parameter, "ds_numel", parameter.numel())


def _optimized() -> list[set[int]]:
    """For each live optimizer, the ids of its parameters. A wrapper has none of its own."""
    gc.collect()
    found = (vars(each) for each in gc.get_objects() if issubclass(type(each), Optimizer))
    held = ({id(p) for group in each.get("param_groups", ()) for p in group["params"]} for each in found)
    return list(filter(None, held))


def _largest(gradients: dict[int, Tensor]) -> dict[int, float]:
    """The largest absolute value in each gradient that has values here."""
    meter, readings = Meter(), Readings()
    meter.largest(list(map(_real_values, gradients.values())), readings.extend)
    meter.flush()
    return {key: value for key, value in zip(gradients, readings, strict=False) if value is not None}


def _real_values(gradient: Tensor) -> Tensor:
    """Unlike the tracer, this may wait for the device, as summing a sparse tensor's duplicates does."""
    if gradient.layout is not torch.strided and not gradient.is_meta:
        gradient = (gradient.coalesce() if gradient.is_sparse else gradient).values()
        gradient = gradient if gradient.numel() else torch.zeros(())
    return gradient.abs() if gradient.is_complex() else gradient
