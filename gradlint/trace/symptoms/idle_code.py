"""Code that seems to act on gradients and does not: a futile freeze, a bare `no_grad()`, a `backward`."""

from __future__ import annotations

from collections import defaultdict
from difflib import SequenceMatcher
from types import CodeType

import torch

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.trace.hooks import tree
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry
from gradlint.trace.records.log import named
from gradlint.trace.run import Run, Watcher

ALIKE = 0.85


class IdleCodeWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._futile: dict[tuple[Span | None, str], set[LeafEntry]] = defaultdict(
            set
        )  # by line and attribute
        self._backwards: set[CodeType] = set()
        self._examined: set[BackwardRecord] = set()

    def on_call(self, call: TorchCall) -> None:
        if call.name in ("requires_grad=", "requires_grad_") and call.at and call.args[1:] == (False,):
            tag = call.operands[0].tag
            if tag.alias and any(call.at.shares_a_row(cut.span) for cut in tag.nearest):
                self._futile[call.at, "data"].add(tag.alias)

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        if not (self.run.is_deep and done.reached) or done in self._examined:
            return
        self._examined.add(done)
        for kind in self.run.models.kinds:
            if code := getattr(getattr(kind, "backward", None), "__code__", None):
                self._backwards.add(code)
        for module in (each for root in self.run.models.roots() for each in tree.modules(root)):
            if vars(module).get("requires_grad") is False:
                self._futile[None, "module"].update(map(self.ledger.entry, tree.parameters(module)))

    def conclude(self) -> None:
        for entry in self.ledger.entries:
            if entry.flag and SequenceMatcher(None, entry.flag[0], "requires_grad").ratio() > ALIKE:
                self._futile[entry.flag[1], entry.flag[0]].add(entry)
        for (span, name), entries in self._futile.items():
            if learning := [
                entry for entry in self.ledger.entries if entry in entries and entry.has_gradient
            ]:
                evidence = f"{named(learning)} still got gradients"
                if span and any(entry.fed and not entry.unfrozen for entry in learning):
                    self.log.fault(
                        "GL307", "data" if name == "data" else "misspelt", span, evidence, name=name
                    )
                self.log.note("GL307", Weight.SYMPTOM, evidence, span)
        ran = {code for _, code in self.run.timeline.ran.values()}
        for code in self._backwards - ran:
            if self.run.frames.is_users_file(code.co_filename):
                evidence = (
                    "the module ran, and autograd used the derivative of its `forward`, not this method"
                )
                self.log.note("GL108", Weight.SYMPTOM, evidence, *self.run.frames.lines(code))
        for finding in self.run.flagged("GL207"):
            self._bare_context(finding.span)

    def _bare_context(self, span: Span) -> None:
        timeline = self.run.timeline
        timeline.settle()
        for line, code in timeline.ran.values():
            if (
                line.row > span.row
                and id(line) in timeline.recording
                and any(map(span.shares_a_row, self.run.frames.lines(code)))
            ):
                self.log.note(
                    "GL207", Weight.SYMPTOM, f"line {line.row} after it still recorded a graph", span
                )
