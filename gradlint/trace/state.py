"""The state of a model's parameters now, from `requires_grad`, `.grad` and the live optimizers."""

from __future__ import annotations

import gc
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import Parameter, is_lazy
from torch.optim import LBFGS, SGD, Optimizer

from gradlint.core.observation import ModelState, OptimizerState, ParameterState, Status
from gradlint.trace.hooks import internals, tree
from gradlint.trace.keepers.zero_starts import WeightState, behind_gates
from gradlint.trace.records.ledger import is_deepspeeds
from gradlint.trace.records.meter import Meter, Readings, spread
from gradlint.trace.records.models import every

LONGEST_STEP = 11  # in learning rates; RMSprop's first step takes 10


class NotAModule(TypeError):
    pass


@dataclass(frozen=True)
class _Holder:
    """A live optimizer. Its parameters go by their ids."""

    name: str
    rates: dict[int, float]  # of all that it holds
    stepped: dict[int, bool]  # whether it has ever applied a gradient, for those of which it keeps a record

    def has_skipped(self, key: int) -> bool:
        return self.stepped.get(key) is False and any(self.stepped.values())

    def state(self, own: set[int]) -> OptimizerState:
        stepped = sum(self.stepped[key] for key in own) if own <= self.stepped.keys() else None
        return OptimizerState(self.name, len(own), stepped)


def state_of(model: object) -> ModelState:
    if not isinstance(model, torch.nn.Module):
        raise NotAModule(f"its type is `{type(model).__name__}`, which is not a `torch.nn.Module`")
    named = dict(tree.named_parameters(model))
    trainable = {id(each): each for each in named.values() if each.requires_grad}
    gradients = {key: each.grad for key, each in trainable.items() if each.is_leaf and each.grad is not None}
    largest = _largest(gradients)
    optimizers = _optimizers()
    nonzero = {key for key, value in largest.items() if value}
    waiting = _behind_gates(named, largest, optimizers) if 0 in largest.values() else set()

    def status(parameter: Tensor) -> Status:
        key = id(parameter)
        # Only parameters that are cleared together tell an empty gradient from a cleared one.
        holders = [each for each in optimizers if key in each.rates]
        peers = [each.rates for each in holders]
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
        is_skipped = holders and all(each.has_skipped(key) for each in holders)
        cleared = Status.NEVER_STEPPED if is_skipped else Status.TRAINABLE
        if key not in gradients:
            is_passed_over = any(not gradients.keys().isdisjoint(held) for held in peers or [largest])
            return Status.UNKNOWN if not _size(parameter) else Status.UNREACHED if is_passed_over else cleared
        is_whole = key in largest and internals.local_shard(parameter) is None
        is_fresh = any(not nonzero.isdisjoint(held) for held in peers) if peers else bool(nonzero)
        if is_whole and not is_fresh:
            return cleared
        return Status.ZERO if is_whole and key not in waiting else Status.UNKNOWN

    parameters = [
        ParameterState(name, p.requires_grad, id(p) in gradients, status(p), _size(p), largest.get(id(p)))
        for name, p in named.items()
    ]
    states = [each.state(own) for each in optimizers if (own := each.rates.keys() & trainable.keys())]
    return ModelState(parameters, states)


def _size(parameter: Tensor) -> int:
    return 0 if is_lazy(parameter) else getattr(parameter, "ds_numel", parameter.numel())


def _behind_gates(
    named: dict[str, Parameter], largest: dict[int, float], optimizers: list[_Holder]
) -> set[int]:
    rates = {key: rate for each in optimizers for key, rate in each.rates.items()}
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


def _optimizers() -> list[_Holder]:
    """Those that are alive. A wrapper has no parameters of its own."""
    gc.collect()
    return [
        _Holder(type(each).__name__, rates, _stepped(each))
        for each in every(Optimizer)
        if (rates := {id(p): _rate(g) for g in vars(each).get("param_groups", ()) for p in g["params"]})
    ]


def _stepped(optimizer: Optimizer) -> dict[int, bool]:
    """Torch's own count steps from a parameter's first gradient on, but for L-BFGS and plain SGD."""
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(optimizer, LBFGS):
        return {}
    groups = [each for each in optimizer.param_groups if not isinstance(optimizer, SGD) or each["momentum"]]
    states = {id(each): optimizer.state.get(each) for group in groups for each in group["params"]}
    return {key: bool(state and state.get("step", 1)) for key, state in states.items()}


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
