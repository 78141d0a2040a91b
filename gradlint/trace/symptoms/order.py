"""The order of backward, `zero_grad` and step."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.intercept import Call, has_zero
from gradlint.trace.ledger import Book, Pass, grad_of, parameters_of
from gradlint.trace.log import BACKWARD, named
from gradlint.trace.run import Run, Step, Watcher

CLEARS = ("zero_", "_foreach_zero_", "fill_", "copy_", "grad=", "data=")
STEPS = "the optimizer steps here"
LOSS_HOOKS = facts.words("loss-hook", "training-step")
IDLE_PASSES = 8  # with no step at all; fewer may be an accumulation that the data ran out on


@dataclass
class Record:
    """How one optimizer's gradients fared."""

    is_stale: bool = False  # they have been applied, and nothing has touched them since
    window: int = 0  # of the deep tier, which alone sees every way of touching them
    stale_steps: int = 0
    fresh_steps: int = 0
    lost: dict[Span, Span] = field(default_factory=dict)  # since its last step: backward -> where cleared
    empty: Counter[Span] = field(default_factory=Counter)  # clears that left a step with nothing
    partial: Counter[tuple[Span, Span]] = field(default_factory=Counter)  # clears inside an accumulation
    accumulations: int = 0  # steps that applied several passes of one line
    wasted: int = 0  # how often its own `zero_grad` threw a gradient away
    cleared_at: Span | None = None  # all of them, by a `zero_grad`
    is_attempted: bool = False  # a scaler skipped its step


class Order(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._records: dict[Book, Record] = defaultdict(Record)
        self._has_stepped = False  # any optimizer, since the last backward pass
        self._is_stepping = False

    def start(self) -> None:
        self.run.after(Optimizer, "zero_grad", self._cleared)
        self.run.after(Module, "zero_grad", self._cleared)

    def after_scaler(self, scaler: object, optimizer: Any) -> None:
        """It may have been given a wrapper of the optimizer."""
        self._has_stepped, first = True, [self.ledger.entry(p) for p in parameters_of(optimizer)[:1]]
        for book in self.ledger.books:
            if book.entries[:1] == first:
                self._records[book].is_attempted = True

    def _cleared(self, _: None, owner: Optimizer | Module, *args: Any, **kwargs: Any) -> None:
        own = self.ledger.book(owner) if isinstance(owner, Optimizer) else None
        for optimizer, book in self.ledger.optimizers.items():
            is_own = owner is optimizer
            if own and not is_own and book in self._records and self._records[book].is_stale:
                self._records[book].is_stale = set(own.entries).isdisjoint(book.entries)
            if book.is_kept and (is_own or all(grad_of(p) is None for p in parameters_of(optimizer))):
                self._clear(book, self._records[book], is_own)

    def _clear(self, book: Book, record: Record, is_own: bool) -> None:
        record.is_stale, record.cleared_at = False, self.run.here()
        record.wasted += is_own and bool(book.pending)
        for done in book.pending:
            done.discarded.add(book)
            if not self._has_stepped:
                record.lost[done.span] = record.cleared_at
        book.pending.clear()

    def on_call(self, call: Call) -> None:
        """Any other way of clearing, such as `p.grad = None` or `p.grad.data.zero_()`."""
        is_clear = call.name in CLEARS or (call.name[-4:] in ("mul_", "ul__") and has_zero(call.args))
        if is_clear and call.operands and any(record.is_stale for record in self._records.values()):
            target = call.operands[0].tensor
            for optimizer, book in self.ledger.optimizers.items():
                if book in self._records and self._records[book].is_stale:
                    self._records[book].is_stale = not any(
                        _is_gradient(target, p) for p in parameters_of(optimizer)
                    )

    def after_backward(self, roots: list[torch.Tensor], done: Pass, error: Exception | None) -> None:
        self._has_stepped = self._is_stepping  # L-BFGS uses each gradient that its closure gives

    def before_update(self, optimizer: Optimizer) -> None:
        self._is_stepping = True

    def on_step(self, step: Step) -> None:
        book, self._has_stepped = step.book, True
        if not book.is_kept:
            return
        record = self._records[book]
        has_gradients = any(gradient is not None for gradient in step.gradients)
        if self.run.is_deep and record.window == self.run.window and has_gradients and book.pending:
            record.stale_steps += record.is_stale
            record.fresh_steps += not record.is_stale
        if not book.pending:
            record.empty.update(set(record.lost.values()))
        applied = {done.span for done in book.pending}
        record.partial.update((span, at) for span, at in record.lost.items() if span in applied)
        record.accumulations += any(count > 1 for count in book.pending.values())
        record.lost.clear()

    def after_update(self, optimizer: Optimizer) -> None:
        self._is_stepping = False
        if (book := self.ledger.book(optimizer)) in self._records:
            is_kept = self.run.is_deep and any(grad_of(p) is not None for p in parameters_of(optimizer))
            self._records[book].is_stale = is_kept
            self._records[book].window = self.run.window if self.run.is_deep else 0

    def conclude(self) -> None:
        self._no_backward()
        if self.run.by_deepspeed:
            return
        for book in self.ledger.books:
            if book.steps and book.stepped_at:
                self._stepped(book, self._records[book], book.stepped_at)
            elif not (self._records[book].is_attempted or self.run.is_compiled):  # which hides a step
                self._never_stepped(book, self._records[book])

    def _stepped(self, book: Book, record: Record, at: Span) -> None:
        steps, is_by_hand = counted(book.steps, "step"), any(entry.grad_is_read for entry in book.entries)
        self.log.note("GL504", Weight.HARMLESS, f"it took {steps}", book.made_at)
        if record.stale_steps and not record.fresh_steps and not self.run.is_compiled:
            evidence = f"{counted(record.stale_steps, 'step')} applied the last step's gradients again"
            self.log.fault("GL501", "missing", at, evidence)
        elif record.fresh_steps and record.cleared_at and not record.stale_steps:
            self.log.note(
                "GL501", Weight.HARMLESS, "the gradients were cleared between all steps seen in depth", at
            )
        for span, count in record.empty.items():
            evidence = f"{count} of {steps} found no gradient, because this had cleared it"
            if count == book.steps and not any(entry.nonzero for entry in book.entries):
                self.log.explained.update(book.entries)
                self.log.fault("GL502", "between", span, evidence, related=[(at, STEPS)])
            self.log.note("GL502", Weight.SYMPTOM, evidence, span)
        for (backward, span), count in record.partial.items():
            evidence = f"before {count} of {steps}, this cleared a gradient that had not been applied"
            if count > 1 and 2 * count > book.steps and not is_by_hand:
                self.log.fault(
                    "GL503", "periodic", span, evidence, related=[(backward, BACKWARD), (at, STEPS)]
                )
            self.log.note("GL503", Weight.SYMPTOM, evidence, span)
        if record.accumulations and not record.partial:
            evidence = f"{counted(record.accumulations, 'step')} applied several batches, and lost none"
            self.log.note("GL503", Weight.HARMLESS, evidence, record.cleared_at or at)

    def _never_stepped(self, book: Book, record: Record) -> None:
        idle = [entry for entry in book.entries if entry.reached and not entry.steps]
        if not idle or any(entry.by_hand for entry in idle):
            return
        passes, made_at = self.run.trace.backward_passes, book.made_at
        evidence = f"{named(idle)} got gradients, and no step followed in {counted(passes, 'backward pass')}"
        # A run that was cut short may not have come to the phase in which this optimizer steps.
        is_alone, is_whole = not self.run.trace.steps, not self.run.is_cut_short
        is_wasted = record.wasted > 1 and (is_alone or is_whole)
        is_forgotten = is_alone and is_whole and passes >= IDLE_PASSES
        is_sure = (is_wasted or is_forgotten) and all(not e.layer or e.layer.is_training for e in idle)
        place = made_at or record.cleared_at
        if is_sure and place and not any(entry.grad_is_read for entry in idle):
            self.log.explained.update(idle)
            way = [(record.cleared_at, "the gradients are cleared here")]
            self.log.fault("GL504", "missing", place, evidence, None, way, [made_at, record.cleared_at])
        self.log.note("GL504", Weight.SYMPTOM, evidence, made_at, record.cleared_at)

    def _no_backward(self) -> None:
        """A framework's hook ran and its optimizer stepped, with no backward pass in the whole run."""
        trace = self.run.trace
        hooks = {code for _, code in self.run.timeline.ran.values() if code.co_name in LOSS_HOOKS}
        has_weights = any(entry.held and entry.layer for entry in self.ledger.entries)
        is_fed = trace.backward_passes or any(entry.fed for entry in self.ledger.entries)
        if is_fed or not (trace.steps and has_weights):
            return
        for code in hooks:
            lines = self.run.frames.lines(code)
            evidence = f"{counted(trace.steps, 'step')} had no backward pass"
            self.log.explained.update(self.ledger.entries)
            self.log.fault("GL508", "traced", lines[0], evidence, about=lines)


def _is_gradient(target: torch.Tensor, parameter: torch.Tensor) -> bool:
    gradient = grad_of(parameter)
    if target is parameter or target is gradient:
        return True
    is_plain = gradient is not None and type(gradient) is type(target) is torch.Tensor
    return is_plain and torch._C._is_alias_of(target, gradient)  # type: ignore[attr-defined]
