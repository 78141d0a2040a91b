"""Values read from tensors. They are reduced on their device, and fetched later, many at once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import torch

from gradlint.trace.hooks import internals

Readings = list[float | None]  # None for a tensor that cannot be read
DEVICES = ("cpu", "cuda", "mps", "xpu")  # on a lazy device, a reading would cut the program's graph in two
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
PLAIN = (torch.Tensor, torch.nn.Parameter)
SAMPLE = 256  # values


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
    return torch.empty(0) if values is None else _reduce([values]).abs()


def are_finite(readings: Readings) -> bool:
    return all(map(math.isfinite, filter(None, readings)))


def _is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


class Meter:
    """Measures tensors on their device, and fetches the results later in one batch."""

    def __init__(self) -> None:
        self._queue: list[tuple[list[tuple[list[int], torch.Tensor]], int, Callable[[Readings], None]]] = []
        self._streams: set[torch.cuda.Stream] = set()

    def largest(self, tensors: Sequence[torch.Tensor | None], then: Callable[[Readings], None]) -> None:
        """Measure each one's largest absolute value. A 2-norm would overflow in fp16, or underflow."""
        groups: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
        for position, tensor in enumerate(tensors):
            if (values := local_values(tensor)) is not None:
                groups[values.is_cpu or values.device, values.dtype][position] = values
        parts = [(list(group), _reduce(list(group.values()))) for group in groups.values()]
        self._queue.append((parts, len(tensors), then))
        self._streams.update(torch.cuda.current_stream(each.device) for _, each in parts if each.is_cuda)

    def flush(self) -> None:
        """Fetch all readings, with one wait for each device, and hand them out in order."""
        if _is_capturing():
            return
        queue, self._queue = self._queue, []
        while self._streams:  # these may still be at work on a reading
            stream = self._streams.pop()
            torch.cuda.current_stream(stream.device).wait_stream(stream)
        by_device = defaultdict(list)
        for parts, _, _ in queue:
            for _, values in parts:
                by_device[values.device].append(values)
        fetched = {device: iter(_finish(torch.cat(values)).tolist()) for device, values in by_device.items()}
        for parts, size, then in queue:
            found: dict[int, float] = {}
            for positions, values in parts:
                found.update(zip(positions, fetched[values.device], strict=False))
            then(list(map(found.get, range(size))))


def _reduce(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Under CUDA the largest absolute value of each, and elsewhere its lowest and its highest."""
    if tensors[0].is_cuda:  # one launch for all; on a CPU this is ten times slower
        peaks = torch.stack(internals.norms(tensors, torch.inf))
        return peaks if peaks.dtype is torch.float64 else peaks.float()
    return torch.stack(list(chain.from_iterable(map(torch.aminmax, tensors))))


def _finish(reduced: torch.Tensor) -> torch.Tensor:
    return reduced if reduced.is_cuda else reduced.abs().view(-1, 2).amax(1)
