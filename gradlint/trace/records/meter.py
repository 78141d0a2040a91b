"""Values read from tensors. They are reduced on their device, and fetched later, many at once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.records.peaks import SMALL, Copy, fetch, measure, one_by_one

Readings = list[float | None]  # None for a tensor that cannot be read
Kept = tuple[torch.Tensor, int]  # with its version
Part = tuple[list[int], torch.Tensor | Copy]  # the positions of some tensors in a job, and their peaks
DEVICES = ("cpu", "cuda", "mps", "xpu")  # on a lazy device, a reading would cut the program's graph in two
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PLAIN = (torch.Tensor, torch.nn.Parameter)
SAMPLE = 256  # values
TRAITS, TRAITS_ON_HOST = (
    attrgetter(each, "dtype", "layout", "requires_grad", "is_nested") for each in ("device", "is_cpu")
)


def local_values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """This process's own values as a plain tensor, if they can be read without side effects."""
    if type(tensor) not in PLAIN:
        tensor = internals.local_shard(tensor)
    if tensor is None or type(tensor) not in PLAIN:
        return None
    if tensor.layout is not torch.strided:
        return local_values(internals.sparse_values(tensor)) if tensor.is_sparse else None
    if tensor.dtype not in FLOATS or tensor.is_nested or not tensor.numel():
        return None
    if not tensor.is_cpu and (tensor.device.type not in DEVICES or (tensor.is_cuda and _is_capturing())):
        return None
    if not tensor.untyped_storage().nbytes():  # FSDP frees the memory of a gathered weight
        return None
    return tensor.detach() if tensor.requires_grad else tensor


def spread(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A view of a few values, from all over the tensor."""
    values = local_values(tensor)
    if values is None or not values.is_contiguous() or getattr(tensor, "is_sparse", False):
        return None
    size = values.numel()
    if size < 2 * SAMPLE and values.dim() == 1:
        return values
    stride = size // SAMPLE | 1
    return values.as_strided((-(-size // stride),), (stride,))


def sample(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A copy of these."""
    return None if (values := spread(tensor)) is None else values.clone()


def peak(tensor: torch.Tensor) -> torch.Tensor:
    """A tiny tensor that reads the same; an empty one if it cannot be read."""
    values = local_values(tensor)
    return torch.empty(0) if values is None else one_by_one([values])


def are_finite(readings: Readings) -> bool:
    return all(map(math.isfinite, filter(None, readings)))


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class Meter:
    """Measures tensors on their device, and fetches the results later in one batch."""

    def __init__(self) -> None:
        self._queue: list[tuple[list[Part], int, Callable[[Readings], None]]] = []
        self._kept: list[tuple[list[Kept | None], Callable[[Readings], None]]] = []
        self._streams: set[torch.cuda.Stream] = set()

    def largest(self, tensors: Sequence[torch.Tensor | None], then: Callable[[Readings], None]) -> None:
        """Measure each one's largest absolute value. A 2-norm would overflow in fp16, or underflow."""
        if self._kept:  # readings are handed out in order
            self._measure_kept()
        positions = [position for position, tensor in enumerate(tensors) if tensor is not None]
        given: list[Any] = [tensors[position] for position in positions]
        if _are_alike(given):
            parts = [(positions, measure(given))]
        else:
            groups: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
            for position, values in zip(positions, map(local_values, given), strict=True):
                if values is not None:
                    groups[values.is_cpu or values.device, values.dtype][position] = values
            parts = [(list(group), measure(list(group.values()))) for group in groups.values()]
        self._queue.append((parts, len(tensors), then))
        for _, peaks in parts:
            if isinstance(peaks, torch.Tensor) and peaks.is_cuda:
                self._streams.add(torch.cuda.current_stream(peaks.device))

    def largest_later(self, tensors: Sequence[torch.Tensor | None], then: Callable[[Readings], None]) -> None:
        """The same for many small jobs. Small tensors are kept for a moment, and measured together."""
        values = list(map(local_values, tensors))
        if any(each is not None and (each.numel() > SMALL or each.is_inference()) for each in values):
            return self.largest(values, then)
        self._kept.append(
            ([each if each is None else (each, internals.version_of(each)) for each in values], then)
        )

    def _measure_kept(self) -> None:
        """One that has been written to since has no reading."""
        kept, self._kept = self._kept, []

        def hand_out(readings: Readings) -> None:
            rest = iter(readings)
            for size, then in sizes:
                then(list(islice(rest, size)))

        if sizes := [(len(pairs), then) for pairs, then in kept]:
            pairs = chain.from_iterable(pairs for pairs, _ in kept)
            self.largest(
                [p[0] if p and internals.version_of(p[0]) == p[1] else None for p in pairs], hand_out
            )

    def flush(self) -> None:
        """Fetch all readings, with one wait for each device, and hand them out in order."""
        if _is_capturing():
            return
        self._measure_kept()
        queue, self._queue = self._queue, []
        while self._streams:  # these may still be at work on a reading
            stream = self._streams.pop()
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        fetched = iter(fetch([peaks for parts, _, _ in queue for _, peaks in parts]))
        for parts, size, then in queue:
            found: dict[int, float] = {}
            for positions, _ in parts:
                found.update(zip(positions, next(fetched), strict=False))
            then(list(map(found.get, range(size))))


def _are_alike(tensors: list[torch.Tensor]) -> bool:
    """Whether all can be read as they are, and together. Most steps' gradients can, and this is quick."""
    if set(map(type, tensors)) != {torch.Tensor} or local_values(tensors[0]) is not tensors[0]:
        return False
    traits = TRAITS_ON_HOST if tensors[0].is_cpu else TRAITS
    return len(set(map(traits, tensors))) == 1 and all(map(torch.Tensor.numel, tensors))
