"""Copies of tensors' and arrays' bytes: in host memory while it lasts, then on disk, and never on the GPU."""

from __future__ import annotations

import os
import shutil
import tempfile

import psutil
import torch

SHARE = 0.5  # of what is free
CHUNK = 1 << 26  # bytes


class Copies:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="gradlint-")
        self.memory_left = int(psutil.virtual_memory().available * SHARE)
        self.disk_left = int(shutil.disk_usage(self._folder.name).free * SHARE)
        self._files = 0

    def has_room(self, size: int) -> bool:
        return size <= max(self.memory_left, self.disk_left)

    def of(self, original: torch.Tensor) -> torch.Tensor:
        size = original.numel()
        if size <= self.memory_left:
            self.memory_left -= size
            return torch.empty(size, dtype=torch.uint8, device="cpu").copy_(original)
        self.disk_left -= size
        self._files += 1
        file = os.path.join(self._folder.name, str(self._files))
        return torch.from_file(file, shared=True, size=size, dtype=torch.uint8, device="cpu").copy_(original)

    def close(self) -> None:
        self._folder.cleanup()


def write_back(original: torch.Tensor, copy: torch.Tensor) -> None:
    """Host memory is written only where it differs, since it may be read-only, or not yet in use."""
    for start in range(0, copy.numel(), CHUNK):
        now, before = original[start : start + CHUNK], copy[start : start + CHUNK]
        if now.device.type != "cpu" or not torch.equal(now, before):
            now.copy_(before)
