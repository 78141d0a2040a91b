"""Keeps the ledger: who made, froze, loaded or changed each parameter, and which optimizer applied what."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, reduce
from itertools import takewhile
from operator import or_
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradlint.trace.hooks import internals, tree
from gradlint.trace.hooks.calls import tensors_in
from gradlint.trace.hooks.patches import patch
from gradlint.trace.lines.frames import is_inside, outwards
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.arrivals import as_applied
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, OptimizerRecord, grad_of
from gradlint.trace.records.meter import Readings, are_finite
from gradlint.trace.run import OptimizerStep, Run, Watcher

OVERWRITES = ("copy_", "__setitem__")
PASS_CALLS_ON = ("gradlint.", "torch.overrides", "torch.utils.")
MOST_CENSUSES = 2  # between two steps


class Bookkeeper(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._censuses = 0
        self._scale: torch.Tensor | None = None  # of the latest loss, until its gradients are unscaled
        self._counted_in: dict[BackwardRecord, int] = {}  # the window of the deep tier

    def start(self) -> None:
        run = self.run
        run.after(Parameter, "__new__", self._born)
        run.before(Parameter, "requires_grad_", self._set_trainable)
        self._watch_attributes()
        run.after(Module, "load_state_dict", self._loaded)
        run.after(Optimizer, "__init__", self._optimizer_made)
        run.before(LRScheduler, "__init__", self._scheduled)
        run.after(torch.amp.GradScaler, "scale", self._scaled)
        run.after(torch.amp.GradScaler, "unscale_", self._scale_removed)

    def _watch_attributes(self) -> None:
        """`run.before` would be slow for `zero_grad`, which sets an attribute of every parameter."""
        run, inner = self.run, Parameter.__setattr__

        def set_attribute(parameter: Parameter, name: str, value: Any) -> None:
            if name != "grad" and not torch.compiler.is_compiling():
                run.safely(self._set_attribute, parameter, name, value)
            inner(parameter, name, value)

        patch(run.cheap, Parameter, "__setattr__", set_attribute)

    def _born(self, parameter: torch.Tensor, *_: Any, **__: Any) -> None:
        self.ledger.note_birth(parameter, self.run.frames.origin())

    def _set_trainable(self, parameter: Parameter, requires_grad: bool = True) -> None:
        entry = self.ledger.entry(parameter)
        entry.trainable = bool(requires_grad)
        if requires_grad and not parameter.requires_grad:
            entry.unfrozen = self.run.frames.origin()
        elif not requires_grad and (parameter.requires_grad or not entry.frozen):
            entry.frozen = self.run.frames.origin()
        for observe in self.run.on_set_trainable:
            observe(entry, parameter.requires_grad)

    def _set_attribute(self, parameter: Parameter, name: str, value: Any) -> None:
        if name == "requires_grad":
            self._set_trainable(parameter, value)
        elif value is False and (at := self.run.frames.direct_caller()):
            self.ledger.enlist(parameter).flag = name, self.run.frames.span(at)
        elif name == "data" and isinstance(value, torch.Tensor):
            entry = self.ledger.entry(parameter)
            if value.dtype != parameter.dtype:
                entry.converted_at = self.run.frames.here()
            elif entry.frozen and entry.frozen.by_adapters and not self.run.by_deepspeed:
                origin = (
                    self.run.frames.origin()
                )  # merging takes away the adapters, which were all that trained
                entry.frozen = origin if origin and origin.freezes_all else entry.frozen
            elif self._is_users_write():
                self._written(entry, is_overwritten=True)

    def _is_users_write(self) -> bool:
        """Not `Module.to`, which also sets `.data`."""
        origin = self.run.frames.origin() if self.run.frames.direct_caller() else None
        return origin is not None and origin.by_user and internals.CONVERTS not in origin.calls

    def _loaded(self, result: Any, module: Module, state_dict: Any, *_: Any, **__: Any) -> None:
        missing = set(getattr(result, "missing_keys", ()))
        for name, parameter in tree.named_parameters(module):
            if name not in missing:
                for entry in self.ledger.parts(parameter):
                    self._written(entry, is_overwritten=True)

    def _written(self, entry: LeafEntry, is_overwritten: bool) -> None:
        entry.is_loaded |= is_overwritten
        entry.by_hand |= self.run.trace.backward_passes > 0

    def on_write(self, call: TorchCall) -> None:
        for tensor in tensors_in(call.args[:1]):
            tag = next((each.tag for each in call.operands if each.tensor is tensor), None)
            is_leaf = isinstance(tensor, Parameter)
            entry = self.ledger.entry(tensor) if is_leaf else tag and tag.alias
            # A step that has a closure, as under Lightning, is followed like any other code.
            if entry and not (entry.held and _is_inside_a_step()) and not _is_sharding():
                self._written(entry, call.name in OVERWRITES)

    def _optimizer_made(self, _: None, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        record = self.ledger.optimizer_record(optimizer, self.run.frames.origin())
        # A new phase of training gets the deep tier again.
        is_first_here = [each.span for each in self.ledger.optimizer_records].count(record.span) == 1
        self.run.wants_depth |= is_first_here and self.run.trace.steps > 0

    def _scheduled(self, scheduler: LRScheduler, optimizer: Any = None, *_: Any, **__: Any) -> None:
        if record := isinstance(optimizer, Optimizer) and self.ledger.optimizers.get(optimizer):
            record.scheduled_at = self.run.frames.here()

    def _scaled(self, _: object, scaler: object, *args: Any, **kwargs: Any) -> None:
        self._scale = internals.loss_scale(scaler)
        self.run.has_scaler |= self._scale is not None

    def _scale_removed(self, *_: Any, **__: Any) -> None:
        self._scale = None

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        self.run.by_deepspeed |= self.run.is_due_deep and is_inside("deepspeed")
        is_new = self._counted_in.get(done) != self.run.window
        if self.run.is_due_deep and is_new and self._censuses < MOST_CENSUSES:
            self._censuses, self._counted_in[done] = self._censuses + 1, self.run.window
            self.run.models.census()
        for optimizer, record in self.ledger.optimizers.items():
            if done.reached:
                is_fed = bool(done.reached & record.bits)
            else:
                held = (parameter for group in optimizer.param_groups for parameter in group["params"])
                is_fed = any(grad_of(parameter) is not None for parameter in held)
                is_fed = is_fed or self.run.arrivals.has_any(record.entries)
            if is_fed:
                record.pending[done] = record.pending.get(done, 0) + 1

    def on_step(self, step: OptimizerStep) -> None:
        self._censuses = 0
        if latest := self.run.last_pass:
            latest.next = latest.next or step.record
            is_new = (
                not step.record.steps and step.record not in latest.discarded
            )  # unknown until now, perhaps
            if is_new and (latest.reached is None or latest.reached & step.record.bits):
                step.record.pending.setdefault(latest, 1)
        step.record.is_scheduled = any("initial_lr" in group for group in step.optimizer.param_groups)
        if step.record.is_kept:
            for done in step.record.pending:
                done.applied.add(step.record)
        if self.run.has_replicas:
            reached = reduce(or_, (done.reached or 0 for done in step.record.pending), 0)
            step.on_measured.append(
                partial(self._count_late, step.entries, step.fed, not step.record.steps, reached)
            )
        else:
            self._count(step.entries, step.fed, not step.record.steps)
        step.on_measured.append(partial(note_gradients, step.entries))
        then = partial(
            self._hand_out, step.record, len(step.entries), step.checks_itself, step.is_late, step.on_measured
        )
        self.run.meter.largest([*step.gradients, *step.shards, step.scale, step.overflow], then)

    def _count(self, entries: list[LeafEntry], fed: list[bool], is_first: bool) -> None:
        for entry, is_fed in zip(entries, fed, strict=True):
            entry.steps += 1
            if is_fed:
                if entry.missed:
                    entry.pauses, entry.missed = entry.pauses + (entry.fed > 0 and entry.missed > 1), 0
                entry.fed += 1
            else:
                entry.pauses += entry.fed > 0 and is_first  # a new optimizer, so a new phase
                entry.missed += 1
                if entry.missed == 2 and entry.has_stopped:
                    self.run.call_deep_tier(self.run.steps)

    def _count_late(
        self, entries: list[LeafEntry], fed: list[bool], is_first: bool, reached: int, readings: Readings
    ) -> None:
        """`DataParallel` gives zeros in place of no gradient, so only the values or the graph tell."""

        def is_real(entry: LeafEntry, value: float | None) -> bool:
            return value != 0 or bool(entry.bit & reached) or (entry.reached and not entry.nonzero)

        rows = zip(entries, fed, readings, strict=True)
        self._count(entries, [is_fed and is_real(entry, value) for entry, is_fed, value in rows], is_first)

    def _hand_out(
        self,
        record: OptimizerRecord,
        size: int,
        checks_itself: bool,
        is_late: bool,
        listeners: list[Callable[[Readings], None]],
        readings: Readings,
    ) -> None:
        gradients, (*shards, scale, overflow) = readings[:size], readings[size:]
        if shards:
            gradients = as_applied(gradients, shards)
        if overflow or (checks_itself and not are_finite(gradients)):
            record.skips += 1
            self.run.trace.steps = max(each.updates for each in (record, *self.ledger.optimizer_records))
            return
        gradients = [None] * size if is_late and not any(gradients) else _unscaled(gradients, scale)
        for listener in listeners:
            listener(gradients)

    def _note_leftovers(self, entries: list[LeafEntry], readings: Readings) -> None:
        """Gradients that no step has applied. An overflow among them is the scaler's to deal with."""
        *gradients, scale = readings
        if not self.run.has_scaler or are_finite(gradients):
            note_gradients(entries, _unscaled(gradients, scale))

    def conclude(self) -> None:
        run = self.run
        if not run.models.listed:
            run.models.census()
        if not run.steps:
            alive = [each for root in run.models.roots() for each in tree.parameters(root)]
            entries = list(map(self.ledger.entry, alive))
            run.meter.largest([*map(grad_of, alive), self._scale], partial(self._note_leftovers, entries))
        run.meter.flush()


def _is_sharding() -> bool:
    """Whether DeepSpeed or FSDP is moving values about."""
    modules = (str(frame.f_globals.get("__name__")) for frame in outwards(sys._getframe()))
    caller = next((name for name in modules if not name.startswith(PASS_CALLS_ON)), "")
    return caller.startswith(("deepspeed.", "torch.distributed.fsdp."))


def _is_inside_a_step() -> bool:
    """Whether one of torch's optimizers is doing its own arithmetic, and not running a closure."""
    modules = (str(frame.f_globals.get("__name__")) for frame in outwards(sys._getframe()))
    callers = takewhile(lambda name: name.startswith(("gradlint.", "torch.")), modules)
    return any(name.startswith("torch.optim.") for name in callers)


def _unscaled(gradients: Readings, scale: float | None) -> Readings:
    return [each and each / scale for each in gradients] if scale else gradients


def note_gradients(entries: list[LeafEntry], readings: Readings) -> None:
    for entry, reading in zip(entries, readings, strict=True):
        if reading is not None:
            entry.gradient, entry.nonzero = reading, entry.nonzero or reading != 0
