"""A write to a weight that DeepSpeed drops: inside a read-only gather, or beside its own master copy."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.trace.hooks import tree
from gradlint.trace.hooks.calls import tensors_in
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import is_deepspeeds
from gradlint.trace.records.meter import Readings, local_values, sample
from gradlint.trace.run import Run, Watcher

GATHERS = "deepspeed.runtime.zero.partition_parameters"
MOST_WRITES = 16  # that await a look
MOST_LOOKS = 8  # at gathers beyond the deep tier


class WeightWrite(NamedTuple):
    """A write to a weight, kept to see whether it lasts."""

    span: Span
    parameter: Any  # held only until the next backward pass
    partition: torch.Tensor | None  # under ZeRO-3, a sample of this rank's before the gather ends


class LostWriteWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._writes: list[WeightWrite] = []
        self._only_read: set[int] = set()  # the ids of the weights whose latest gather has no `modifier_rank`
        self._gathers: set[Span] = set()
        self._steps: dict[Span, set[int]] = defaultdict(set)  # the first few at which each line wrote
        self._lost: dict[Span, tuple[str, str]] = {}  # the message and the evidence

    def start(self) -> None:
        self.run.after_import(GATHERS, self._patch)

    def _patch(self, module: Any) -> None:
        self.run.after(module.GatheredParameters, "__init__", self._gathering)

    def _gathering(self, _: None, gather: Any, params: Any = None, *__: Any, **options: Any) -> None:
        if not (frame := self.run.frames.direct_caller()):
            return
        at, held = self.run.frames.span(frame), set(map(id, getattr(gather, "params", ())))
        self._only_read = (
            self._only_read | held if held and gather.src_rank is None else self._only_read - held
        )
        given = tensors_in([params])
        if given and options.get("enabled", True) and not held and all(each.shape == (0,) for each in given):
            self.log.fault("GL801", "gather", at, "nothing was gathered, and the tensors had the shape [0]")
        if at not in self._gathers and len(self._gathers) < MOST_LOOKS:
            self._gathers.add(at)
            self.run.look_now()

    def on_write(self, call: TorchCall) -> None:
        at, target = call.at, call.operands[0]
        if not (at and (self.run.arrivals.are_watched or self._gathers)) or len(self._writes) >= MOST_WRITES:
            return
        parameter: Any = (
            target.tensor if isinstance(target.tensor, Parameter) else self._holder(target.tag.alias)
        )
        if is_deepspeeds(parameter) and (id(parameter) in self._only_read or not hasattr(parameter, "ds_id")):
            self._writes.append(WeightWrite(at, parameter, sample(getattr(parameter, "ds_tensor", None))))
            if len(self._steps[at]) < 2:
                self._steps[at].add(self.run.steps)

    def _holder(self, entry: Any) -> Parameter | None:
        if not (entry and entry.is_parameter and (entry.is_managed or not self.run.arrivals.are_watched)):
            return None
        roots = self.run.models.roots() or self.run.models.all()
        held = (each for root in roots for each in tree.parameters(root))
        return next((each for each in held if self.ledger.entry(each) is entry), None)

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        while self._writes:
            at, parameter, before = self._writes.pop()
            if before is not None and (now := sample(parameter.ds_tensor)) is not None:
                self.run.meter.largest([now - before], partial(self._partition_read, at))
            elif copy := getattr(parameter, "_hp_mapping", None):
                own, master = local_values(copy.lp_fragment), local_values(copy.hp_fragment)
                if own is not None and master is not None and own.device == master.device:
                    self.run.meter.largest([own - master.to(own.dtype)], partial(self._master_read, at))

    def _partition_read(self, at: Span, readings: Readings) -> None:
        if readings[0] == 0:
            self._lost[at] = "gather", "after the gather, this rank's partition was as before the write"

    def _master_read(self, at: Span, readings: Readings) -> None:
        if readings[0]:
            self._lost[at] = (
                "step",
                f"the optimizer's copy was up to {readings[0]:.3g} away from what was written",
            )

    def conclude(self) -> None:
        """A mask or a clamp that follows every step does its work until the next."""
        self.before_backward([])
        self.run.meter.flush()
        for at, (message, evidence) in self._lost.items():
            if message == "gather" or (
                len(self._steps[at]) == 1 and self.run.steps > min(self._steps[at]) + 1
            ):
                self.log.fault("GL802", message, at, evidence)
            self.log.note("GL802", Weight.SYMPTOM, evidence, at)
