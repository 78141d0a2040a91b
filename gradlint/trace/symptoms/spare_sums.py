"""Whether a backward pass ever comes to a sum that the linter takes to be only logged."""

from __future__ import annotations

from functools import partial

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.run import Run, Watcher


class SpareSumWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._suspected = [finding.span for finding in run.flagged("GL112")]
        self._made: dict[Span, int] = {}  # with the count of backward passes at that time
        self._reached: set[Span] = set()

    def on_call(self, call: TorchCall) -> None:
        if not (self._suspected and call.at and call.name.strip("_").endswith(("add", "sub"))):
            return
        for span in filter(call.at.shares_a_row, self._suspected):
            for node in filter(None, (each.grad_fn for each in call.outputs)):
                self._made.setdefault(span, self.run.trace.backward_passes)
                node.register_prehook(partial(self._reach, span))

    def _reach(self, span: Span, _: object) -> None:
        self._reached.add(span)

    def conclude(self) -> None:
        for span, before in self._made.items():
            if span in self._reached:
                self.log.note("GL112", Weight.HARMLESS, "a backward pass went through this sum", span)
            elif passes := self.run.trace.backward_passes - before:
                evidence = f"this sum had a graph, and {counted(passes, 'backward pass')} left it out"
                self.log.note("GL112", Weight.SYMPTOM, evidence, span)
