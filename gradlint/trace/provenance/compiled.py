"""The cuts inside a graph that Dynamo has captured, whose nodes have lines and stand-ins for values."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.calls import has_zero, tensors_in
from gradlint.trace.lines.frames import Frames
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import NO_CUTS, Cuts, Term, TracedCut, union

FRAME = re.compile(r'File "([^"]+)", line (\d+)')
OPERATORS = {"iadd": "add", "isub": "sub", "imul": "mul", "truediv": "div", "itruediv": "div"}


class Value(NamedTuple):
    """What is known of one node's result."""

    attached: int = 0  # the leaves that its gradient reaches
    nearest: Cuts = NO_CUTS  # why it reaches none
    used: Cuts = NO_CUTS
    dead: tuple[Term, ...] = ()  # among its summands


@dataclass
class CompiledGraph:
    leaves: int = 0  # behind its inputs
    cuts: set[TracedCut] = field(default_factory=set)  # whose values reach a result
    dead: tuple[Term, ...] = ()  # of its one scalar result with a graph, which is taken for the loss


class GraphReader:
    def __init__(self, frames: Frames, leaves_of: Callable[[torch.Tensor], int]) -> None:
        self._frames, self._leaves_of = frames, leaves_of
        self._values: dict[Node, Value] = {}
        self._cut_at: dict[TracedCut, Node] = {}
        self._is_recording = torch.is_grad_enabled()

    def read(self, nodes: list[Node], inputs: list[Any]) -> CompiledGraph:
        given = dict(zip((each for each in nodes if each.op == "placeholder"), inputs, strict=False))
        for node in nodes[:-1]:
            if _name(node) == internals.SETS_GRAD_MODE:
                self._is_recording = bool(node.args[0])
            is_input = isinstance(tensor := given.get(node), torch.Tensor)
            self._values[node] = (
                Value(self._leaves_of(tensor)) if is_input and tensor is not None else self._value(node)
            )
        results = [self._values[each] for each in nodes[-1].all_input_nodes]
        losses = [
            self._values[e] for e in nodes[-1].all_input_nodes if _is_scalar(e) and self._values[e].attached
        ]
        leaves = 0
        for node in given:
            leaves |= self._values[node].attached
        return CompiledGraph(
            leaves, set(union(each.used for each in results)), losses[0].dead if len(losses) == 1 else ()
        )

    def _value(self, node: Node) -> Value:
        effect = facts.of_operation(_name(node))
        inputs = [self._values[each] for each in node.all_input_nodes[: 1 if effect == "convert" else None]]
        if effect in ("size", "metadata", "fresh") or not (
            tensors := tensors_in([internals.example_of(node)])
        ):
            return Value()
        attached, used = 0, union(each.used for each in inputs)
        for each in inputs:
            attached |= each.attached
        if not attached:
            is_logged = effect == "scale" and has_zero(node.args)
            return Value() if is_logged else Value(0, union(each.nearest for each in inputs), used)
        if effect == "step-function" or not any(each.requires_grad for each in tensors):
            cuts = self._cut(node, effect, attached)
            return Value(0, cuts, used | cuts)
        for cut in used if any(map(_is_weight, node.all_input_nodes)) else ():
            cut.feeds = True
        dead = tuple(term for each in inputs for term in each.dead) if effect in facts.LINEAR else ()
        return Value(attached, NO_CUTS, used, dead + (self._dead_terms(node) if effect == "add" else ()))

    def _cut(self, node: Node, effect: str, upstream: int) -> Cuts:
        span, is_own = self._line(node)
        if span is None:
            return NO_CUTS
        kind = CutKind.DETACH if effect == "detach" else CutKind.NO_DERIVATIVE
        cut = TracedCut(kind if self._is_recording else CutKind.NO_GRAD, span, is_own, upstream=upstream)
        self._cut_at[cut] = node
        return frozenset([cut])

    def _dead_terms(self, node: Node) -> tuple[Term, ...]:
        """Not a constant made of what also feeds the live side, nor the rest of a straight-through sum."""
        live = [each for each in node.all_input_nodes if self._values[each].attached]
        cuts = union(self._values[each].nearest for each in node.all_input_nodes)
        cuts -= union(self._values[each].used for each in live)
        is_surrogate = any(not _just_before(self._cut_at[cut]).isdisjoint(live) for cut in cuts)
        span = self._line(node)[0]
        return (Term(span, 0, cuts, True),) if cuts and span and _is_scalar(node) and not is_surrogate else ()

    def _line(self, node: Node) -> tuple[Span | None, bool]:
        """The user's innermost, and whether no library's lies further in."""
        stack = FRAME.findall(node.stack_trace or "")[::-1]
        own = next((n for n, (file, _) in enumerate(stack) if self._frames.is_users_file(file)), None)
        return (
            (None, False)
            if own is None
            else (self._frames.line_of(stack[own][0], int(stack[own][1])), not own)
        )


def _name(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return OPERATORS.get(name, name) if node.op.startswith("call") else ""


def _is_scalar(node: Node) -> bool:
    """A look at a size would make the graph depend on it."""
    return isinstance(value := internals.example_of(node), torch.Tensor) and value.dim() == 0


def _is_weight(node: Node) -> bool:
    value = internals.example_of(node)
    return (
        node.op == "placeholder"
        and isinstance(value, torch.nn.Parameter)
        and value.dim() > 1
        and value.requires_grad
    )


def _just_before(node: Node) -> set[Node]:
    found = {node}
    for _ in range(graph.NEAR // 2):
        found |= {earlier for each in found for earlier in each.all_input_nodes}
    return found
