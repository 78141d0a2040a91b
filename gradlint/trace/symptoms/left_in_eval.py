"""What follows a call of `eval()`: training that goes on in that mode, or graphs that nothing uses."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn import Module, Parameter

from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.hooks import internals, tree
from gradlint.trace.hooks.calls import tensors_inside
from gradlint.trace.hooks.patches import wrap
from gradlint.trace.keepers.listening import Listening
from gradlint.trace.lines.frames import outwards
from gradlint.trace.provenance import graph
from gradlint.trace.records.ledger import LeafEntry
from gradlint.trace.records.log import BACKWARD
from gradlint.trace.run import OptimizerStep, Run, Watcher
from gradlint.trace.symptoms import mode_layers

MOST_CALLS = 8  # of one line; later ones show nothing new
FEWEST_STEPS = 2


@dataclass(eq=False)
class EvalCall:
    span: Span
    function: CodeType  # that made it
    parts: set[int]  # the ids of the modules that it was for
    entries: set[LeafEntry]
    layers: dict[int, weakref.ref[Module]]  # that it took out of train mode, and that are still out
    step: int
    outermost: int = 0  # the id of the first of those modules to be called afterwards
    has_evaluated: bool = False  # its function has run the model for no backward pass
    graph_at: Span | None = None  # where its function ran the model with gradients on
    held: int | None = None  # bytes, by that graph
    is_idle: bool = False  # no backward pass has run through that graph
    used: dict[str, Span] = field(default_factory=dict)  # the kinds of those layers that ran for a loss
    steps: int = 0  # with them

    def note_use(self, gradients: object) -> None:
        self.is_idle = False


class EvalWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._calls: list[EvalCall] = []  # that are not yet undone
        self._counts: Counter[Span] = Counter()
        self._listening = Listening(run, self._called, self._returned)

    def before_mode(self, module: Module, trains: bool) -> None:
        if trains or not (frame := mode_layers.setter(self.run.frames) or self._library_call(module)):
            return
        self._counts[span := self.run.frames.span(frame)] += 1
        if self._counts[span] > MOST_CALLS or any(
            each.span is span and id(module) in each.parts for each in self._calls
        ):
            return
        parts = {id(each): each for each in tree.modules(module)}
        layers = {
            key: weakref.ref(each)
            for key, each in parts.items()
            if each.training and mode_layers.minds_its_mode(each)
        }
        for earlier in self._calls:  # the latest call is the reason for a layer's mode
            layers |= {key: earlier.layers.pop(key) for key in earlier.layers.keys() & parts}
        entries = {
            entry
            for each in tree.parameters(module)
            if each.requires_grad
            for entry in self.ledger.parts(each)
        }
        if entries and (layers or module.training):
            if not self._calls:
                self._listening.start()
                wrap(self._listening.patches, *internals.RUNS_BACKWARD, self._differentiating)
            self._calls.append(EvalCall(span, frame.f_code, set(parts), entries, layers, self.run.steps))

    def _library_call(self, module: Module) -> FrameType | None:
        """Such as a trainer's `evaluate`, for a model that the user's own loop has trained."""
        frame = self.run.frames.caller() if self.run.steps else None
        if not frame or self.run.frames.span(frame) == self.run.backward_at:
            return None
        return frame if any(self.ledger.entry(each).fed for each in tree.parameters(module)) else None

    def after_mode(self) -> None:
        for call in list(self._calls):
            call.layers = {
                key: each for key, each in call.layers.items() if not getattr(each(), "training", True)
            }
            if not call.layers and call.outermost:
                self._close(call)

    def _close(self, call: EvalCall) -> None:
        self._note_waste(call)
        self._calls.remove(call)
        if not self._calls:
            self._listening.stop()

    def _differentiating(self, run_backward: Any, /, *args: Any, **kwargs: Any) -> Any:
        for call in self._calls:
            call.graph_at = None
        return run_backward(*args, **kwargs)

    def _called(self, module: Module) -> None:
        for call in (each for each in self._calls if id(module) in each.parts):
            call.outermost = call.outermost or id(module)
            if id(module) == call.outermost:
                self._note_forward(call)
            if id(module) in call.layers and torch.is_grad_enabled() and not module.training:
                call.used.setdefault(type(module).__name__, self.run.here())

    def _note_forward(self, call: EvalCall) -> None:
        if not _is_running(call.function):
            if call.graph_at:
                self._note_waste(call)
                call.has_evaluated, call.graph_at = True, None
            call.has_evaluated |= call.step > 0 and not torch.is_grad_enabled()  # a helper has set the mode
        elif not torch.is_grad_enabled():
            call.has_evaluated = True
        elif call.held is None:
            call.graph_at = self.run.here()

    def _returned(self, module: Module, result: object) -> None:
        for call in self._calls:
            if call.graph_at and call.held is None and id(module) == call.outermost:
                saved = (
                    t
                    for node in graph.walk(tensors_inside(result))
                    for t in internals.saved_tensors(node).values()
                )
                plain = (
                    each for each in saved if type(each) is torch.Tensor and each.layout is torch.strided
                )
                own = {
                    each.data_ptr(): each.nbytes
                    for each in plain
                    if not isinstance(internals.base_of(each), Parameter)
                }
                call.held, call.is_idle = sum(own.values()), True
                for node in filter(None, map(graph.node_of, tensors_inside(result))):
                    node.register_prehook(call.note_use)

    def _note_waste(self, call: EvalCall) -> None:
        if call.graph_at and self.run.trace.backward_passes:
            held = f", which held {call.held / 1e6:.3g} MB" if call.held else ""
            evidence = f"the first batch after `eval()` left a graph{held}, and no backward pass used it"
            self.log.fault(
                "GL912",
                "graph",
                call.graph_at,
                evidence,
                Severity.NOTE,
                [(call.span, "evaluation begins here")],
                [call.graph_at, call.span],
            )

    def on_step(self, step: OptimizerStep) -> None:
        for call in list(self._calls):
            if not any(
                is_fed and entry in call.entries for entry, is_fed in zip(step.entries, step.fed, strict=True)
            ):
                if self.run.steps > call.step + FEWEST_STEPS:
                    self._close(call)
                continue
            # To start training in the mode that the same function has just chosen may well be meant.
            was_interrupted = step.record.steps > call.steps or not _is_running(call.function)
            call.steps += 1
            # A function that has come and gone between two steps, and set all of the model, was no new phase.
            was_a_visit = step.record.steps > call.steps and not _is_running(call.function)
            was_a_visit = was_a_visit and call.entries.issuperset(step.entries)
            if not (call.used and was_interrupted and (call.has_evaluated or call.is_idle or was_a_visit)):
                self._close(call)
            elif call.steps == FEWEST_STEPS:
                self._report(call)
                self._close(call)

    def _report(self, call: EvalCall) -> None:
        kinds, used_at = " and ".join(f"`{kind}`" for kind in call.used), next(iter(call.used.values()))
        when = f"after step {call.step}" if call.step else "before the first step"
        evidence = (
            f"this ran {when}, and the next {counted(call.steps, 'step')} trained with {kinds} in eval mode"
        )
        way = [(self.run.backward_at, BACKWARD), (used_at, "this then runs in eval mode")]
        self.log.fault("GL901", "left", call.span, evidence, None, way)

    def conclude(self) -> None:
        for call in () if self.run.is_cut_short else self._calls:
            self._note_waste(call)
        for span in self._counts:
            self.log.note(
                "GL901", Weight.UNCLEAR, "it ran, and no steps were seen to follow in its mode", span
            )


def _is_running(function: CodeType) -> bool:
    return any(frame.f_code is function for frame in outwards(sys._getframe()))
