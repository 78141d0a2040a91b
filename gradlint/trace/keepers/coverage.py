"""Whether the tracer saw enough of a run to judge it."""

from __future__ import annotations

from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessContext

from gradlint.trace.records.ledger import BackwardRecord
from gradlint.trace.run import Run, Watcher


class CoverageWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_seen_a_pass = False

    def start(self) -> None:
        self.run.before(ProcessContext, "__init__", self._spawned)

    def _spawned(self, *_: Any, **__: Any) -> None:
        self.log.gap("the tracer does not see the processes that `torch.multiprocessing` started")

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        """A pass on another thread comes without its roots, and one in compiled code is never deep."""
        self._has_seen_a_pass |= bool(roots) and self.run.is_deep and error is None

    def conclude(self) -> None:
        """It comes last, so a tracer that has stopped never gets here."""
        self.run.trace.is_judged = self._has_seen_a_pass
