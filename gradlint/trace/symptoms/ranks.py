"""DDP and DeepSpeed engines that are bypassed or left waiting. Nothing here talks to another rank."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, tree
from gradlint.trace.hooks.calls import REDUCTIONS
from gradlint.trace.lines.frames import package_of
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, OptimizerRecord
from gradlint.trace.records.log import BACKWARD, named, part
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import OptimizerStep, Run, Watcher

WRAPPED = "the model is wrapped here"
UNFINISHED = "Expected to have finished reduction in the prior iteration"
PLAIN_BACKWARD = "Direct calls to tensor.backward() are not supported"
ABANDONED = re.compile(r"Connection (closed|reset) by peer|[Tt]imed out|timeout")


@dataclass(eq=False)
class DdpRecord:
    """What is known of one `DistributedDataParallel` wrapper."""

    span: Span
    reduced: set[LeafEntry]  # the parameters that were trainable when it was made
    ranks: int
    calls: int = 0  # with gradients on


class DistributedWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._wrappers: WeakTable[DistributedDataParallel, DdpRecord] = WeakTable()
        self._around: dict[LeafEntry, DdpRecord] = {}
        self._calls_seen: dict[tuple[OptimizerRecord, DdpRecord], int] = {}
        self._bypassed: dict[DdpRecord, list[Span]] = defaultdict(list)  # a call for each such step
        self._reduces_by_hand = self._has_engine = False

    def start(self) -> None:
        self.run.after(DistributedDataParallel, "__init__", self._wrapped)
        self.run.before(*internals.STARTS_DDP_FORWARD, self._called)

    def _wrapped(self, _: None, model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        entries = {
            self.ledger.enlist(parameter): parameter.requires_grad for parameter in tree.parameters(model)
        }
        wrapper = DdpRecord(self.run.here(), {e for e in entries if entries[e]}, model.process_group.size())
        self._wrappers[model] = wrapper
        self._around |= dict.fromkeys(entries, wrapper)

    def _called(self, model: DistributedDataParallel, *_: Any, **__: Any) -> None:
        if wrapper := self._wrappers.get(model):
            wrapper.calls += torch.is_grad_enabled()

    def on_call(self, call: TorchCall) -> None:
        if call.name.startswith(REDUCTIONS) and call.operands:
            self._reduces_by_hand |= (
                call.operands[0].tensor.numel() > 1 and not torch.is_inference_mode_enabled()
            )

    def on_step(self, step: OptimizerStep) -> None:
        if not (self._around and self.run.is_deep and step.record.pending):
            return
        fed = [e for e, gradient in zip(step.entries, step.gradients, strict=True) if gradient is not None]
        for wrapper in {self._around[entry] for entry in fed if entry in self._around}:
            if self._calls_seen.get((step.record, wrapper), 0) == wrapper.calls:
                self._bypassed[wrapper].append(self._call_into(wrapper))
            self._calls_seen[step.record, wrapper] = wrapper.calls

    def _call_into(self, wrapper: DdpRecord) -> Span:
        """The latest call of the largest part of the wrapped model."""
        sizes = {
            calls.latest: sum(self.ledger.entry(each) in wrapper.reduced for each in tree.parameters(module))
            for module, calls in reversed(self.run.models.calls.items())
            if not isinstance(module, DistributedDataParallel)
        }
        return max(sizes, key=sizes.__getitem__, default=wrapper.span)

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        if self.run.is_deep and "deepspeed" in sys.modules and not self.run.by_deepspeed:
            self._has_engine = self._has_engine or any(
                type(root).__module__.startswith("deepspeed.") for root in self.run.models.roots()
            )

    def on_error(self, error: BaseException, at: Span) -> None:
        text = str(error)
        if UNFINISHED in text:
            self._unused(at)
        elif PLAIN_BACKWARD in text:
            self.log.fault(
                "GL807", "engine", at, "DeepSpeed refused a backward pass that did not go through its engine"
            )
        elif ABANDONED.search(text) or not isinstance(error, Exception):
            frames = [frame for frame, _ in walk_tb(error.__traceback__) if package_of(frame) != "gradlint"]
            if str(frames[-1].f_globals.get("__name__")).startswith("torch.distributed"):
                # A peer that crashed looks the same, so only the ranks together can tell.
                evidence = f"this rank waited in `{frames[-1].f_code.co_name}` for ranks that never came"
                self.log.note("GL803", Weight.SYMPTOM, evidence, at, subject=frames[-1].f_code.co_name)

    def _unused(self, at: Span) -> None:
        idle = [e for e, wrapper in self._around.items() if e in wrapper.reduced and not e.reached]
        if not (idle := [entry for entry in idle if entry not in self.log.explained]):
            return
        evidence = f"DDP raised, because the last backward pass did not reach {named(idle)}"
        made_at = next((entry.born.span for entry in idle if entry.born), None)
        way = [(self._around[idle[0]].span, WRAPPED), (at, "so this raises")]
        self.log.explained.update(idle)
        if all(
            "pooler" in entry.name.split(".") and entry.layer and not entry.layer.is_own for entry in idle
        ):
            self.log.fault("GL806", "pooler", made_at or at, evidence, None, way, [made_at])
        else:
            self.log.fault("GL308", "ddp", made_at or at, evidence, Severity.ERROR, way, what=part(idle))

    def conclude(self) -> None:
        run = self.run
        if self._has_engine and not (run.trace.steps or run.by_deepspeed) and run.last_pass:
            passes = counted(run.trace.backward_passes, "backward pass")
            evidence = f"{passes} bypassed the engine, which never stepped"
            self.log.note("GL807", Weight.SYMPTOM, evidence, run.last_pass.span)
        if run.is_compiled or self._reduces_by_hand:
            return
        for wrapper, calls in self._bypassed.items():
            evidence = (
                f"{counted(len(calls), 'step')} applied gradients from a forward pass that DDP had not seen"
            )
            if wrapper.ranks > 1:
                way = [(wrapper.span, WRAPPED), (run.backward_at, BACKWARD)]
                self.log.fault("GL804", "bypassed", calls[0], evidence, None, way, [calls[0], wrapper.span])
            self.log.note("GL804", Weight.SYMPTOM, evidence, calls[0], wrapper.span)
        late: dict[Span, list[LeafEntry]] = defaultdict(list)
        for entry, wrapper in self._around.items():
            if entry.fed and entry.unfrozen and entry not in wrapper.reduced:
                late[entry.unfrozen.span].append(entry)
        for span, entries in late.items():
            wrapper = self._around[entries[0]]
            evidence = f"{named(entries)} were stepped, and DDP has no place for their gradients"
            if wrapper.ranks > 1:
                self.log.fault("GL805", "unfrozen", span, evidence, None, [(wrapper.span, WRAPPED)])
            self.log.note("GL805", Weight.SYMPTOM, evidence, span)
