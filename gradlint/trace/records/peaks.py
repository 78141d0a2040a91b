"""The largest absolute value of each of many tensors, in the quickest way for their device and size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import torch

from gradlint.trace.hooks import internals

SMALL = 2048  # values in the average tensor, below which the number of calls is what costs
FEW = 8  # tensors, below which it does not pay to join them
MOST_KEPT = 2**16  # values in a copy that waits to be measured


class Copy(NamedTuple):
    """Small tensors on the host, joined. The copies of many steps are measured at once."""

    values: torch.Tensor
    sizes: tuple[int, ...]


def measure(tensors: list[torch.Tensor]) -> torch.Tensor | Copy:
    """These are on one device, and of one type. `fetch` reads the result."""
    if len(tensors) >= FEW and tensors[0].is_cpu:
        sizes = tuple(map(torch.Tensor.numel, tensors))
        if (total := sum(sizes)) < SMALL * len(sizes):
            copy = Copy(internals.flattened(tensors), sizes)
            return copy if total <= MOST_KEPT else _of_copies([copy])
    return one_by_one(tensors)


def one_by_one(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:  # one launch for all
        peaks = torch.stack(internals.norms(tensors, torch.inf))
        return peaks if peaks.dtype is torch.float64 else peaks.float()
    if tensors[0].is_cpu and sum(map(torch.Tensor.numel, tensors)) < SMALL * len(tensors):
        return torch.stack(internals.norms(tensors, torch.inf))  # for large ones, this is ten times slower
    return torch.stack(list(chain.from_iterable(map(torch.aminmax, tensors)))).abs_().view(-1, 2).amax(1)


def fetch(measured: Sequence[torch.Tensor | Copy]) -> list[Iterator[float]]:
    """With one wait for each device. Those read together share an iterator, so take the values in order."""
    keys = [each.sizes if isinstance(each, Copy) else each.device for each in measured]
    groups = defaultdict(list)
    for key, each in zip(keys, measured, strict=True):
        groups[key].append(each)
    values = {key: iter(_joined(group).tolist()) for key, group in groups.items()}
    return [values[key] for key in keys]


def _joined(group: list[Any]) -> torch.Tensor:
    return _of_copies(group) if isinstance(group[0], Copy) else torch.cat(group)


def _of_copies(copies: list[Copy]) -> torch.Tensor:
    values, sizes = copies[0]
    if len(copies) == 1:
        return torch.segment_reduce(values.abs(), "max", lengths=_lengths(sizes), unsafe=True)
    columns = torch.stack([each.values for each in copies]).abs_().split_with_sizes(sizes, 1)
    return torch.stack([each.amax(1) for each in columns], 1).view(-1)


@lru_cache(maxsize=16)
def _lengths(sizes: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(sizes, device="cpu")
