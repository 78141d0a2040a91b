"""The numbers in a session's tensors and arrays: which are copied when, and putting them back."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradlint.trace.hooks import internals
from gradlint.trace.replay import arrays, known
from gradlint.trace.replay.copies import Copies, write_back
from gradlint.trace.replay.halt import CannotReplay, ReplayStopper
from gradlint.trace.replay.released import ReleasedTensors
from gradlint.trace.replay.tensors import SavedStorage, SavedTensor, storage_of
from gradlint.trace.replay.writes import WriteDetector

LARGE = 1 << 20  # bytes; a smaller tensor is cheaper to copy than to watch
COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# A line of /proc/self/maps for a file that can be written through memory.
SHARED_MAP = re.compile(r"^(\w+)-(\w+) rw.s (?!.* /dev/|.*\(deleted\)$)", re.MULTILINE)


class SavedValues:
    """Saves and restores the numbers in a session's tensors and arrays.

    What training changes is copied at once. Large frozen weights and data wait until a write is coming.
    """

    def __init__(self, halt: ReplayStopper) -> None:
        self._halt, self._copies = halt, Copies()
        self._tensors: dict[int, SavedTensor] = {}
        self._memories: dict[int, SavedStorage] = {}  # by the id of the storage
        self._shared: set[int] = set()  # those that are mapped from a file
        self._arrays: list[Tensor] = []
        self._undo: list[Callable[[], object]] = []
        self.copies_all = False

    def add_tensor(self, tensor: Tensor) -> list[Any]:
        """Returns what torch holds for it."""
        if torch.nn.parameter.is_lazy(tensor):
            raise CannotReplay("a lazy module has not made its parameters yet")
        storage = storage_of(tensor)
        if storage is not None and id(storage) not in self._memories:
            self._memories[id(storage)] = SavedStorage(storage)
        saved = self._tensors[id(tensor)] = SavedTensor(tensor, self._memories.get(id(storage)))
        numbers = tensor.detach().values() if tensor.layout in COMPRESSED else None
        return [saved.grad, *saved.tables, internals.base_of(tensor), numbers]

    def add_array(self, whole: Any) -> None:
        if whole.size and whole.itemsize and (whole.flags.writeable or whole.base is None):
            self._arrays.append(arrays.as_bytes(whole))

    def make_room(self, references: int) -> None:
        """For the copy of a container, which cannot go to the disk."""
        self._copies.memory_left -= references * known.POINTER
        if self._copies.memory_left < -LARGE * 100:
            raise CannotReplay("the notebook's lists and dicts are too long to copy")

    def copy(self, trained: list[Any]) -> None:
        _wait_for_devices()
        if any(isinstance(each, torch.cuda.CUDAGraph) for each in trained):  # it knows memory by its address
            self.copies_all = True
            for memory in self._memories.values():
                memory.is_fixed = True
        self._shared = _shared(self._memories)
        changing = (self._tensors.get(id(each)) for each in self._changing(trained))
        at_once = {saved.memory for saved in changing if saved}
        now = [
            memory
            for key, memory in self._memories.items()
            if key not in self._shared and (self.copies_all or memory.size <= LARGE or memory in at_once)
        ]
        size = sum(memory.size for memory in now) + sum(each.numel() for each in self._arrays)
        if not self._copies.has_room(size):
            raise CannotReplay(f"a snapshot of {size / 1e9:.1f} GB fits neither in memory nor on disk")
        self._undo += [partial(write_back, each, self._copies.of(each)) for each in self._arrays]
        for memory in now:
            self._save(memory)

    def _changing(self, trained: list[Any]) -> Iterable[Any]:
        """Kernels change these in ways that no call of torch's gives away."""
        for saved in self._tensors.values():
            if saved.requires_grad and saved.was_leaf:
                yield from (saved.tensor, saved.grad)
            yield from _leaves(list(known.variables(saved.tensor).values()))  # the parts of a subclass
        for each in trained:
            yield from _leaves([known.variables(each).get(name) for name in (internals.BUFFERS, "state")])

    def watch(self, objects: Iterable[Any], references: Counter[int]) -> None:
        """Until the replay ends. `references` counts those to the objects from the rest of the snapshot."""
        for saved in self._tensors.values():
            references.update(map(id, (saved.tensor, saved.grad, *saved.tables)))
        released = ReleasedTensors(objects, references, self._let_go)
        WriteDetector(self._before_write, released.search).watch(self._halt.patches)

    def undo(self) -> list[Callable[[], object]]:
        """Arrays and tensors may share memory, so the earliest copy is written back last."""
        tensors = self._tensors.values()
        return [
            _wait_for_devices,
            *reversed(self._undo),
            *(saved.restore_values for saved in tensors),
            *(saved.restore_autograd for saved in tensors),
        ]

    def close(self) -> None:
        self._copies.close()

    def _save(self, memory: SavedStorage) -> bool:
        """Returns whether it has a copy now."""
        if memory.copy is None and self._copies.has_room(memory.size):
            self._undo.append(memory.restore)
            with self._halt.exempt():
                memory.save(self._copies)
        return memory.copy is not None

    def _before_write(self, tensor: Tensor) -> None:
        key = id(storage_of(tensor))
        if key in self._shared:
            self._halt.before("writing to a tensor that is mapped from a file")
        if key in self._memories and not self._save(self._memories[key]):
            self._halt.before("a write that the snapshot has no room to undo")

    def _let_go(self, tensor: Tensor) -> None:
        saved = self._tensors.get(id(tensor))
        if saved and saved.memory and not saved.memory.is_fixed and self._save(saved.memory):
            saved.let_go()


def _wait_for_devices() -> None:
    """Work may be pending on another stream."""
    for device in range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0):
        if torch.cuda.memory_reserved(device):  # or else this would make a context there
            torch.cuda.synchronize(device)


def _leaves(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        if type(value) in (list, tuple) or isinstance(value, dict):
            yield from _leaves(value.values() if isinstance(value, dict) else value)
        else:
            yield value


def _shared(memories: dict[int, SavedStorage]) -> set[int]:
    """Only Linux says which memory is mapped from a file. Elsewhere it is written, and written back."""
    fixed = {key: each.held for key, each in memories.items() if each.is_fixed and each.device.type == "cpu"}
    listing = Path("/proc/self/maps")
    text = listing.read_text(errors="replace") if fixed and listing.exists() else ""
    maps = [range(int(start, 16), int(end, 16)) for start, end in SHARED_MAP.findall(text)]
    addresses = {key: storage.data_ptr() for key, storage in fixed.items() if storage is not None}
    return {key for key, address in addresses.items() if any(address in each for each in maps)}
