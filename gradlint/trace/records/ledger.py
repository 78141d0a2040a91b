"""What has happened to each parameter and each optimizer. The records outlive the objects."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter, itemgetter
from typing import NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradlint.core.finding import Span
from gradlint.core.observation import ParameterState, Status
from gradlint.trace.hooks import internals
from gradlint.trace.lines.frames import CallOrigin
from gradlint.trace.records.outline import ModelOutline
from gradlint.trace.records.weak import WeakTable

MOST_OPTIMIZERS = 8  # for one line, since an inner loop may make an optimizer at every step
MOST_PASSES = 256  # routing and dropped layers reach other leaves at every step
HISTORY = ("born", "trainable", "frozen", "unfrozen", "flag", "converted_at", "is_loaded", "wrapped")
IS_MANAGED, PARAMETERS = attrgetter("is_managed"), itemgetter("params")
grad_of = torch.Tensor.grad.__get__  # type: ignore[union-attr]  # unseen by the watch on `Parameter.grad`


class Layer(NamedTuple):
    """The module that holds a parameter."""

    path: str
    model: int  # the id of the outermost module
    is_own: bool  # the user's code put it together, not a library's
    is_loose: bool  # no module of the user's or of a library's is around it
    family: object  # the same for members of one list or dictionary of modules, such as experts
    is_training: bool
    was_called: bool
    called_at: Span | None  # the user's line that led to its latest call with gradients on


@dataclass(eq=False)
class LeafEntry:
    """What is known of one parameter, or of any other leaf of a graph."""

    kind: type
    is_parameter: bool
    born: CallOrigin | None = None
    bit: int = 0
    name: str = ""
    outline: ModelOutline | None = None  # in which it has that name
    position: int = 0  # among the parameters of the models
    size: int = 0
    layer: Layer | None = None
    trainable: bool = True
    is_managed: bool = False  # by DeepSpeed or FSDP, so its gradient is measured on arrival
    is_sharded: bool = False  # a zero on this rank says nothing of its whole gradient
    wrapped: CallOrigin | None = None  # where FSDP put it in the place of the parameter that was born
    members: list[LeafEntry] = field(default_factory=list)  # of FSDP 1's flat parameter
    frozen: CallOrigin | None = None
    unfrozen: CallOrigin | None = None
    flag: tuple[str, Span] | None = None  # another attribute that the user set to False, and where
    converted_at: Span | None = None  # to another dtype
    is_loaded: bool = False  # its first values were overwritten
    by_hand: bool = False  # something other than an optimizer changes it, as an average does
    grad_is_read: bool = False  # by the user's code
    reached: bool = False  # by a backward pass that was traced in depth
    held: bool = False  # by an optimizer
    steps: int = 0  # that an optimizer took with it
    fed: int = 0  # those of them at which it had a gradient
    missed: int = 0  # the steps since it last had one
    pauses: int = 0  # how often it got one again after that
    gradient: float | None = None
    nonzero: bool = False  # whether any of its gradients was
    has_faded: bool = False  # its gradient has become zero, and stayed so
    is_behind_a_gate: bool = False  # its gradient is zero until another weight has left zero
    is_compiled: bool = False  # a compiled graph computes with it
    is_stuck: bool = False  # no step changed it

    def fits(self, tensor: torch.Tensor) -> bool:
        """Whether it can be this tensor's. A lazy or a swapped parameter turns into a plain `Parameter`."""
        return self.is_parameter == isinstance(tensor, Parameter) and type(tensor) in (self.kind, Parameter)

    def inherit(self, old: LeafEntry) -> LeafEntry:
        """Take over where the other came from, but not how it has fared."""
        vars(self).update({name: getattr(old, name) for name in HISTORY})
        return self

    @property
    def born_at(self) -> Span | None:
        return self.born.span if self.born else None

    @property
    def is_adapter(self) -> bool:
        return bool(self.born and self.born.by_adapters)

    @property
    def has_gradient(self) -> bool:
        """Zeros count only if a graph led to it: they may be left over, or come from a flat function."""
        return self.reached or self.nonzero or (self.fed > 0 and self.gradient is None)

    @property
    def has_stopped(self) -> bool:
        return self.fed > 0 and self.missed >= 2 and not self.pauses

    @property
    def is_fresh(self) -> bool:
        """Whether the user's own code made it, with random values."""
        if self.born:
            return self.born.by_user and not (self.born.is_copy or self.is_loaded)
        return bool(self.layer and self.layer.is_own) and not self.is_loaded

    def state(self, has_trained: bool, has_optimizer: bool) -> ParameterState:
        if not self.trainable and (not self.fed or self.missed):
            status = Status.FROZEN
        elif not self.has_gradient or self.has_stopped:
            status = Status.UNREACHED if has_trained else Status.UNKNOWN
        elif self.gradient is not None and not math.isfinite(self.gradient):
            status = Status.NON_FINITE
        elif self.gradient == 0 and (self.has_faded or not (self.nonzero or self.is_sharded)):
            status = Status.UNKNOWN if self.is_behind_a_gate else Status.ZERO
        elif not (self.held or self.by_hand):
            status = Status.NOT_IN_OPTIMIZER if has_optimizer else Status.UNKNOWN
        elif self.is_stuck:
            status = Status.NOT_UPDATED
        else:
            status = Status.LEARNING if self.steps or self.by_hand else Status.UNKNOWN
        return ParameterState(self.name, self.trainable, self.has_gradient, status, self.size, self.gradient)


@dataclass(eq=False)
class BackwardRecord:
    """The backward passes of one line that reach the same leaves."""

    span: Span
    reached: int | None  # None beyond the deep tier
    retains: bool = False  # its graph
    next: OptimizerRecord | None = None  # the optimizer that steps right after it
    applied: set[OptimizerRecord] = field(
        default_factory=set
    )  # the optimizers that stepped with its gradients
    discarded: set[OptimizerRecord] = field(
        default_factory=set
    )  # those whose share was cleared before a step


@dataclass(eq=False)
class OptimizerRecord:
    """What is known of one optimizer: where it was made, what it holds, and the steps that it took."""

    made: CallOrigin | None
    is_kept: bool = True  # to be judged at the end
    groups: list[list[LeafEntry]] = field(default_factory=list)
    entries: list[LeafEntry] = field(default_factory=list)  # that it trains
    holds_copies: bool = False  # DeepSpeed's, which it is given and loses at every step
    scheduled_at: Span | None = None
    is_scheduled: bool = False
    stepped_at: Span | None = None
    steps: int = 0
    skips: int = 0  # of those, the ones that it is known to have skipped by itself
    last_pass: int = -1  # how many backward passes had run at its latest step
    pending: dict[BackwardRecord, int] = field(
        default_factory=dict
    )  # passes that await a step, and how often

    @property
    def updates(self) -> int:
        return self.steps - self.skips

    @property
    def is_managed(self) -> bool:
        return any(map(IS_MANAGED, self.entries))

    @property
    def bits(self) -> int:
        return bits_of(self.entries)

    @property
    def made_at(self) -> Span | None:
        return self.made.span if self.made else None

    @property
    def span(self) -> Span | None:
        return self.made_at or self.stepped_at


def bits_of(entries: Iterable[LeafEntry]) -> int:
    return sum({entry.bit for entry in entries})


def is_deepspeeds(parameter: object) -> bool:
    """Whether DeepSpeed manages it, and so keeps its gradient elsewhere and optimizes a copy."""
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Then its step only does plain arithmetic, and clears no gradient."""
    return type(optimizer).__module__.startswith("torch.optim.") and not internals.has_step_hooks(optimizer)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return list(chain.from_iterable(map(PARAMETERS, optimizer.param_groups)))


class Ledger:
    """The records of a run's parameters, optimizers and backward passes.

    Tensors are known by id, since a weak reference to one stands in the way of `swap_tensors`.

    A dead tensor's id goes to a new one, whose record must start afresh. A parameter's birth is seen, or else
    its class differs. Nothing marks the birth of a plain leaf, so those that an optimizer holds do get a weak
    reference. The others are inputs, new at each step: sharing records keeps their number down.
    """

    def __init__(self) -> None:
        self.entries: list[LeafEntry] = []  # those that have a bit, in its order
        self.optimizer_records: list[OptimizerRecord] = []
        self.passes: dict[tuple[Span, int | None], BackwardRecord] = {}
        self.optimizers: WeakTable[Optimizer, OptimizerRecord] = WeakTable()
        self.flattened: WeakTable[Module, dict[str, LeafEntry]] = WeakTable()  # by FSDP 1, with their names
        self._by_id: dict[int, LeafEntry] = {}
        self._spare: list[int] = []  # bits
        self._held_leaves: WeakTable[torch.Tensor, LeafEntry] = WeakTable()
        self._optimizers_at: Counter[Span | None] = Counter()

    def inherit(self, earlier: Ledger) -> None:
        for key, old in earlier._by_id.items():
            if old.is_parameter:
                self._by_id[key] = LeafEntry(old.kind, True).inherit(old)
        for optimizer, record in earlier.optimizers.items():
            self.optimizer_record(optimizer, record.made).scheduled_at = record.scheduled_at

    def note_birth(self, parameter: torch.Tensor, origin: CallOrigin | None) -> None:
        """This also forgets the dead parameter that had the same id."""
        self._by_id[id(parameter)] = LeafEntry(
            type(parameter), True, origin, trainable=parameter.requires_grad
        )

    def entry(self, tensor: torch.Tensor) -> LeafEntry:
        found = self._by_id.get(id(tensor)) or self._held_leaves.get(tensor)
        if found and found.is_parameter and type(tensor) is Parameter:
            return found
        if found is None or not found.fits(tensor):
            found = LeafEntry(type(tensor), isinstance(tensor, Parameter), trainable=tensor.requires_grad)
            if self._spare and type(tensor) is torch.Tensor and not found.is_parameter:
                found.bit = self._spare.pop()
                self.entries[found.bit.bit_length() - 1] = found
            self._by_id[id(tensor)] = found
        return found

    def forget_inputs(self) -> None:
        """Their bits are given out again, so that a long run needs no more than a short one."""
        for key, entry in list(self._by_id.items()):
            if not (entry.is_parameter or entry.held or entry.by_hand):
                del self._by_id[key]
                self._spare += [entry.bit] if entry.bit else []

    def let_go(self, tensor: torch.Tensor) -> None:
        """Drop the weak reference to it, if there is one, and keep its record."""
        if entry := self._held_leaves.get(tensor):
            self._by_id[id(tensor)] = entry
            self._held_leaves.discard(tensor)

    def let_all_go(self) -> None:
        for tensor, _ in self._held_leaves.items():
            self.let_go(tensor)

    def bit(self, tensor: torch.Tensor) -> int:
        return self.entry(tensor).bit or self.enlist(tensor).bit

    def enlist(self, tensor: torch.Tensor) -> LeafEntry:
        """The entry of a tensor that takes part in training."""
        return self.listed(self.entry(tensor))

    def listed(self, entry: LeafEntry) -> LeafEntry:
        if not entry.bit:
            entry.bit = 1 << len(self.entries)
            self.entries.append(entry)
        return entry

    def note_copy(self, copy: torch.Tensor, entry: LeafEntry) -> None:
        """A graph that leads to the copy trains the entry's parameter."""
        self._by_id[id(copy)] = entry

    def parts(self, tensor: torch.Tensor) -> list[LeafEntry]:
        """Its own entry, or those of the parameters that FSDP 1 has flattened into it."""
        entry = self.entry(tensor)
        if internals.is_flat(tensor) and not entry.members:
            for module, name, size, original in internals.flat_members(tensor):
                is_gone = original is None
                member = LeafEntry(Parameter, True) if original is None else self.entry(original)
                member.is_managed, member.size = True, size
                member.trainable = tensor.requires_grad if is_gone else member.trainable
                entry.members.append(self.listed(member))
                self.flattened[module] = (self.flattened.get(module) or {}) | {name: member}
        return entry.members or [entry]

    @property
    def trainees(self) -> int:
        """The leaves that may be meant to train: not an input that only requires grad."""
        return sum(entry.bit for entry in self.entries if entry.is_parameter or entry.held)

    def among(self, bits: int) -> list[LeafEntry]:
        digits = reversed(f"{bits:b}")
        return [entry for entry, digit in zip(self.entries, digits, strict=False) if digit == "1"]

    def pass_at(self, span: Span, reached: int | None) -> BackwardRecord:
        """An input that requires grad is a new leaf at each step, so it does not count."""
        key = span, reached and reached & self.trainees
        if key not in self.passes and len(self.passes) >= MOST_PASSES:
            key = next(
                (each for each in self.passes if each[0] == span and bool(each[1]) == bool(key[1])), key
            )
        if key not in self.passes:
            self.passes[key] = BackwardRecord(*key)
        return self.passes[key]

    def optimizer_record(self, optimizer: Optimizer, made: CallOrigin | None = None) -> OptimizerRecord:
        record = self.optimizers.get(optimizer)
        if record is None:
            record = self.optimizers[optimizer] = OptimizerRecord(made)
            self._optimizers_at[record.span] += 1
            record.is_kept = self._optimizers_at[record.span] <= (
                MOST_OPTIMIZERS if made else MOST_OPTIMIZERS**2
            )
            if record.is_kept:
                self.optimizer_records.append(record)
            self.take_stock(optimizer, record)
        return record

    def take_stock(self, optimizer: Optimizer, record: OptimizerRecord) -> None:
        known = self._by_id.get
        if record.holds_copies or record.groups == [
            list(map(known, map(id, group["params"]))) for group in optimizer.param_groups
        ]:
            return
        find = self.enlist if record.is_kept else self.entry
        record.groups = [list(map(find, group["params"])) for group in optimizer.param_groups]
        record.entries = []
        for tensor in parameters_of(optimizer):
            for entry in self.parts(tensor):
                record.entries.append(entry)
                entry.held = True
                if not entry.is_parameter:
                    self._held_leaves[tensor] = entry
                    self._by_id.pop(id(tensor), None)
