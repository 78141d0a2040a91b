"""Copies of tensors' bytes: in host memory while it lasts, then on disk, and never on the GPU."""

from __future__ import annotations

import os
import shutil
import tempfile

import psutil
import torch

SHARE = 0.5  # of what is free


class Vault:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="gradlint-")
        self.memory_left = int(psutil.virtual_memory().available * SHARE)
        self.disk_left = int(shutil.disk_usage(self._folder.name).free * SHARE)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def has_room(self, size: int) -> bool:
        return size <= max(self.memory_left, self.disk_left)

    def keep(self, storage: torch.UntypedStorage) -> None:
        original = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        size = original.numel()
        if size <= self.memory_left:
            self.memory_left -= size
            copy = torch.empty(size, dtype=torch.uint8, device="cpu")
        else:
            self.disk_left -= size
            file = os.path.join(self._folder.name, str(len(self._copies)))
            copy = torch.from_file(file, shared=True, size=size, dtype=torch.uint8, device="cpu")
        self._copies.append((original, copy.copy_(original)))

    def restore(self) -> None:
        for original, copy in self._copies:
            original.copy_(copy)

    def close(self) -> None:
        self._copies.clear()
        self._folder.cleanup()
