"""Backward passes: what each reaches, and the shape of its graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import tee
from threading import get_ident
from typing import Any

import torch

from gradlint.trace.hooks.calls import tensors_in
from gradlint.trace.hooks.patches import wrap
from gradlint.trace.keepers.reach import Reach
from gradlint.trace.phases.halts import Halts
from gradlint.trace.phases.step import StepPhase
from gradlint.trace.provenance import graph
from gradlint.trace.records.ledger import bits_of
from gradlint.trace.run import Run
from gradlint.trace.tiers.schedule import Schedule


class BackwardPhase:
    def __init__(self, run: Run, schedule: Schedule, steps: StepPhase, halts: Halts) -> None:
        self.run, self._schedule, self._steps, self._halts = run, schedule, steps, halts
        self._reach = Reach(run)
        self._outline = 0

    def hook(self) -> None:
        wrap(self.run.cheap, torch.autograd, "backward", self._backward)

    def _backward(self, backward: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Reentrant checkpoints nest passes, on the device's thread under CUDA; the outermost counts."""
        run = self.run
        if self._steps.compiled:
            run.contained(self._steps.count_compiled)
        inputs = kwargs.get("inputs")
        if inputs is not None and isinstance(inputs, Iterator):  # torch must still get it whole
            inputs, kwargs["inputs"] = tee(inputs)
        roots = run.safely(self._before, tensors, inputs)
        run.in_backward += 1
        error = None
        try:
            backward(tensors, *args, **kwargs)
        except Exception as raised:
            error = raised
            raise
        finally:
            run.in_backward -= 1
            if not run.in_backward:
                run.trace.backward_passes += 1  # counted even after a fault, since stopping depends on it
                run.idle_passes += 1
                run.safely(self._after, roots, error, kwargs.get("retain_graph", any(args[1:2])))
            error = None  # it holds this frame, and so the loss
        if not run.in_backward:
            run.contained(self._halts.after_pass)

    def _before(self, tensors: Any, inputs: Any) -> list[torch.Tensor]:
        run, roots = self.run, tensors_in([tensors])
        if not run.in_backward:
            run.timeline.begin_pass(run.is_deep)
            run.last_operations, self._outline = graph.last_operations(roots)
            run.tell("before_backward", roots)
            run.last_operations = []
        if run.is_due_deep:
            self._reach.add(roots, inputs)
        return roots

    def _after(self, roots: list[torch.Tensor], error: Exception | None, retains: bool) -> None:
        run = self.run
        if get_ident() != run.thread:
            run.log.gap("a backward pass ran on another thread")
            roots = []
        reached = self._reach.take()
        run.last_pass = run.ledger.pass_at(run.here(), bits_of(reached) if run.is_due_deep else None)
        run.last_pass.retains = bool(retains)
        for entry in reached:
            entry.reached = True
        run.tell("after_backward", roots, run.last_pass, error)
        self._schedule.note_graph(run.timeline.end_pass(), self._outline)
        run.models.end_pass()
        run.provenance.escapes.latest.clear()
