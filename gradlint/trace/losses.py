"""What a backward pass shows: a loss with no graph, a dead term, a model with nothing to train."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch
from torch.nn import Module, Parameter

from gradlint.core.catalog import CUT_CODES
from gradlint.core.events import CutKind
from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.log import Log
from gradlint.trace.models import Models, Named, named_parameters
from gradlint.trace.provenance import Provenance, Tag, Term

ORIGIN = "the value came from the no-grad region of `generate()`"
BACKWARD = "back-propagated here"


def leaves(losses: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors into which a backward pass from these would accumulate."""
    found = [loss for loss in losses if loss.requires_grad and loss.grad_fn is None]
    pending = [loss.grad_fn for loss in losses if loss.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
            found.append(leaf)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return found


class Losses:
    def __init__(self, log: Log, models: Models, provenance: Provenance) -> None:
        self.log, self.models, self.provenance = log, models, provenance
        self._in_losses = Tag()
        self._all_frozen: tuple[int, Span | None, Span] | None = None  # waits for a step that changes nothing

    def examine(
        self, loss: torch.Tensor, reached: list[torch.Tensor], at: Span, has_dead_adapters: bool
    ) -> None:
        tag = self.provenance.tag(loss)
        self._in_losses = Tag(
            used=self._in_losses.used | tag.used, floats=self._in_losses.floats | tag.floats
        )
        for term in tag.terms:
            self._dead_term(term, at)
        if any(isinstance(leaf, Parameter) for leaf in reached):
            return
        if loss.requires_grad and not tag.hollow:
            # It leads to something else, such as an input that is being optimized.
            if _is_frozen(called := named_parameters(self.models.roots(only_recent=True))):
                self._all_frozen = len(called), self.models.frozen_at(called), at
            if all(leaf.numel() == 1 for leaf in reached):
                self._suspect_escapes(at)
        elif _is_frozen(parameters := named_parameters(self.models.in_use())):
            self._nothing_trains(
                len(parameters), self.models.frozen_at(parameters), at, "the loss had no graph"
            )
        elif not has_dead_adapters:
            self._dead_loss(tag, parameters, at)

    def after_step(self, had_gradients: bool) -> None:
        if self._all_frozen and not had_gradients and not self.models.optimized & self.models.reached:
            self._nothing_trains(*self._all_frozen, "the optimizer stepped with no gradient")
        self._all_frozen = None

    def explain_empty_optimizer(self, frame: FrameType, at: Span) -> None:
        """Blame a freeze only if every model in the caller's sight is frozen."""
        variables = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
        held: list[Any] = [each for value in variables for each in (value, *_attributes(value))]
        models = self.models.roots(only_recent=True, beside=(m for m in held if issubclass(type(m), Module)))
        if _is_frozen(parameters := named_parameters(models)):
            frozen_at = self.models.frozen_at(parameters)
            self._nothing_trains(len(parameters), frozen_at, at, "the optimizer got an empty list")

    def conclude(self) -> None:
        """Say what became of each `generate` call's result."""
        for cut in self.provenance.generations():
            starved = cut.upstream & self.models.optimized
            if cut in self._in_losses.floats and starved and not starved & self.models.reached:
                evidence = (
                    f"its scores or hidden states reached the loss, but no backward reached any of the "
                    f"{counted(len(starved), 'trainable parameter')} that it used"
                )
                self.log.fault("GL201", "starved", cut.span, evidence, Severity.WARNING)
            elif cut in self._in_losses.used and cut not in self._in_losses.floats and not cut.escaped:
                evidence = "only its tokens reached the loss, and through parts that have a graph"
                self.log.note("GL201", Weight.HARMLESS, evidence, cut.span)
            else:
                evidence = "it ran, but its result was not seen to be a loss or a term of one"
                self.log.note("GL201", Weight.UNCLEAR, evidence, cut.span)

    def unexplained(self, at: Span) -> None:
        self.log.gap(f"the loss at `{at.line.strip()}` had no graph, and the cause was not found")

    def _dead_term(self, term: Term, at: Span) -> None:
        evidence = f"{ORIGIN}, and a term computed from it was added to the loss with no graph"
        if term.proven and term.cut.upstream:
            way = [(term.span, "added to the loss here"), (at, BACKWARD)]
            self.log.fault("GL201", "term", term.cut.span, evidence, Severity.WARNING, way)
        elif term.proven:
            self.log.note("GL201", Weight.SYMPTOM, evidence, term.cut.span)
        else:
            evidence = f"{ORIGIN}, and a value with no graph was then added to the loss"
            self.log.note("GL201", Weight.SYMPTOM, evidence, term.cut.span, through=term.span)

    def _dead_loss(self, tag: Tag, parameters: Named, at: Span) -> None:
        nearest = sorted(tag.nearest, key=lambda cut: cut.span.order)
        generated = [cut for cut in nearest if cut.kind is CutKind.GENERATE]
        trainable = counted(
            sum(parameter.requires_grad for _, parameter in parameters), "trainable parameter"
        )
        outcome = f"reached the loss, which led back to none of the {trainable}"
        for cut in generated:
            self.log.fault("GL201", "whole", cut.span, f"{ORIGIN} and {outcome}", related=[(at, BACKWARD)])
        if generated:
            return
        self._suspect_escapes(at)
        if tag.hollow:  # it may be the derivative by that value that is wanted
            for cut in nearest:
                if cut.kind:
                    self.log.note(
                        CUT_CODES[cut.kind], Weight.SYMPTOM, f"a value cut off here {outcome}", cut.span
                    )
        elif nearest and all(cut.kind for cut in nearest) and (kind := nearest[0].kind):
            others = [(cut.span, "the graph is also cut here") for cut in nearest[1:3]]
            spans = (*(cut.span for cut in nearest), at)
            evidence = f"a value cut off here {outcome}"
            self.log.fault(
                CUT_CODES[kind], "whole", spans[0], evidence, None, [*others, (at, BACKWARD)], spans
            )
        else:
            self.unexplained(at)

    def _suspect_escapes(self, at: Span) -> None:
        for cut in (cut for cut in self.provenance.generations() if cut.escaped):
            evidence = f"{ORIGIN} and was turned into Python values, and the loss then reached no parameter"
            self.log.note("GL201", Weight.SYMPTOM, evidence, cut.span, through=at)

    def _nothing_trains(self, total: int, frozen_at: Span | None, at: Span, symptom: str) -> None:
        evidence = f"0 of {counted(total, 'parameter')} require grad, and {symptom}"
        way = [(at, "nothing is left to train here")]
        about = (frozen_at,) if frozen_at else ()
        self.log.fault("GL301", "frozen", frozen_at or at, evidence, None, way, about, total=total)


def _is_frozen(parameters: Named) -> bool:
    return bool(parameters) and not any(parameter.requires_grad for _, parameter in parameters)


def _attributes(value: object) -> list[object]:
    """What an instance holds, as in `self.model`."""
    is_instance = type(value).__dictoffset__ and not callable(value)
    return list(object.__getattribute__(value, "__dict__").values()) if is_instance else []
