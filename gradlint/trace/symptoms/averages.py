"""Weights that follow others as an average or a copy, and that the same optimizer also steps."""

from __future__ import annotations

from collections import defaultdict
from functools import reduce
from operator import or_

from torch import Tensor, strided
from torch.nn import Parameter

from gradlint.core.finding import Span
from gradlint.trace.hooks.calls import tensors_in
from gradlint.trace.provenance.tags import Operand, TorchCall
from gradlint.trace.records.ledger import LeafEntry, bits_of
from gradlint.trace.records.log import named, part
from gradlint.trace.run import Run, Watcher


class AverageWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._sources: dict[LeafEntry, int] = defaultdict(int)  # the leaves that each is overwritten from
        self._aliases: dict[int, LeafEntry] = {}  # by address; under `no_grad`, no tag tells these
        self._written_at: dict[LeafEntry, Span] = {}

    def on_write(self, call: TorchCall) -> None:
        if call.at and self.run.steps and len(call.operands) > 1:
            count = len(tensors_in(call.args[:1]))
            for entry in filter(None, map(self._entry, call.operands[:count])):
                self._sources[entry] |= reduce(or_, map(self._leaves, call.operands[count:]), 0)
                self._written_at[entry] = call.at

    def on_call(self, call: TorchCall) -> None:
        if call.name == "data=":
            self.on_write(call)
        elif call.name in ("data", "detach") and call.outputs and (entry := self._entry(call.operands[0])):
            self._aliases[_address(call.outputs[0])] = entry

    def before_backward(self, roots: list[Tensor]) -> None:
        self._aliases.clear()

    def _entry(self, operand: Operand) -> LeafEntry | None:
        tensor = operand.tensor
        if type(tensor) is Parameter:
            entry: LeafEntry | None = self.ledger.entry(tensor)
        else:
            entry = self._aliases.get(address) if self._aliases and (address := _address(tensor)) else None
        return entry if entry and entry.fed else None

    def _leaves(self, operand: Operand) -> int:
        entry = self._entry(operand)
        return entry.bit if entry else reduce(or_, (cut.upstream for cut in operand.tag.used), 0)

    def conclude(self) -> None:
        for record in self.ledger.optimizer_records if self._sources else ():
            leaders = record.bits & ~bits_of(self._sources)
            held = (each for each in record.entries if self._sources.get(each, 0) & leaders)
            if not (followers := [each for each in held if each.nonzero and each.layer]):
                continue
            sizes = {each.size for each in self.ledger.among(leaders & self._sources[followers[0]])}
            called_at = followers[0].layer and followers[0].layer.called_at
            is_known = any(each.code == "GL907" and each.finding for each in self.run.trace.observations)
            if called_at and followers[0].size in sizes and not is_known:
                evidence = f"{named(followers)} follow other weights, and were also stepped with a gradient"
                way = [
                    (self._written_at[followers[0]], "it follows the other weights here"),
                    (record.made_at, "the optimizer holds it"),
                ]
                self.log.fault("GL907", "average", called_at, evidence, None, way, what=part(followers))


def _address(tensor: Tensor) -> int:
    """0 for one that has no plain memory of its own."""
    is_plain = type(tensor) is Tensor and tensor.layout is strided and not tensor.is_nested
    return tensor.data_ptr() if is_plain else 0
