"""Which cuts each tensor comes from, carried through torch's calls in the deep tier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import Parameter

from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import DIFFERENTIATE, has_zero, tensors_in
from gradlint.trace.lines.frames import MODULE_CALL, Frames
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.escapes import EscapeTracker
from gradlint.trace.provenance.sums import SumTracker, merged
from gradlint.trace.provenance.switches import GradSwitchTracker, kind_in
from gradlint.trace.provenance.tags import NO_CUTS, UNTAGGED, Operand, TensorTag, TorchCall, TracedCut, union
from gradlint.trace.provenance.timeline import Timeline
from gradlint.trace.records.ledger import Ledger
from gradlint.trace.records.weak import WeakTable

DETACHED = "gradlint: detached at"  # a key of a node's metadata
GATHERS = {"all_gather", "all_gather_single", "all_gather_into_tensor"}
LEAVES_TORCH = {"__array__", "__int__", "__index__"}  # beside those of the fact `detach`
ENTERS_TORCH = {"tensor", "as_tensor", "asarray", "new_tensor"}
FLAT = {"step-function": CutKind.NO_DERIVATIVE, "draw": CutKind.SAMPLE}  # these may still record a node


class Provenance:
    def __init__(
        self, frames: Frames, timeline: Timeline, ledger: Ledger, switches: GradSwitchTracker
    ) -> None:
        self.frames, self.timeline, self.ledger, self.switches = frames, timeline, ledger, switches
        self.reach = graph.LeafFinder(ledger.bit)
        self.sums = SumTracker(self.reach, timeline)
        self.escapes = EscapeTracker(frames)
        self.cuts: dict[tuple[CutKind, int, Span | None], TracedCut] = {}  # with the id of the cut's span
        self.tags: WeakTable[torch.Tensor, TensorTag] = WeakTable()
        self.cuts_made = 0
        self._generation: Span | None = None
        self._knows_generation = False
        self._checkpoint: TracedCut | None = (
            None  # a reentrant one that is running, with no input that needs grad
        )
        self._was_recording = True

    def operand(self, tensor: torch.Tensor, is_written: bool = False) -> Operand:
        tag = self.tags.get(tensor) or UNTAGGED
        # A custom Function that hands its input back gives a view, out of the mode's sight.
        if tag is UNTAGGED and self.tags and not tensor.dim() and internals.base_of(tensor) is not None:
            tag = self.tags.get(internals.base_of(tensor)) or UNTAGGED
        if tag is UNTAGGED and self.escapes.latest and (tag := self.escapes.tag_of_shared(tensor)).nearest:
            self.tags[tensor] = tag
        node = graph.node_of(tensor) if is_written else None
        return Operand(tensor, tag, tensor.requires_grad and not tag.hollow, node)

    def is_clear(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether it is sure that a graph is being recorded, and that no argument comes from a cut."""
        if self._knows_generation or self._checkpoint or not self._was_recording or self.escapes.latest:
            return False
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            return False
        if not self.tags.rows:
            return True
        for each in tensors_in((*args, *kwargs.values())):
            is_plain = type(each) is Parameter or type(each) is torch.Tensor
            if not is_plain or self.tags.get(each) or not each.dim():  # a scalar may have its base's tag
                return False
        return True

    def is_all_clear(self) -> bool:
        """The same for any arguments."""
        return self.is_clear((), {}) and not self.tags.items()

    def grad_mode_changed(self) -> None:
        self._knows_generation = False

    def note_checkpoint(self, inputs: Sequence[Any]) -> None:
        is_dead = self._was_recording and not any(each.requires_grad for each in tensors_in(inputs))
        self._checkpoint = self._cut(CutKind.CHECKPOINT, self.frames.here(), True) if is_dead else None

    def record(self, call: TorchCall) -> None:
        name, operands = call.name, call.operands
        effect = "detach" if name in LEAVES_TORCH else facts.of_operation(name)
        if effect == "convert":  # its other arguments give only a type or a shape
            operands = operands[:1]
        outputs = [operands[0].tensor] if name in ("__setitem__", "requires_grad=") else call.outputs
        if not operands:
            if name in ENTERS_TORCH and call.args:
                for output in outputs:
                    self._set(output, self.escapes.tag(call.args[0]), is_new=True)
            return
        is_alive = any(operand.alive for operand in operands)
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            self._knows_generation, self._checkpoint, self._was_recording = False, None, True
            if name == DIFFERENTIATE or name in GATHERS:
                self._leave_graph(call)
                return
            if effect != "detach" and all(operand.tag is UNTAGGED for operand in operands):
                stays_attached = not is_alive or not outputs or outputs[0].requires_grad
                if stays_attached and effect not in facts.SUMS and effect not in FLAT:
                    return
        elif region := self._region(is_alive):
            self._start(region, operands, outputs)
            if effect == "detach" and not outputs:
                self.escapes.note(TensorTag(frozenset([region])), call.result)
            return
        if effect == "detach" and not outputs:
            tag = self._detached(CutKind.DETACH, operands) if is_alive else _joined(operands)
            self.escapes.note(tag, call.result)
        for output in outputs:
            self._set(output, self._derived(call, effect, operands, output))

    def _derived(
        self, call: TorchCall, effect: str, operands: list[Operand], output: torch.Tensor
    ) -> TensorTag:
        tag = _joined(operands)
        for cut in (cut for each in operands for cut in each.tag.nearest if each.tensor.numel() > 1):
            cut.work += 1
        if not output.is_floating_point() and tag.floats:
            tag = tag._replace(floats=frozenset(c for c in tag.floats if c.kind is not CutKind.GENERATE))
        alive = [operand for operand in operands if operand.alive]
        if not alive:
            if effect == "scale" and has_zero(call.args):
                return UNTAGGED  # a term that is only logged, with a weight of zero
            tag = tag._replace(alias=operands[0].tag.alias if internals.is_view(output) else None)
            if not output.requires_grad:
                return tag
            # A forced scalar is a loss made to look alive; anything larger is an input to differentiate by.
            is_hollow = tag.hollow or (bool(tag.nearest) and output.numel() == 1)
            return tag._replace(hollow=True) if is_hollow else TensorTag(used=tag.used, floats=tag.floats)
        live = TensorTag(used=tag.used, floats=tag.floats)
        if tag.used and any(_is_weight(each.tensor) for each in alive):
            for cut in tag.used:
                cut.feeds = True
        if not torch.is_grad_enabled():  # a custom Function's forward: its output gets a graph afterwards
            return live._replace(terms=alive[0].tag.terms if effect in ("detach", "convert") else ())
        if effect == "detach" or effect in FLAT or not output.requires_grad:
            return self._cut_off(effect, operands, output, live)
        if effect in facts.SUMS:
            numbers = [self.escapes.tag(each) for each in call.args if not isinstance(each, torch.Tensor)]
            summed = self.sums.add(effect, operands, numbers if call.at else [], output)
            floats = union(operand.tag.floats for operand in alive) if output.numel() == 1 else tag.floats
            return summed._replace(used=tag.used, floats=floats)
        divides_by_it = "div" in call.name and not operands[0].alive
        if effect in facts.LINEAR and len(alive) == 1 and not divides_by_it:
            return live._replace(terms=alive[0].tag.terms, is_surrogate=alive[0].tag.is_surrogate)
        if call.name == "cat":
            return live._replace(terms=merged(term for each in alive for term in each.tag.terms))
        return live

    def _cut_off(
        self, effect: str, operands: list[Operand], output: torch.Tensor, live: TensorTag
    ) -> TensorTag:
        kind = CutKind.DETACH if effect == "detach" else FLAT.get(effect, CutKind.NO_DERIVATIVE)
        tag = self._detached(kind, operands)
        source = operands[0].tensor
        if effect == "detach" and source.is_leaf:
            tag = tag._replace(alias=self.ledger.entry(source))
        if output.requires_grad and effect in FLAT:
            self.reach.block(output)
        is_hollow = output.requires_grad and (effect in FLAT or output.numel() == 1)
        return tag._replace(used=tag.used | live.used, floats=tag.floats | live.floats, hollow=is_hollow)

    def _detached(self, kind: CutKind, operands: list[Operand]) -> TensorTag:
        origin = self.frames.origin()
        if origin is None:
            return UNTAGGED
        named = kind_in(origin, kind)
        is_own = origin.by_user and MODULE_CALL not in origin.calls
        cut = self._cut(named, origin.span, is_own or named is not kind or kind is CutKind.GATHER)
        assert cut
        stems: frozenset[int] = frozenset()
        for operand in (each for each in operands if each.alive):
            node = operand.node or graph.node_of(operand.tensor)
            if node is not None and kind is CutKind.DETACH and is_own:
                node.metadata[DETACHED] = origin.span
            if operand.tensor.numel() == 1 and self.timeline.is_old(node):
                return UNTAGGED  # a loss that has done its work, on its way to a log
            cut.upstream |= self.reach.of_node(node) if node else self.reach.of(operand.tensor)
            stems |= graph.stems(node)
        only = frozenset([cut])
        return TensorTag(only, only, only, stems=stems)

    def _leave_graph(self, call: TorchCall) -> None:
        """Gathered copies, and gradients taken without `create_graph`."""
        is_gather = call.name in GATHERS
        sources = call.operands[-1:] if is_gather else call.operands[:1]
        outputs = tensors_in(call.args[:1]) if is_gather else call.outputs
        if sources[0].alive and (outputs := [output for output in outputs if not output.requires_grad]):
            tag = self._detached(CutKind.GATHER if is_gather else CutKind.GRADIENT, sources)
            for output in outputs:
                self._set(output, tag._replace(stems=frozenset()))

    def _region(self, is_needed: bool) -> TracedCut | None:
        """The cut that stands for the present stretch with gradients off."""
        is_inference = torch.is_inference_mode_enabled()
        if not (internals.is_forward_grad_enabled() or is_inference):
            return self._checkpoint if is_needed else None  # inside a custom Function's forward
        self._was_recording = False
        if not self._knows_generation:
            self._generation, self._knows_generation = self.switches.generation(), True
        if self._generation:
            return self._cut(CutKind.GENERATE, self._generation, True)
        if not (is_needed or is_inference):
            return None
        switch, here = self.switches.latest, self.timeline.latest
        if switch and switch.kind is not CutKind.NO_GRAD and switch.span is here:
            return self._cut(switch.kind, here, switch.by_user)
        return self._cut(CutKind.NO_GRAD, here, not switch or switch.by_user, switch.span if switch else None)

    def _cut(
        self, kind: CutKind, span: Span | None, by_user: bool, switch: Span | None = None
    ) -> TracedCut | None:
        if span is None:
            return None
        if (cut := self.cuts.get(key := (kind, id(span), switch))) is None:
            cut = self.cuts[key] = TracedCut(kind, span, by_user, switch)
        cut.work, self.cuts_made = cut.work + 1, self.cuts_made + 1
        return cut

    def _start(self, region: TracedCut, operands: list[Operand], outputs: list[torch.Tensor]) -> None:
        if outputs and outputs[0].requires_grad and outputs[0] is operands[0].tensor:
            return  # a write under `no_grad` leaves its target in the graph
        stems: frozenset[int] = frozenset()
        for operand in (each for each in operands if each.alive):
            region.upstream |= self.reach.of(operand.tensor)
            stems |= graph.stems(graph.node_of(operand.tensor))
        only, earlier = frozenset([region]), _joined(operands)
        for cut in earlier.nearest:  # the lines of one block are one cut, which the last of them stands for
            region.upstream |= cut.upstream if stems and cut.switch and cut.switch == region.switch else 0
        is_generated = region.kind is CutKind.GENERATE
        tag = TensorTag(
            only if stems or is_generated else only | earlier.nearest, only | earlier.used, stems=stems
        )
        for output in outputs:
            floats = NO_CUTS if is_generated and not output.is_floating_point() else only | earlier.floats
            # A view that is made here may require grad, and still leads nowhere.
            self._set(output, tag._replace(floats=floats, hollow=output.requires_grad))

    def _set(self, tensor: torch.Tensor, tag: TensorTag, is_new: bool = False) -> None:
        if is_new and tensor.requires_grad:
            tag = tag._replace(hollow=bool(tag.nearest) and tensor.numel() == 1 and tag.witness is None)
        if tag == UNTAGGED or isinstance(tensor, Parameter):
            self.tags.discard(tensor)
        else:
            self.tags[tensor] = tag


def _is_weight(tensor: torch.Tensor) -> bool:
    """A replica's, or FSDP's view of one, has a leaf for its node."""
    return tensor.dim() > 1 and (isinstance(tensor, Parameter) or graph.is_leaf(graph.node_of(tensor)))


def _joined(operands: list[Operand]) -> TensorTag:
    tags = [operand.tag for operand in operands if operand.tag is not UNTAGGED]
    if len(tags) == 1:
        return tags[0]._replace(terms=(), alias=None) if tags[0].terms or tags[0].alias else tags[0]
    witnesses = [tag.witness for tag in tags if tag.nearest]
    return TensorTag(
        union(tag.nearest for tag in tags),
        union(tag.used for tag in tags),
        union(tag.floats for tag in tags),
        hollow=any(tag.hollow for tag in tags),
        stems=frozenset(sorted(union(tag.stems for tag in tags))[-64:]),
        witness=None if None in witnesses or not witnesses else witnesses[0],
    )
