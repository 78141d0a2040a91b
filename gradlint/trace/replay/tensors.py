"""Tensors from before a replay: their bytes, their place in memory, and what autograd knows of them."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.internals import HOOK_TABLES, set_version
from gradlint.trace.provenance import graph
from gradlint.trace.replay.copies import Copies, write_back
from gradlint.trace.replay.halt import CannotReplay

SHARD_MARKS = ("ds_id", "_hp_mapping", *internals.SHARD_MARKS)
OLDER_GRAPH = "gradlint: older graph"  # marks the node that leads to one


class SavedStorage:
    """One storage. Once it is copied, it may be freed with its tensors, and is then made anew."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.size, self.device = storage.nbytes(), storage.device
        self.copy: Tensor | None = None
        self.held: torch.UntypedStorage | None = storage
        self._alive = weakref.ref(storage)
        # Others know such memory by its address: an array, a file, another process or the GPU's driver.
        self.is_fixed = not storage.resizable() or (
            self.device.type == "cpu" and (storage.is_shared() or storage.is_pinned())
        )

    def save(self, copies: Copies) -> None:
        assert self.held is not None
        self.copy = copies.of(_as_bytes(self.held))
        self.held = self.held if self.is_fixed else None

    def restore(self) -> None:
        if self.copy is None:
            return
        self.held = self._alive()
        try:
            if self.held is None:
                self.held = torch.UntypedStorage(self.size, device=self.device)
            elif self.held.nbytes() < self.size:
                self.held.resize_(self.size)
        except RuntimeError:  # another process has taken the room, and the values must not be lost
            self.held = self.copy.clone().untyped_storage()
            raise
        write_back(_as_bytes(self.held)[: self.size], self.copy)


class SavedTensor:
    def __init__(self, tensor: Tensor, memory: SavedStorage | None) -> None:
        if any(hasattr(tensor, mark) for mark in SHARD_MARKS):
            raise CannotReplay("the model is sharded")
        self.tensor, self.memory, self.was_leaf = tensor, memory, is_leaf(tensor)
        self.requires_grad = tensor.requires_grad
        self.grad = tensor.grad if self.was_leaf else None
        self.tables = [getattr(tensor, name) for name in HOOK_TABLES]
        self.version = None if tensor.is_inference() else internals.version_of(tensor)
        is_odd = tensor.is_quantized or tensor.is_conj() or tensor.is_neg() or tensor.is_inference()
        self.layout = _layout(tensor) if memory and not is_odd else None
        # What no layout describes is kept as a second handle on the same parts.
        self.handle = tensor.detach() if not self.layout and (memory or tensor.is_meta) else None
        self.sparse = (tensor.detach().to("cpu", copy=True), tensor.device) if tensor.is_sparse else None

    def let_go(self) -> None:
        """Free its memory, as the real run would have: nothing but the snapshot holds it any more."""
        tensor = self.tensor
        if self.layout:
            self._become(torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape))

    def restore_values(self) -> None:
        tensor = self.tensor
        if self.was_leaf and not is_leaf(tensor):  # `total += loss` has drawn it into a graph
            tensor.detach_()
        if self.memory and self.layout and (storage := self.memory.held) is not None:
            if _layout(tensor) != self.layout or storage_of(tensor) is not storage:
                dtype, *place = self.layout
                self._become(torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *place))
        elif self.sparse:
            self._become(self.sparse[0].to(self.sparse[1]))
        elif self.handle is not None and storage_of(tensor) is not storage_of(self.handle):
            self._become(self.handle)

    def restore_autograd(self) -> None:
        tensor = self.tensor
        if self.was_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        if self.was_leaf and tensor.grad is not self.grad:
            tensor.grad = self.grad
        for name, before in zip(HOOK_TABLES, self.tables, strict=True):
            if before is None and getattr(tensor, name):
                getattr(tensor, name).clear()
        if self.version is not None and internals.version_of(tensor) != self.version:
            if self.memory and self.memory.copy is None:
                raise RuntimeError("a tensor was changed by a write that gradlint did not see coming")
            set_version(tensor, self.version)  # a graph that saved it before the replay is good again

    def _become(self, values: Tensor) -> None:
        if self.was_leaf:
            self.tensor.grad = None
        self.tensor.data = values


def with_own_history(tensor: Tensor) -> Tensor:
    """An in-place call rewrites a result's history for good, so the cell gets a twin on the same memory."""
    if is_leaf(tensor) or type(tensor) is not Tensor or storage_of(tensor) is None:
        return tensor
    try:
        with torch.enable_grad():
            twin: Tensor = internals.unlinked_view(tensor, tensor.shape)
    except RuntimeError:  # a view that autograd no longer accepts
        return tensor
    node: Any = twin.grad_fn
    if node is not None:
        node.metadata[OLDER_GRAPH] = True
    return twin


def reach_older_graph(roots: list[Tensor]) -> bool:
    return any(OLDER_GRAPH in node.metadata for node in graph.walk(roots))


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None for a tensor with no plain memory of its own, such as a sparse one or a wrapper of others."""
    try:
        storage = tensor.untyped_storage()
        return storage if storage.data_ptr() or not storage.nbytes() else None
    except (NotImplementedError, RuntimeError):
        return None


def is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view made under `no_grad`, whose base has changed since
        return False


def _layout(tensor: Tensor) -> tuple[Any, ...] | None:
    if tensor.is_nested or tensor.layout is not torch.strided:
        return None
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
