"""Whether the tracer saw enough of a run to judge it."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessContext

from gradlint.core.observation import SPAWNED
from gradlint.trace.records.ledger import BackwardRecord
from gradlint.trace.run import Run, Watcher


class CoverageWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_seen_a_pass = False

    def start(self) -> None:
        self.run.before(ProcessContext, "__init__", self._spawned)

    def _spawned(self, *_: Any, **__: Any) -> None:
        self.log.gap(SPAWNED)

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        """A pass on another thread comes without its roots."""
        self._has_seen_a_pass |= bool(roots) and self.run.is_due_deep and error is None
        if (
            self.run.is_due_deep
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            self.run.trace.rank = dist.get_rank()

    def conclude(self) -> None:
        """It comes last, so a tracer that has stopped never gets here."""
        self.run.trace.is_judged = self._has_seen_a_pass
