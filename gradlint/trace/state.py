"""The state of a model's parameters now, from `requires_grad`, `.grad` and the live optimizers."""

from __future__ import annotations

import gc
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import Optimizer

from gradlint.core.observation import ParameterState, Status
from gradlint.trace.hooks import internals, tree
from gradlint.trace.keepers.zero_starts import WeightState, behind_gates
from gradlint.trace.records.ledger import is_deepspeeds
from gradlint.trace.records.meter import Meter, Readings, spread

Rates = dict[int, float]  # the learning rate, by a parameter's id
LONGEST_STEP = 11  # in learning rates; RMSprop's first step takes 10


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
    waiting = _behind_gates(named, largest, optimizers) if 0 in largest.values() else set()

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
            is_passed_over = any(not gradients.keys().isdisjoint(held) for held in peers or [largest])
            return Status.UNREACHED if is_passed_over and _size(parameter) else Status.UNKNOWN
        is_whole = key in largest and internals.local_shard(parameter) is None
        is_fresh = any(not nonzero.isdisjoint(held) for held in peers) if peers else bool(nonzero)
        return Status.ZERO if is_whole and is_fresh and key not in waiting else Status.UNKNOWN

    return [
        ParameterState(name, p.requires_grad, id(p) in gradients, status(p), _size(p), largest.get(id(p)))
        for name, p in named.items()
    ]


def _size(parameter: Tensor) -> int:
    return 0 if is_lazy(parameter) else getattr(parameter, "ds_numel", parameter.numel())


def _behind_gates(
    named: dict[str, Parameter], largest: dict[int, float], optimizers: list[Rates]
) -> set[int]:
    rates = {key: rate for held in optimizers for key, rate in held.items()}
    weights = {}
    for name, parameter in named.items():
        if (key := id(parameter)) in largest:
            can_move = key in rates or not rates
            was_zero = can_move and _was_zero(parameter, rates.get(key, 0) * max(largest[key], 1))
            weights[name] = WeightState(parameter.dim(), largest[key], was_zero)
    return {id(named[name]) for name in behind_gates(weights)}


def _was_zero(parameter: Tensor, step: float) -> bool:
    """Whether it is zero, or has been moved from there by one step against its present gradient."""
    values, gradient = spread(parameter), spread(parameter.grad)
    if values is None or gradient is None:
        return False
    is_against = torch.equal(values.sign(), -gradient.sign() * (values != 0))
    return is_against and values.abs().max().item() <= LONGEST_STEP * step


def _optimized() -> list[Rates]:
    """For each live optimizer, its parameters. A wrapper has none of its own."""
    gc.collect()
    found = (vars(each) for each in gc.get_objects() if issubclass(type(each), Optimizer))
    held = ({id(p): _rate(g) for g in each.get("param_groups", ()) for p in g["params"]} for each in found)
    return list(filter(None, held))


def _rate(group: dict[str, Any]) -> float:
    """A schedule may have lowered it since the step."""
    return max(float(group.get(key) or 0) for key in ("lr", "initial_lr"))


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
