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
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import CLASS_LOSSES
from gradlint.trace.lines.frames import outwards, package_of
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.meter import Readings
from gradlint.trace.run import Run, Watcher

MOST_BATCHES = 32  # for one line
MOST_SEARCHES = 2
FEWEST_TOKENS = 8  # in a batch; fewer may match by chance


@dataclass
class Batches:
    """What one line's losses were given."""

    seen: int = 0
    empty: int = 0
    ahead: int = 0  # those whose labels were the tokens after next
    is_own: bool = False  # the loss is not that of a library's model
    searches: int = 0  # of the graph, for its tokens
    ignored: int = 0  # the label that does not count


class LabelWatcher(Watcher):
    calls = CLASS_LOSSES

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._batches: dict[Span, Batches] = defaultdict(Batches)

    def on_call(self, call: TorchCall) -> None:
        if not (call.outputs and call.outputs[0].requires_grad):
            return
        at, labels = self.run.timeline.latest, call.operands[1].tensor
        if not at or type(labels) is not torch.Tensor or labels.is_floating_point():
            return
        if (batches := self._batches[at]).seen < MOST_BATCHES and labels.numel():
            batches.ignored = call.kwargs.get("ignore_index", -100)
            counts = labels != batches.ignored
            tests = [counts.any(), *_against_inputs(self._tokens(call, batches), labels, counts)]
            self.run.meter.largest([each.float() for each in tests], partial(_note, batches))

    def _tokens(self, call: TorchCall, batches: Batches) -> object:
        """What a model of transformers' was given; or else what was embedded, if the loss shifts."""
        library = takewhile(lambda frame: not self.run.frames.is_user(frame), outwards(sys._getframe()))
        models = (each for each in library if package_of(each) == "transformers")
        forward = next((each for each in models if "input_ids" in each.f_code.co_varnames), None)
        if forward and (tokens := forward.f_locals.get("input_ids")) is not None:
            return tokens
        batches.is_own, logits = True, call.operands[0].tensor
        if batches.searches >= MOST_SEARCHES:
            return None
        batches.searches += 1
        is_sliced = graph.operation_of(graph.behind(graph.node_of(logits), graph.RESHAPES)) == "Slice"
        return _embedded(logits) if forward or is_sliced else None

    def conclude(self) -> None:
        for at, batches in self._batches.items():
            seen = counted(batches.seen, "batch")
            # Beside a loss for the next token, one's own may be meant to look further.
            is_sole = len(self._batches) == 1 and batches.ahead == batches.searches
            if batches.ahead and (
                is_sole if batches.is_own else batches.ahead + batches.empty == batches.seen
            ):
                ahead = counted(batches.ahead, "batch")
                evidence = f"in {ahead}, each position was trained to give the token after next"
                self.log.fault("GL910", "twice", at, evidence)
            elif batches.seen:
                self.log.note("GL910", Weight.UNCLEAR, "its labels were not the tokens after next", at)
            if batches.empty and batches.empty == batches.seen:
                # Beside a loss that trains, it may be that of a task whose labels are rare.
                is_alone = not any(entry.nonzero for entry in self.ledger.entries)
                evidence = f"in the {seen} that were looked at, every label was {batches.ignored}"
                self.log.explained.update(self.ledger.entries if is_alone else ())
                self.log.fault("GL909", "empty", at, evidence, None if is_alone else Severity.NOTE)


def _embedded(logits: torch.Tensor) -> torch.Tensor | None:
    """Positions are looked up too, so the table with a row for each class comes first."""
    lookups = [node for node in graph.walk([logits]) if graph.operation_of(node) == "Embedding"]
    lookups.sort(key=lambda node: not _has_rows(node, logits.shape[1:2]))
    given = (each for node in lookups for each in internals.saved_tensors(node).values() if each.dim() == 2)
    return next(given, None)


def _has_rows(lookup: graph.Node, rows: torch.Size) -> bool:
    return any(tuple(internals.results_of(each)[0].shape[:1]) == rows for each in graph.inputs_of(lookup))


def _against_inputs(tokens: object, labels: torch.Tensor, counts: torch.Tensor) -> list[torch.Tensor]:
    """Whether the labels are the tokens after next, and not the next ones."""
    if type(tokens) is not torch.Tensor or tokens.dim() != 2 or tokens.device != labels.device:
        return []
    rows, length = tokens.shape
    if length < 3 or labels.numel() not in (rows * length, rows * (length - 1)):
        return []
    labels, counts = (each.reshape(rows, -1)[:, : length - 2] for each in (labels, counts))
    is_ahead = ((labels == tokens[:, 2:]) | ~counts).all() & (counts.sum() >= FEWEST_TOKENS)
    return [is_ahead & ((labels != tokens[:, 1:-1]) & counts).any()]


def _note(batches: Batches, readings: Readings) -> None:
    if readings[0] is not None:
        batches.seen += 1
        batches.empty += not readings[0]
        batches.ahead += any(readings[1:])
