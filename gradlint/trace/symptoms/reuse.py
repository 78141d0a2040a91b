"""A graph that is used again after its backward pass, overwritten before it, or kept for nothing."""

from __future__ import annotations

import re
from collections import deque
from typing import NamedTuple

import torch

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.trace.hooks import internals
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.provenance.tracker import DETACHED
from gradlint.trace.records.ledger import BackwardRecord
from gradlint.trace.records.log import BACKWARD
from gradlint.trace.run import OptimizerStep, Run, Watcher

FREED = "Trying to backward through the graph a second time"
OVERWRITTEN = re.compile(
    r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\](?:, which is output \d+ of (\w+),)? "
    r"is at version \d+; expected version (\d+)"
)
MOST_WRITES = 2000


class InPlaceWrite(NamedTuple):
    span: Span
    shape: tuple[int, ...]
    version: int  # that it gave the tensor
    maker: str  # the node that had made the tensor
    made_at: Span | None


class GraphReuseWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.timeline = run.timeline
        self._writes: deque[InPlaceWrite] = deque(maxlen=MOST_WRITES)
        self._steps: dict[Span, set[tuple[int, ...]]] = {}  # the latest last, with the shapes that it changes
        self._earlier_pass: Span | None = None
        self._sums = [finding.span for finding in run.flagged("GL605")]

    def on_write(self, call: TorchCall) -> None:
        target, here = call.operands[0], self.timeline.latest
        if here and not (target.tensor.is_inference() or target.tensor.is_nested):
            maker = target.node.name() if target.node else ""
            shape, version = tuple(target.tensor.shape), internals.version_of(target.tensor)
            self._writes.append(InPlaceWrite(here, shape, version, maker, self.timeline.made_at(target.node)))

    def on_call(self, call: TorchCall) -> None:
        if not (self._sums and call.at and call.outputs and facts.of_operation(call.name) == "add"):
            return
        nodes = (each.node or graph.node_of(each.tensor) for each in call.operands)
        if any(map(call.at.shares_a_row, self._sums)) and any(map(self.timeline.is_old, nodes)):
            evidence = "the sum had a graph, which held that of an earlier backward pass"
            self.log.note("GL605", Weight.SYMPTOM, evidence, call.at)

    def on_step(self, step: OptimizerStep) -> None:
        if at := step.record.stepped_at:
            self._steps[at] = self._steps.pop(at, set()) or {tuple(sorted(p.shape)) for p in step.parameters}

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        text = str(error) if isinstance(error, RuntimeError) else ""
        if FREED in text:
            if not self._carried(roots, done, "part of its graph had been freed by an earlier backward pass"):
                self._second_backward(roots, done)
        elif found := OVERWRITTEN.search(text):
            self._overwritten(
                roots, done, tuple(map(int, re.findall(r"\d+", found[1]))), found[2], int(found[3])
            )
        self._earlier_pass = done.span

    def _old_parts(self, roots: list[torch.Tensor]) -> list[graph.Node]:
        """Where the graph attaches to nodes from before the last backward pass; the latest first."""
        is_old = self.timeline.is_old
        edges = (
            earlier for node in graph.walk(roots) if not is_old(node) for earlier in graph.inputs_of(node)
        )
        found = {node for node in (*edges, *map(graph.node_of, roots)) if is_old(node)}
        return sorted(found, key=lambda node: -internals.number_of(node))

    def _carried(self, roots: list[torch.Tensor], done: BackwardRecord, symptom: str) -> bool:
        """A result of the last iteration: the line that made it has run again since."""
        old = self._old_parts(roots)
        if done.span != self._earlier_pass:
            return False
        for node in old:
            if (made_at := self.timeline.made_at(node)) and self.timeline.ran_since_backward(made_at):
                detached = next((each.metadata[DETACHED] for each in old if DETACHED in each.metadata), None)
                way = [
                    (detached, "this detaches a copy, and the original is used again"),
                    (done.span, BACKWARD),
                ]
                evidence = f"the loss led back to this result of the previous step, and {symptom}"
                self.log.fault(
                    "GL602", "carried", made_at, evidence, None, way, [made_at, detached, done.span]
                )
                return True
        # Beyond the deep tier nodes have no lines, but the same line has worked until now.
        if old and not self.timeline.made_at(old[0]) and self.run.trace.backward_passes > 2:
            evidence = f"the loss led back to a `{old[0].name()}` of an earlier step, and {symptom}"
            self.log.fault("GL602", "late", done.span, evidence, about=[])
            return True
        return False

    def _second_backward(self, roots: list[torch.Tensor], done: BackwardRecord) -> None:
        shared = next(filter(None, map(self.timeline.made_at, self._old_parts(roots))), None)
        way = [(shared, "this part is shared"), (self._earlier_pass, "and freed here")]
        message = "loop" if done.span == self._earlier_pass else "twice"
        evidence = "torch refused to run a part of the graph that an earlier backward pass had freed"
        self.log.fault("GL601", message, done.span, evidence, None, way, [done.span, shared])

    def _overwritten(
        self,
        roots: list[torch.Tensor],
        done: BackwardRecord,
        shape: tuple[int, ...],
        maker: str | None,
        version: int,
    ) -> None:
        evidence = f"a saved tensor of shape {list(shape)} had changed since version {version}"
        writes = [
            each for each in reversed(self._writes) if (each.shape, each.version) == (shape, version + 1)
        ]
        exact = [each for each in writes if maker and each.maker.startswith(maker.rstrip("0123456789"))]
        steps = [at for at, shapes in self._steps.items() if tuple(sorted(shape)) in shapes]
        needs = done.span, "and this needs the old values"
        if steps and not exact:
            if not self._carried(roots, done, "the weights that it saved had been stepped"):
                saved_at = next(filter(None, map(self.timeline.made_at, self._old_parts(roots))), None)
                way = [(saved_at, "computed with the old weights"), needs]
                self.log.fault(
                    "GL604",
                    "stepped",
                    steps[-1],
                    f"{evidence}, and this step changes such a weight",
                    None,
                    way,
                )
        elif write := next(iter(exact or writes), None):
            self.log.fault(
                "GL603",
                "overwritten",
                write.span,
                evidence,
                None,
                [(write.made_at, "it is made here"), needs],
            )
        else:
            self.log.note("GL603", Weight.SYMPTOM, evidence)
            self.log.gap(f"{evidence}, and the write was not seen")
