"""Labels that are all ignored, or that a language model shifts for a second time."""

from __future__ import annotations

import sys
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch

from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.hooks.calls import CLASS_LOSSES
from gradlint.trace.lines.frames import outwards, package_of
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import Run, Watcher

MOST_BATCHES = 32  # for one line
FEWEST_TOKENS = 8  # in a batch; fewer may match by chance


@dataclass
class Batches:
    """What one line's losses were given."""

    seen: int = 0
    empty: int = 0
    ahead: int = 0  # those whose labels were the tokens after next
    ignored: int = 0  # the label that does not count


class LabelWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._batches: dict[Span, Batches] = defaultdict(Batches)

    def on_call(self, call: TorchCall) -> None:
        if call.name not in CLASS_LOSSES or not (call.outputs and call.outputs[0].requires_grad):
            return
        at, labels = self.run.timeline.latest, call.operands[1].tensor
        if not at or type(labels) is not torch.Tensor or labels.is_floating_point():
            return
        if (batches := self._batches[at]).seen < MOST_BATCHES and labels.numel():
            batches.ignored = call.kwargs.get("ignore_index", -100)
            counts = labels != batches.ignored
            tests = [counts.any(), *self._against_inputs(labels, counts)]
            self.run.meter.largest([each.float() for each in tests], partial(_note, batches))

    def _against_inputs(self, labels: torch.Tensor, counts: torch.Tensor) -> list[torch.Tensor]:
        """Inside a model of transformers', whether they are the tokens after next, and not the next ones."""
        library = takewhile(lambda frame: not self.run.frames.is_user(frame), outwards(sys._getframe()))
        models = (each for each in library if package_of(each) == "transformers")
        forward = next((each for each in models if "input_ids" in each.f_code.co_varnames), None)
        tokens = forward.f_locals.get("input_ids") if forward else None
        if type(tokens) is not torch.Tensor or tokens.dim() != 2 or tokens.device != labels.device:
            return []
        rows, length = tokens.shape
        if length < 3 or labels.numel() not in (rows * length, rows * (length - 1)):
            return []
        labels, counts = (each.reshape(rows, -1)[:, : length - 2] for each in (labels, counts))
        is_ahead = ((labels == tokens[:, 2:]) | ~counts).all() & (counts.sum() >= FEWEST_TOKENS)
        return [is_ahead & ((labels != tokens[:, 1:-1]) & counts).any()]

    def conclude(self) -> None:
        for at, batches in self._batches.items():
            seen = counted(batches.seen, "batch")
            if batches.ahead and batches.ahead + batches.empty == batches.seen:
                evidence = f"in {seen}, each position was trained to give the token after next"
                self.log.fault("GL910", "twice", at, evidence)
            elif batches.seen:
                self.log.note("GL910", Weight.UNCLEAR, "its labels were not the tokens after next", at)
            if batches.empty and batches.empty == batches.seen:
                # Beside a loss that trains, it may be that of a task whose labels are rare.
                is_alone = not any(entry.nonzero for entry in self.ledger.entries)
                evidence = f"in the {seen} that were looked at, every label was {batches.ignored}"
                self.log.explained.update(self.ledger.entries if is_alone else ())
                self.log.fault("GL909", "empty", at, evidence, None if is_alone else Severity.NOTE)


def _note(batches: Batches, readings: Readings) -> None:
    if readings[0] is not None:
        batches.seen += 1
        batches.empty += not readings[0]
        batches.ahead += any(readings[1:])
