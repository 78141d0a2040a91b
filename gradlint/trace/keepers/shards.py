"""Ties what DeepSpeed and FSDP compute and step with to the parameters that the user made.

| library | the graph leads to | the optimizer holds |
|---|---|---|
| DeepSpeed | the parameter | flat copies |
| FSDP 1 | a view of a flat parameter | that, or with `use_orig_params` this rank's slices |
| FSDP 2 | a gathered copy | this rank's shard |
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Parameter
from torch.optim import Optimizer
from torch.utils.hooks import unserializable_hook

from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.records.ledger import LeafEntry
from gradlint.trace.run import Run, Watcher

DEEPSPEED = "deepspeed.runtime.engine"
OPTIMIZED = ("bit16_groups", "fp16_groups", "bf16_groups")  # where its optimizers list the model's parameters


class ShardKeeper(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._hooked: dict[LeafEntry, int] = {}  # the id of the tensor that has each one's hook
        self._watched = object()  # a key of a node's metadata, where another tracer may have its own

    def start(self) -> None:
        self.run.after_import(DEEPSPEED, self._patch_deepspeed)
        self.run.after_import(internals.FSDP1, self._patch_fsdp1)
        self.run.after_import(internals.FSDP2, self._patch_fsdp2)

    def _watch(self, parameter: torch.Tensor, entry: LeafEntry) -> None:
        @unserializable_hook
        def hook(gradient: torch.Tensor | None) -> None:
            self._arrived([entry], [gradient])

        entry.is_managed = self.run.arrivals.are_watched = True
        if parameter.requires_grad and self._hooked.get(entry) != id(parameter):
            self._hooked[entry] = id(parameter)
            self.run.cheap.callback(parameter.register_hook(hook).remove)

    def _arrived(self, entries: list[LeafEntry | None], gradients: Sequence[torch.Tensor | None]) -> None:
        if not is_compiling() and self.run.in_backward:
            self.run.safely(self.run.arrivals.note, entries, gradients)

    def _replace(self, original: torch.Tensor, entry: LeafEntry) -> None:
        if (old := self.ledger.entry(original)) is not entry:
            entry.inherit(old).wrapped = self.run.frames.origin()

    # DeepSpeed

    def _patch_deepspeed(self, module: Any) -> None:
        self.run.after(module.DeepSpeedEngine, "__init__", lambda _, engine, *__, **___: self._adopt(engine))
        self.run.before(module.DeepSpeedEngine, "backward", self._adopt)  # it may be older than the trace

    def _adopt(self, engine: Any, *_: Any, **__: Any) -> None:
        held = getattr(engine.optimizer, "__dict__", {})
        groups = next((held[name] for name in OPTIMIZED if name in held), None)
        if groups is None or not isinstance(optimizer := held.get("optimizer"), Optimizer):
            return  # the optimizer holds the parameters themselves
        scale = getattr(engine.optimizer, "loss_scale", 1)
        self.run.arrivals.scale = None if scale == 1 else torch.as_tensor(scale, dtype=torch.float32)
        if (record := self.ledger.optimizer_record(optimizer)).holds_copies:
            return
        for entry in record.entries:
            entry.held = False  # it leaves out for good those that are frozen now
        parameters = [parameter for group in groups for parameter in group]
        record.holds_copies, record.entries = True, list(map(self.ledger.enlist, parameters))
        for parameter, entry in zip(parameters, record.entries, strict=True):
            entry.held = True
            self._watch(parameter, entry)

    # FSDP 1

    def _patch_fsdp1(self, module: Any) -> None:
        self.run.after(module.FlatParamHandle, "__init__", self._flattened)
        self.run.after(module.FlatParamHandle, internals.VIEWS_FLAT, self._viewed)

    def _flattened(self, _: None, handle: Any, params: Sequence[torch.Tensor], *__: Any, **___: Any) -> None:
        for original, entry in zip(params, self.ledger.parts(handle.flat_param), strict=False):
            self._replace(original, entry)

    def _viewed(self, _: None, handle: Any, *__: Any, **___: Any) -> None:
        """One operation splits the flat parameter, and gets the gradient of each view that was used."""
        flat, split, self.run.arrivals.are_watched = handle.flat_param, None, True
        by_output: dict[int, LeafEntry] = {}
        for entry, member in zip(self.ledger.parts(flat), internals.flat_members(flat), strict=True):
            entry.trainable = (flat if member.original is None else member.original).requires_grad
            view = getattr(member.module, member.name, None)
            if type(view) is torch.Tensor and (node := graph.node_of(view)):
                self.run.provenance.reach.stand_in(node, entry.bit if entry.trainable else 0)
                split, output = node.next_functions[0]
                if entry.trainable:
                    by_output[output] = entry
        if split and self._watched not in split.metadata:
            split.metadata[self._watched] = True
            entries = list(map(by_output.get, range(len(internals.results_of(split)))))
            split.register_prehook(partial(self._arrived, entries))

    # FSDP 2

    def _patch_fsdp2(self, module: Any) -> None:
        self.run.after(module.FSDPParam, "__init__", self._sharded)
        self.run.after(module.FSDPParam, internals.GATHERS_SHARD, self._gathered)
        for name in ("full_tensor", "to_local"):
            self.run.after(module.DTensor, name, self._unwrapped)

    def _unwrapped(self, plain: torch.Tensor, sharded: torch.Tensor, *_: Any, **__: Any) -> None:
        """No mode sees this, and a cut before it must not be forgotten."""
        if tag := self.run.provenance.tags.get(sharded):
            self.run.provenance.tags[plain] = tag._replace(alias=None)

    def _sharded(self, _: None, handle: Any, param: Parameter, *__: Any, **___: Any) -> None:
        self._replace(param, self.ledger.entry(handle.sharded_param))

    def _gathered(self, _: None, handle: Any) -> None:
        copy, entry = internals.gathered_copy(handle), self.ledger.enlist(handle.sharded_param)
        self.ledger.note_copy(copy, entry)
        self._watch(copy, entry)
