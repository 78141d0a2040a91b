"""NumPy arrays in a replay. Those in memory are restored; those mapped from a file get a private map."""

from __future__ import annotations

import mmap
import sys
from typing import Any

import torch

from gradlint.trace.replay.holders import ContentAccess


def owner(array: Any) -> Any:
    """The outermost array of which this one is a view."""
    base = array.base
    if type(base).__name__ == "DummyArray":  # what `as_strided` puts in between
        base = base.base
    return owner(base) if isinstance(base, sys.modules["numpy"].ndarray) else array


def is_shared(array: Any) -> bool:
    """Whether a write to it would reach a file or another process."""
    whole = owner(array)
    buffer = whole.base.obj if isinstance(whole.base, memoryview) else whole.base
    is_private = getattr(whole, "mode", None) == "c"
    return whole.flags.writeable and isinstance(buffer, mmap.mmap) and not is_private


def mapped_privately(array: Any) -> Any:
    """The same view of the same file, whose writes stay in memory. None if the file is not known."""
    numpy, whole = sys.modules["numpy"], owner(array)
    try:
        private = numpy.memmap(whole.filename, numpy.uint8, "c", whole.offset, whole.nbytes)
        start = array.ctypes.data - whole.ctypes.data
        view = numpy.ndarray.__new__(type(array), array.shape, array.dtype, private, start, array.strides)
    except (AttributeError, OSError, TypeError, ValueError):
        return None
    if isinstance(view, numpy.memmap):
        view.filename, view.offset, view.mode = whole.filename, whole.offset, "c"
    return view


def as_bytes(whole: Any) -> torch.Tensor:
    """The memory that an array spans, not copied."""
    numpy = sys.modules["numpy"]
    spans = [stride * (length - 1) for stride, length in zip(whole.strides, whole.shape, strict=True)]
    start = whole.ctypes.data + sum(span for span in spans if span < 0)
    size = sum(map(abs, spans)) + whole.itemsize

    class ArrayBytes:
        keeps_alive = whole
        __array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (start, False)}  # noqa: RUF012

    return torch.from_numpy(numpy.asarray(ArrayBytes()))


def _fill(array: Any, contents: list[Any]) -> None:
    for number, value in enumerate(contents):
        array[sys.modules["numpy"].unravel_index(number, array.shape)] = value


OBJECTS = ContentAccess(lambda array: list(array.flat), _fill)  # for an array of Python objects
