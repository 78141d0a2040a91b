"""What happens between the calls that one step of L-BFGS makes of its closure."""

from __future__ import annotations

import torch
from torch.optim import LBFGS, Optimizer

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.records.ledger import grad_of, parameters_of
from gradlint.trace.run import Run, Watcher


class ClosureWatcher(Watcher):
    """It reads values only at a step that the linter suspects. L-BFGS waits for each of them anyway."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._suspected = [finding.span for finding in run.flagged("GL510")]
        self._stepping: LBFGS | None = None
        self._line: Span | None = None  # of that step
        self._calls = 0  # of the closure, before this step
        self._losses: list[float] = []
        self._uncleared = 0  # later passes that found a gradient

    def before_update(self, optimizer: Optimizer) -> None:
        if self._suspected and isinstance(optimizer, LBFGS) and self._is_suspected(line := self.run.here()):
            self._stepping, self._line, self._calls = optimizer, line, _calls(optimizer)
            self._losses, self._uncleared = [], 0

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        if self._stepping:
            gradients = map(grad_of, parameters_of(self._stepping))
            self._uncleared += bool(self._losses) and any(
                each is not None and each.any() for each in gradients
            )
            self._losses.append(sum(float(each.detach().sum()) for each in roots))

    def after_update(self, optimizer: Optimizer) -> None:
        if optimizer is not self._stepping:
            return
        self._stepping, calls, passes = None, _calls(optimizer) - self._calls, len(self._losses)
        called = f"one step called its closure {counted(calls, 'time')}"
        if not passes:
            self._note(f"{called}, and no backward pass ran")
        elif passes == calls > 1 and self._uncleared == passes - 1:
            self._note(f"{called}, and each later backward pass added to an old gradient")
        elif passes == calls > 1 and len(set(self._losses)) == 1:
            self._note(f"{called}, and the loss was the same each time")

    def on_error(self, error: BaseException, at: Span) -> None:
        is_stale = self._stepping and "modified by an inplace operation" in str(error)
        is_refused = isinstance(error, TypeError) and self._is_suspected(at)
        if is_stale or is_refused:
            self._line = at if is_refused else self._line
            self._note(f"the step raised {type(error).__name__}")

    def _is_suspected(self, line: Span) -> bool:
        return any(map(line.shares_a_row, self._suspected))

    def _note(self, evidence: str) -> None:
        self.log.note("GL510", Weight.SYMPTOM, evidence, self._line)


def _calls(optimizer: Optimizer) -> int:
    return sum(state.get("func_evals", 0) for state in optimizer.state.values())
