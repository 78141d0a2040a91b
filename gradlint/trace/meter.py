"""Values read from tensors. They are reduced on their device, and fetched later, many at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

import torch

Readings = list[float | None]  # None for a tensor that cannot be read
DEVICES = ("cpu", "cuda", "mps", "xpu")  # on a lazy device, a reading would cut the program's graph in two
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
SAMPLE = 256  # values


def local_values(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """This process's own values as a plain tensor, if they can be read without side effects."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if tensor is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    if tensor.is_sparse:
        tensor = tensor._values()
    is_plain = tensor.layout is torch.strided and tensor.dtype in FLOATS and not tensor.is_nested
    if not (is_plain and tensor.numel() and (tensor.is_cpu or tensor.device.type in DEVICES)):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    return tensor.detach() if tensor.requires_grad else tensor


def sample(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A copy of a few values, from all over the tensor."""
    values = local_values(tensor)
    if values is None or not values.is_contiguous() or getattr(tensor, "is_sparse", False):
        return None
    return values.view(-1)[:: values.numel() // SAMPLE | 1].clone()


class Meter:
    def __init__(self) -> None:
        self._queue: list[tuple[list[tuple[list[int], torch.Tensor]], int, Callable[[Readings], None]]] = []

    def largest(self, tensors: Sequence[torch.Tensor | None], then: Callable[[Readings], None]) -> None:
        """Measure each one's largest absolute value. A 2-norm would overflow in fp16, or underflow."""
        groups: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
        for position, tensor in enumerate(tensors):
            if (values := local_values(tensor)) is not None:
                groups[values.device, values.dtype][position] = values
        parts = [(list(group), _largest(list(group.values()))) for group in groups.values()]
        self._queue.append((parts, len(tensors), then))

    def flush(self) -> None:
        """Fetch all readings, with one wait for each device, and hand them out in order."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return
        queue, self._queue = self._queue, []
        by_device = defaultdict(list)
        for parts, _, _ in queue:
            for _, values in parts:
                by_device[values.device].append(values)
        fetched = {device: iter(torch.cat(values).tolist()) for device, values in by_device.items()}
        for parts, size, then in queue:
            readings: Readings = [None] * size
            for positions, values in parts:
                for position, value in zip(
                    positions, islice(fetched[values.device], len(positions)), strict=True
                ):
                    readings[position] = value
            then(readings)


def _largest(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:  # one launch for all; on a CPU this is twenty times slower
        return torch.stack(torch._foreach_norm(tensors, torch.inf)).float()
    ends = torch.stack([end for tensor in tensors for end in torch.aminmax(tensor)])
    return ends.abs().view(-1, 2).amax(1).float()
