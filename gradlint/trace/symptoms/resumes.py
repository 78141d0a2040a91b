"""Parameters that were training when a checkpoint was saved, and stay frozen once it is resumed."""

from __future__ import annotations

import linecache
import re
from collections import defaultdict
from typing import Any

from torch.optim import Optimizer

from gradlint.core.finding import Span
from gradlint.trace.records.ledger import LeafEntry, parameters_of
from gradlint.trace.records.log import named, part
from gradlint.trace.run import Run, Watcher

UNFREEZES = re.compile(r"requires_grad(_\(\s*(True\s*)?\)|\s*=\s*True)")


class ResumeWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._loaded_at: dict[LeafEntry, Span] = {}  # of those that were frozen, and got a state

    def start(self) -> None:
        self.run.after(Optimizer, "load_state_dict", self._loaded)

    def _loaded(self, _: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        frozen = (
            each for each in parameters_of(optimizer) if not each.requires_grad and optimizer.state.get(each)
        )
        self._loaded_at |= dict.fromkeys(map(self.ledger.entry, frozen), self.run.here())

    def conclude(self) -> None:
        """To freeze a part for good on resuming may be meant, but not where its file would undo that."""
        by_line: dict[Span, list[LeafEntry]] = defaultdict(list)
        for entry in () if self.run.is_cut_short else self._loaded_at:
            if entry.steps and entry.frozen and entry.frozen.by_user and not (entry.fed or entry.trainable):
                by_line[entry.frozen.span].append(entry)
        for span, entries in by_line.items():
            lines = enumerate(linecache.getlines(span.filename), 1)
            undoing = [
                Span.of_line(span.filename, None, row, text.rstrip())
                for row, text in lines
                if UNFREEZES.search(text)
            ]
            if undoing and not any(entry.unfrozen for entry in entries):
                evidence = (
                    f"{named(entries)} had an optimizer's state in the checkpoint, and no gradient since"
                )
                way = [
                    (undoing[0], "this did not run for them"),
                    (self._loaded_at[entries[0]], "the run is resumed here"),
                ]
                self.log.fault("GL309", "resumed", span, evidence, None, way, what=part(entries))
