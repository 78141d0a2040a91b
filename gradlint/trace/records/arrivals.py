"""The gradients of parameters that DeepSpeed or FSDP manages, measured as they arrive from autograd.

Soon after, a gradient is cut into shards, and a rank may keep nothing of it. On arrival it is whole, though
only this rank's batch has gone into it, so it can be judged with no collective.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.records.ledger import LeafEntry
from gradlint.trace.records.meter import Readings, are_finite, peak


class Arrivals:
    def __init__(self) -> None:
        self.are_watched = False  # for any parameter
        self.scale: torch.Tensor | None = None  # by which DeepSpeed has multiplied the loss
        self._peaks: dict[LeafEntry, torch.Tensor] = {}  # since each one's last step

    def note(self, entries: Iterable[LeafEntry | None], gradients: Sequence[torch.Tensor | None]) -> None:
        for entry, gradient in zip(entries, gradients, strict=True):
            if entry and gradient is not None:
                entry.is_sharded |= internals.local_shard(gradient) is not None  # by tensor parallelism
                new, old = peak(gradient), self._peaks.get(entry)
                self._peaks[entry] = new if old is None or old.shape != new.shape else new.maximum(old)

    def has_any(self, entries: Iterable[LeafEntry]) -> bool:
        return not self._peaks.keys().isdisjoint(entries)

    def take(self, entry: LeafEntry) -> torch.Tensor | None:
        return self._peaks.pop(entry, None)


def as_applied(arrived: Readings, shards: Readings) -> Readings:
    """Only the shards tell whether a step applies a NaN. Another rank may have caused one, and one that
    arrived here may have been thrown away."""
    if are_finite(shards):
        return [each if each is None or math.isfinite(each) else None for each in arrived]
    return [None if each is None else math.nan for each in arrived] if are_finite(arrived) else arrived
