"""Signs that an optimizer keeps the updates that are too small for its weights' precision.

It may round at random, carry the remainder over as Kahan summation does, or hold a master copy. Each is told
from what a step does, since every library has its own names for them.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradlint.trace.hooks.calls import tensors_inside
from gradlint.trace.records.ledger import parameters_of
from gradlint.trace.records.meter import spread

FEW_VALUES = 32  # their remainders may all have one sign


def random_state(devices: Iterable[torch.device]) -> list[object]:
    """It differs after any draw from a default generator. The states are in host memory."""
    others = (torch.get_device_module(each).get_rng_state(each) for each in devices if each.type != "cpu")
    return [random.getstate(), *(each.tolist() for each in (torch.get_rng_state(), *others))]


def keeps_remainders(optimizer: Optimizer, samples: Sequence[tuple[Tensor, Tensor, Tensor]]) -> list[Tensor]:
    """For each parameter, with its old values and which of them had a gradient, 1 if the optimizer holds what
    rounding took from it."""
    weights, held = set(map(id, parameters_of(optimizer))), defaultdict(list)
    for tensor in tensors_inside(vars(optimizer)):
        if id(tensor) not in weights and (values := spread(tensor)) is not None:
            held[tensor.numel()].append(values)
    return [
        _is_kept(held[parameter.numel()], before, now, wanted).float()
        for parameter, before, wanted in samples
        if (now := spread(parameter)) is not None and now.device == before.device
    ]


def _is_kept(held: list[Tensor], before: Tensor, now: Tensor, wanted: Tensor) -> Tensor:
    held = [each for each in held if each.shape == now.shape]
    # Moving one from another device would wait for it, and only a master copy is likely to be there.
    is_offloaded = any(each.device != now.device and each.itemsize > now.itemsize for each in held)
    if is_offloaded or not (held := [each for each in held if each.device == now.device]):
        return torch.tensor(is_offloaded, device="cpu")
    precision = torch.finfo(now.dtype)
    rounding = precision.eps * (before.abs() + now.abs()).float().clamp(min=precision.tiny)
    values = torch.stack([each.float() for each in held])
    # A second moment may be as small as a remainder, but is never negative.
    is_signed = (values < 0).any(1) | (wanted.sum() < FEW_VALUES)
    is_kept = ((values.abs() <= rounding).all(1) & is_signed).any()
    if wider := [each for each in held if each.itemsize > now.itemsize]:
        is_kept |= ((torch.stack(wider) - now).abs() <= rounding).all(1).any()
    return is_kept
