"""The largest absolute value of each of many tensors, in the way that is quickest for their device and size."""

from __future__ import annotations

from functools import lru_cache
from itertools import chain
from operator import attrgetter

import torch

from gradlint.trace.hooks import internals

SMALL = 2048  # values in the average tensor, below which the number of calls is what costs
FEW = 8  # tensors, below which it does not pay to join them
ROW = 64  # values
MOST_TRAYS = 8
SHAPE = attrgetter("shape")


class Tray:
    """Host memory in which each of some small tensors has whole rows, so that a few calls measure all."""

    def __init__(self, shapes: tuple[torch.Size, ...], dtype: torch.dtype) -> None:
        sizes = [shape.numel() for shape in shapes]
        rows = [-(-size // ROW) for size in sizes]
        self._rows = torch.tensor(rows, device="cpu")
        self._values = torch.zeros(sum(rows), ROW, dtype=dtype, device="cpu")
        lengths = [
            each for size, count in zip(sizes, rows, strict=True) for each in (size, count * ROW - size)
        ]
        parts = self._values.view(-1).split(lengths)[::2]
        self._places = [
            each if len(shape) == 1 else each.view(shape) for each, shape in zip(parts, shapes, strict=True)
        ]

    def peaks(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        internals.copy_all(self._places, tensors)
        return torch.segment_reduce(self._values.abs_().amax(1), "max", lengths=self._rows, unsafe=True)


class Peaks:
    """Takes tensors of one device and type."""

    def __init__(self) -> None:
        self._tray = lru_cache(MOST_TRAYS)(_tray_for)

    def of(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        if len(tensors) >= FEW and tensors[0].is_cpu:
            shapes = tuple(map(SHAPE, tensors))
            if tray := self._tray(shapes, tensors[0].dtype, torch.is_inference_mode_enabled()):
                return tray.peaks(tensors)
        return one_by_one(tensors)


def _tray_for(shapes: tuple[torch.Size, ...], dtype: torch.dtype, is_inference: bool) -> Tray | None:
    """One that was made in inference mode cannot be written to outside it."""
    return Tray(shapes, dtype) if sum(map(torch.Size.numel, shapes)) < SMALL * len(shapes) else None


def one_by_one(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:  # one launch for all
        peaks = torch.stack(internals.norms(tensors, torch.inf))
        return peaks if peaks.dtype is torch.float64 else peaks.float()
    if tensors[0].is_cpu and sum(map(torch.Tensor.numel, tensors)) < SMALL * len(tensors):
        return torch.stack(internals.norms(tensors, torch.inf))  # for large ones, this is ten times slower
    return torch.stack(list(chain.from_iterable(map(torch.aminmax, tensors)))).abs_().view(-1, 2).amax(1)
