"""Which cuts a tensor comes from. A cut alone is never a fault: it only explains a symptom."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.core.finding import Span
from gradlint.trace.frames import Frames, outwards, package_of
from gradlint.trace.intercept import tensors_in


@dataclass(eq=False)
class Cut:
    kind: CutKind | None  # None for an operation with no derivative, such as argmax
    span: Span
    upstream: set[int] = field(default_factory=set)  # ids of the trainable parameters that it used
    escaped: bool = False  # its values went to Python or NumPy, where the trail ends


class Term(NamedTuple):
    """A constant that is added on the way to the loss."""

    cut: Cut
    span: Span
    proven: bool  # it is a scalar, and its trail from the cut is unbroken


class Tag(NamedTuple):
    nearest: frozenset[Cut] = frozenset()  # why it has no graph
    used: frozenset[Cut] = frozenset()  # the `generate` calls that anything in it comes from
    floats: frozenset[Cut] = frozenset()  # those of them whose scores or states it uses, not just tokens
    terms: frozenset[Term] = frozenset()
    hollow: bool = False  # it requires grad only because that was forced on a finished loss


UNTAGGED = Tag()


class Operand(NamedTuple):
    """A call's input as it was before the call, which may change it in place."""

    tensor: torch.Tensor
    tag: Tag
    alive: bool


class Provenance:
    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.cuts: dict[tuple[CutKind | None, Span], Cut] = {}
        # An attribute would leak into checkpoints, and a weakref's callback can swallow Ctrl-C.
        self._tags: dict[int, tuple[weakref.ref[torch.Tensor], Tag]] = {}
        self._prune_at = 4096
        self._region: Cut | None = None
        self._region_is_known = False

    def tag(self, tensor: torch.Tensor) -> Tag:
        entry = self._tags.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else UNTAGGED

    def forget(self, *tensors: torch.Tensor) -> None:
        for tensor in tensors:
            self._tags.pop(id(tensor), None)

    def clear(self) -> None:
        self._tags.clear()

    def grad_mode_changed(self) -> None:
        self._region_is_known = False

    def operands(self, tensors: list[torch.Tensor]) -> list[Operand]:
        tags = map(self.tag, tensors)
        return [
            Operand(t, tag, t.requires_grad and not tag.hollow) for t, tag in zip(tensors, tags, strict=True)
        ]

    def record(self, name: str, operands: list[Operand], result: Any) -> None:
        effect = facts.of_operation(name)
        if effect == "convert":  # its other arguments give only a type or a shape
            operands = operands[:1]
        changes_first = name in ("__setitem__", "requires_grad=")
        outputs = [operands[0].tensor] if changes_first else tensors_in([result])
        is_alive = any(operand.alive for operand in operands)
        if torch.is_grad_enabled():
            self._region_is_known = False
            if effect != "detach" and all(operand.tag is UNTAGGED for operand in operands):
                stays_attached = not is_alive or not outputs or outputs[0].requires_grad
                if stays_attached and effect not in facts.SUMS:
                    return
        elif (region := self._no_grad_region(is_alive)) and (is_alive or region.kind is CutKind.GENERATE):
            region.upstream.update(id(each.tensor) for each in operands if each.alive)
            self._start(region, outputs)
            return
        if not outputs and effect == "detach":
            for cut in (cut for operand in operands for cut in operand.tag.nearest):
                cut.escaped = True
        for output in outputs:
            self._set(output, self._derived(name, effect, operands, output))

    def _derived(self, name: str, effect: str, operands: list[Operand], output: torch.Tensor) -> Tag:
        tags = [operand.tag for operand in operands]
        used = frozenset[Cut]().union(*(tag.used for tag in tags))
        floats = (
            frozenset[Cut]().union(*(tag.floats for tag in tags))
            if output.is_floating_point()
            else frozenset()
        )
        alive = [operand for operand in operands if operand.alive]
        if not alive:
            nearest = frozenset[Cut]().union(*(tag.nearest for tag in tags))
            if not output.requires_grad:
                return Tag(nearest, used, floats)
            # A forced scalar is a loss made to look alive; anything larger is an input to differentiate by.
            is_hollow = bool(nearest) and (output.numel() == 1 or any(tag.hollow for tag in tags))
            return Tag(nearest if is_hollow else frozenset(), used, floats, hollow=is_hollow)
        if not torch.is_grad_enabled():  # a custom Function's forward: its output gets a graph afterwards
            return Tag(used=used, floats=floats)
        if effect == "detach" or not output.requires_grad:
            cut = self._cut(CutKind.DETACH if effect == "detach" else None, self.frames.here())
            return Tag(
                frozenset([cut] if cut else []),
                used,
                floats,
                hollow=output.requires_grad and output.numel() == 1,
            )
        terms: frozenset[Term] = frozenset()
        divides_by_it = "div" in name and not operands[0].alive
        if effect in facts.LINEAR and not (effect == "scale" and len(alive) > 1) and not divides_by_it:
            terms = terms.union(*(operand.tag.terms for operand in alive))
        if effect in facts.SUMS:
            floats = frozenset[Cut]().union(*(operand.tag.floats for operand in alive))
            terms = terms.union(self._new_terms(effect, operands, floats, output))
        return Tag(frozenset(), used, floats, terms)

    def _new_terms(
        self, effect: str, operands: list[Operand], fed: frozenset[Cut], output: torch.Tensor
    ) -> list[Term]:
        dead = [operand for operand in operands if not operand.alive]
        is_scalar = output.numel() == 1 or (
            effect == "stack" and all(o.tensor.numel() == 1 for o in operands)
        )
        # A constant made of what also feeds the live side belongs to it, as a teacher's entropy does.
        causes = {
            (cut, is_scalar)
            for operand in dead
            for cut in operand.tag.nearest
            if cut.kind is CutKind.GENERATE and not (cut in operand.tag.floats and cut in fed)
        }
        if not causes and is_scalar and (dead or len(operands) == 1):
            causes = {(cut, False) for cut in self.generations() if cut.escaped}
        span = self.frames.here() if causes else None
        return [Term(cut, span, proven) for cut, proven in causes] if span else []

    def generations(self) -> list[Cut]:
        return [cut for cut in self.cuts.values() if cut.kind is CutKind.GENERATE]

    def _no_grad_region(self, is_needed: bool) -> Cut | None:
        """The cut that stands for the present stretch with gradients off."""
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            return None  # inside a custom Function's forward
        if not self._region_is_known:
            self._region, self._region_is_known = self._generation(), True
        return self._region or (self._cut(CutKind.NO_GRAD, self.frames.here()) if is_needed else None)

    def _generation(self) -> Cut | None:
        """The user's call of a library's `generate`, if one is running."""
        is_inside, found = False, None
        for frame in outwards(sys._getframe(1)):
            if self.frames.is_user(frame):
                is_inside, found = False, frame if is_inside else found
            elif (fact := facts.for_method(frame.f_code.co_name)) and fact.effect == "generate":
                is_inside = is_inside or package_of(frame) == fact.library
        return self._cut(CutKind.GENERATE, self.frames.span(found)) if found else None

    def _cut(self, kind: CutKind | None, span: Span | None) -> Cut | None:
        if span and (kind, span) not in self.cuts:
            self.cuts[kind, span] = Cut(kind, span)
        return self.cuts[kind, span] if span else None

    def _start(self, region: Cut, outputs: Sequence[torch.Tensor]) -> None:
        only = frozenset([region])
        generated = only if region.kind is CutKind.GENERATE else frozenset()
        for output in outputs:
            self._set(output, Tag(only, generated, generated if output.is_floating_point() else frozenset()))

    def _set(self, tensor: torch.Tensor, tag: Tag) -> None:
        if tag == UNTAGGED or isinstance(tensor, torch.nn.Parameter):
            self._tags.pop(id(tensor), None)
            return
        if len(self._tags) > self._prune_at:
            self._tags = {key: entry for key, entry in self._tags.items() if entry[0]() is not None}
            self._prune_at = 4096 + 2 * len(self._tags)
        self._tags[id(tensor)] = weakref.ref(tensor), tag
