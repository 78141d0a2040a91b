"""Uses of a weight that ZeRO-3 or FSDP holds in parts. Only attributes are read, so no collective starts."""

from __future__ import annotations

import re
import sys
from itertools import islice
from typing import Any, NamedTuple

import torch

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted, listed
from gradlint.trace.hooks import internals, tree
from gradlint.trace.lines import frames
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import LeafEntry
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import Run, Watcher

# These are not uses of its values, or not yet: only the linter can tell what becomes of the result.
HARMLESS_ALONE = facts.words("convert") - {"clone"} | {"data", "detach", "__repr__", "__format__"}
NOT_USES = frozenset({"grad", "requires_grad_"})
OWN_FRAMES = ("gradlint", "torch")
OWN_SAVES = {
    name for fact in facts.with_effect("save") if "own-weights" in fact.traits for name in fact.methods
}
MISMATCH = re.compile(r"size mismatch for (\S+): .* the shape in current model is torch\.Size\(\[0\]\)")


class PartitionedView(NamedTuple):
    """A view of a weight that ZeRO-3 holds partitioned."""

    parameter: int  # its id
    shape: list[int]  # when it is whole


class RefusedShard(NamedTuple):
    """A weight of FSDP's, in the latest call that raised."""

    entry: LeafEntry
    at: Span
    caller: Span | None = None


class PartitionWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.models, self.frames = run.models, run.frames
        self.watched = [span for finding in run.flagged("GL801") for span in finding.spans]
        run.follows_weights = bool(self.watched)
        self._views: WeakTable[torch.Tensor, PartitionedView] = WeakTable()  # such as `weight.data`
        self._reported: dict[object, Span] = {}
        self._refused: RefusedShard | None = None

    def start(self) -> None:
        self.run.before(torch.nn.Module, "state_dict", self._collecting)

    def _collecting(self, module: torch.nn.Module, *args: Any, destination: Any = None, **_: Any) -> None:
        """Models are saved long after the deep tier has ended."""
        if args or destination is not None or "deepspeed" not in sys.modules:
            return
        empty = [name for name, each in tree.named_parameters(module) if self._placeholder(each)]
        origin = self.frames.origin() if empty else None
        if origin and "deepspeed" not in origin.libraries:
            evidence = f"{counted(len(empty), 'weight')} ({listed(empty)}) were collected with shape [0]"
            if origin.calls & OWN_SAVES and origin.calls.isdisjoint(
                facts.words("save", without="any-value") - OWN_SAVES
            ):
                self.log.fault("GL801", "save", origin.span, evidence)
            self.log.note("GL801", Weight.SYMPTOM, evidence, origin.span)

    def on_error(self, error: BaseException, at: Span) -> None:
        if self._refused and self._refused.at == at and isinstance(error, RuntimeError):
            self.run.models.census()
            weight = f"`{name}`" if (name := self._refused.entry.name) else "the weight"
            evidence = f"{weight} was only this rank's shard, and torch raised"
            self.log.fault("GL801", "fsdp", at, evidence, None, [(self._refused.caller, "called from here")])
        if "deepspeed" in sys.modules and (names := MISMATCH.findall(str(error))):
            evidence = (
                f"{counted(len(names), 'weight')} ({listed(names)}) had shape [0] when the values were loaded"
            )
            self.log.fault("GL801", "load", at, evidence)

    def on_call(self, call: TorchCall) -> None:
        if call.raised:
            self._refused = self._refusal([each.tensor for each in call.operands])
        if "deepspeed" in sys.modules or self.watched:
            self._note(call.name, [operand.tensor for operand in call.operands], call.result, call.raised)

    def _refusal(self, tensors: list[torch.Tensor]) -> RefusedShard | None:
        users = filter(self.frames.is_user, frames.outwards(sys._getframe()))
        lines = [self.frames.span(each) for each in islice(users, 2)]
        entry = None if (shard := _shard_among(tensors)) is None else self.ledger.entry(shard)
        if not (lines and entry and (entry.wrapped or entry.is_managed)):
            return None
        return RefusedShard(entry, *lines)

    def _note(self, name: str, tensors: list[torch.Tensor], result: object, raised: bool) -> None:
        parameters = [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]
        if not (parameters or self._views):
            return
        empty = next(filter(None, map(self._placeholder, tensors)), None)
        if not (parameters or empty):
            return
        if (empty is None and not self.watched) or name in NOT_USES or name.endswith("="):
            return
        is_direct, is_call = True, False
        for frame in frames.outwards(sys._getframe(1)):
            if self.frames.is_user(frame):
                break
            module = str(frame.f_globals.get("__name__"))
            if frames.package_of(frame) not in OWN_FRAMES and not raised:
                return  # DeepSpeed, or a library that knows about it
            is_call = is_call or frame.f_code.co_name == frames.MODULE_CALL
            is_direct = is_direct and not module.startswith(
                ("torch.nn.modules", "torch.nn.utils", "torch.optim")
            )
        else:
            return
        span = self.frames.span(frame)
        if empty is None:
            if any(span.shares_a_row(place) for place in self.watched):
                if hasattr(parameters[0], "ds_id"):
                    self.log.note("GL801", Weight.HARMLESS, "under ZeRO-3, the weight was whole here", span)
                else:
                    self.log.note(
                        "GL801", Weight.UNCLEAR, "ZeRO-3 did not hold this weight in this run", span
                    )
            return
        is_size = facts.of_operation(name) == "size"
        if (is_size and frames.mentions(frame, facts.words("partition-metadata"))) or not (
            is_direct or raised
        ):
            return
        is_fault = raised or name not in HARMLESS_ALONE
        if not is_fault and isinstance(result, torch.Tensor) and not isinstance(result, torch.nn.Parameter):
            self._views[result], self.run.follows_weights = empty, True
        if (span, is_fault) in self._reported:
            return
        self._reported[span, is_fault] = span
        named = (path for path, each in self.models.around(empty.parameter) if id(each) == empty.parameter)
        evidence = f"`{next(named, 'the weight')}` was partitioned, with shape [0] in place of {empty.shape}"
        if not is_fault:
            self.log.note("GL801", Weight.SYMPTOM, evidence, span)
        # One function's uses of one weight are one fault.
        elif self._reported.setdefault((frame.f_code, empty.parameter), span) == span:
            self.log.fault("GL801", "call" if is_call else "size" if is_size else "compute", span, evidence)
        else:
            self.log.note("GL801", Weight.SYMPTOM, evidence, span)

    def _placeholder(self, tensor: Any) -> PartitionedView | None:
        if hasattr(tensor, "ds_status") and tensor.ds_status.name == "NOT_AVAILABLE":
            return PartitionedView(id(tensor), list(tensor.ds_shape))
        return self._views.get(tensor)


def _shard_among(tensors: list[torch.Tensor]) -> torch.Tensor | None:
    """A weight as FSDP keeps it between its forward passes, beside a whole tensor."""
    weights = [each for each in tensors if isinstance(each, torch.nn.Parameter)]
    if not weights or not any(type(each) is torch.Tensor for each in tensors):
        return None
    is_flat = all(internals.is_flattened(each) and each.dim() == 1 for each in weights)
    is_split = all(internals.local_shard(each) is not None for each in weights)
    return weights[0] if is_flat or is_split else None
