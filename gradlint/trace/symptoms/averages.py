"""Weights that follow others as an average or a copy, and that the same optimizer also steps."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import reduce
from operator import or_

from torch import Tensor, strided
from torch.nn import Parameter

from gradlint.core.finding import Span
from gradlint.trace.hooks.calls import tensors_in
from gradlint.trace.provenance.tags import Operand, TorchCall
from gradlint.trace.records.ledger import LeafEntry, OptimizerRecord, bits_of
from gradlint.trace.records.log import named, part
from gradlint.trace.run import Run, Watcher


class AverageWatcher(Watcher):
    calls = ("data=", "data", "detach")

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
        elif call.outputs and (entry := self._entry(call.operands[0])):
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
        if not any(each.code == "GL907" and each.finding for each in self.run.trace.observations):
            for record in self.ledger.optimizer_records:
                stepped = [each for each in record.entries if each.nonzero and each.layer]
                if not self._judge_followers(record, stepped):
                    self._judge_copies(record, stepped)

    def _judge_followers(self, record: OptimizerRecord, stepped: list[LeafEntry]) -> bool:
        leaders = record.bits & ~bits_of(self._sources)
        if not (followers := [each for each in stepped if self._sources.get(each, 0) & leaders]):
            return False
        first = followers[0]
        if is_alike := any(
            each.size == first.size for each in self.ledger.among(leaders & self._sources[first])
        ):
            self._report(
                record, followers, "follow other weights", (self._written_at[first], "it follows them here")
            )
        return is_alike

    def _judge_copies(self, record: OptimizerRecord, stepped: list[LeafEntry]) -> None:
        """A copy in eval mode, beside its like in train mode, is there for reference."""
        copies = [each for each in stepped if each.born and each.born.is_copy and not _trains(each)]
        sizes = Counter(each.size for each in stepped if _trains(each))
        if len({each.born_at for each in copies}) == 1 and Counter(each.size for each in copies) <= sizes:
            self._report(record, copies, "are a copy in eval mode", (copies[0].born_at, "it is copied here"))

    def _report(
        self, record: OptimizerRecord, entries: list[LeafEntry], why: str, step: tuple[Span | None, str]
    ) -> None:
        if at := entries[0].layer and entries[0].layer.called_at:
            evidence = f"{named(entries)} {why}, and were stepped with a gradient"
            way = [step, (record.made_at, "the optimizer holds it")]
            self.log.fault("GL907", "average", at, evidence, None, way, what=part(entries))


def _trains(entry: LeafEntry) -> bool:
    return bool(entry.layer and entry.layer.is_training)


def _address(tensor: Tensor) -> int:
    """0 for one that has no plain memory of its own."""
    is_plain = type(tensor) is Tensor and tensor.layout is strided and not tensor.is_nested
    return tensor.data_ptr() if is_plain else 0
