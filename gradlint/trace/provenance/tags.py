"""What the deep tier knows about a tensor: the cuts that it comes from, and the terms that it sums."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradlint.core.events import CutKind
from gradlint.core.finding import Span
from gradlint.trace.records.ledger import LeafEntry

GRAD_OFF = (CutKind.NO_GRAD, CutKind.INFERENCE_CALL, CutKind.GENERATE)


@dataclass(eq=False)
class TracedCut:
    """A line at which values lose their graph. It is never a fault alone: it only explains a symptom."""

    kind: CutKind
    span: Span
    by_user: bool  # not deep inside a library, whose authors mean their cuts
    switch: Span | None = None  # where gradients were turned off
    upstream: int = 0  # the leaves behind it
    escaped: bool = False  # its values went to Python or NumPy, where the trail ends
    feeds: bool = False  # a trainable layer took its values as input; a teacher's go only to the loss
    is_constant: bool = False  # a scalar from it was added to something that has a graph
    work: int = 0  # how often it ran, or more than a scalar of its values was computed on


Cuts = frozenset[TracedCut]
NO_CUTS: Cuts = frozenset()


class Term(NamedTuple):
    """A summand on the way to the loss."""

    span: Span
    leaves: int  # none if it is dead
    cuts: Cuts  # why it is dead, or else all that it comes from
    proven: bool = False  # it is dead, and no usual idiom explains that
    witness: float | None = None  # see TensorTag
    side: tuple[int, int] | None = None  # a dead tensor's place among those added, and their number


@dataclass
class LossRecord:
    """What the deep tier saw of the losses of one line's backward passes."""

    terms: tuple[Term, ...] = ()
    live: dict[Span, tuple[int, int]] = field(default_factory=dict)  # how many terms, and their leaves
    cuts: set[TracedCut] = field(default_factory=set)  # all that flow into it
    floats: set[TracedCut] = field(default_factory=set)
    witnesses: dict[Span, set[float]] = field(default_factory=lambda: defaultdict(set))  # by term
    forced_at: Span | None = None  # `requires_grad` was set on it, or on a value just before it
    step: int = 0  # of its latest pass
    since: dict[tuple[Span, Cuts], str] = field(default_factory=dict)  # when each dead term was first seen
    blamed: dict[Term, Span] = field(default_factory=dict)  # the cuts of its dead terms
    last_seen: dict[Term, tuple[int, int]] = field(default_factory=dict)  # its sum's runs, and its cuts' work
    constants: set[Term] = field(default_factory=set)  # dead terms that were made once, and added again


class TensorTag(NamedTuple):
    """What the deep tier knows about one tensor."""

    nearest: Cuts = NO_CUTS  # why it has no graph
    used: Cuts = NO_CUTS  # all the cuts that anything in it comes from
    floats: Cuts = NO_CUTS  # of `generate`, only its scores and states count here, not its tokens
    terms: tuple[Term, ...] = ()
    hollow: bool = False  # it requires grad, and leads back to nothing
    stems: frozenset[int] = frozenset()  # the nodes just before its nearest cuts
    is_surrogate: bool = False  # a straight-through sum, whose constants are meant
    # Its trail led through Python or NumPy, and so is a guess. This number came back; a constant would not
    # change from step to step.
    witness: float | None = None
    alias: LeafEntry | None = None  # the leaf whose memory it shares


UNTAGGED = TensorTag()


class Operand(NamedTuple):
    """A call's input as it was before the call, which may change it in place."""

    tensor: torch.Tensor
    tag: TensorTag
    alive: bool
    node: Any = None  # only noted for a call that writes


class TorchCall(NamedTuple):
    """A torch call that has returned or raised."""

    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    operands: list[Operand]
    result: Any
    outputs: list[torch.Tensor]
    at: Span | None  # the user's line, unless a library or a layer made the call
    raised: bool


def union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    return NO_CUTS.union(*sets)
