"""The user's reads of `.grad`, and why it was None."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradlint.core import facts
from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted, listed
from gradlint.trace.hooks import internals
from gradlint.trace.hooks.patches import Patches, patch
from gradlint.trace.lines.frames import mentions
from gradlint.trace.provenance import graph
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import BackwardRecord, grad_of, is_deepspeeds
from gradlint.trace.run import OptimizerStep, Run, Watcher

READ = re.compile(r"(?<![\w.])(\w+)\.grad\b")
GRAD = re.compile(r"\bgrad\b")
MOST_CENSUSES = 3  # for one line; a guarded read may see None at every step of a long run


@dataclass(frozen=True)
class NoGradientReason:
    """Why a `.grad` was None."""

    code: str
    message: str
    evidence: str
    cause: tuple[Span | None, str] = None, ""


@dataclass
class ReadsAtLine:
    """What one line's reads of `.grad` found."""

    present: int = 0
    missing: int = 0
    zeroed: int = 0  # present, but just cleared
    reason: NoGradientReason | None = None
    censuses: int = 0
    census_pass: int = -1
    has_fallback: bool = False  # it asks DeepSpeed for the gradient too


class GradReadWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._lines: dict[Span, ReadsAtLine] = defaultdict(ReadsAtLine)
        self._last_missing: tuple[Span, int | NoGradientReason, int] | None = (
            None  # place, parameter id or reason, pass
        )
        self._cleared_at: Span | None = None  # since the last backward pass
        self._watch, self._searched_in = Patches(), 1  # the window of the deep tier

    def start(self) -> None:
        self.run.cheap.callback(self._watch.close)
        self._watch_reads()

    def on_step(self, step: OptimizerStep) -> None:
        """Optimizers read `.grad` so often that the watch is taken off a program that never does."""
        run = self.run
        if run.window > self._searched_in and not (self._lines or run.is_compiled or run.has_compiled_steps):
            self._searched_in = run.window
            self._watch.close()
            if run.frames.may_mention(GRAD):
                self._watch_reads()

    def _watch_reads(self) -> None:
        run = self.run
        inner: Any = vars(Parameter).get("grad") or torch.Tensor.grad
        foreign, get = run.frames.foreign, inner.__get__

        def read(parameter: Parameter) -> Any:
            value = get(parameter)
            if is_dynamo_compiling() or (frame := sys._getframe(1)).f_code.co_filename in foreign:
                return value
            if not is_compiling() and run.contained(run.frames.is_user, frame):
                run.safely(self._read, parameter, value is None, frame)
            return value

        patch(self._watch, Parameter, "grad", property(read, inner.__set__, inner.__delete__))

    def after_clearing(self, owner: Optimizer | Module, at: Span | None) -> None:
        self._cleared_at = at

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        self._cleared_at = None

    def _read(self, parameter: Parameter, is_none: bool, frame: FrameType) -> None:
        span, passes = self.run.frames.span(frame), self.run.trace.backward_passes
        line = self._lines[span]
        if not is_none:
            self.ledger.entry(parameter).grad_is_read = True
            line.present += 1
            line.zeroed += self._cleared_at is not None
            return
        line.missing += 1
        self._last_missing = span, id(parameter), passes
        if line.census_pass != passes and line.censuses < MOST_CENSUSES:
            line.census_pass, line.censuses = passes, line.censuses + 1
            line.reason = self._reason(id(parameter))
            line.has_fallback = mentions(frame, facts.words("full-gradient"))

    def on_call(self, call: TorchCall) -> None:
        """Other tensors than parameters are seen in the deep tier only."""
        if call.name != "grad" or not call.at or isinstance(tensor := call.operands[0].tensor, Parameter):
            return
        line = self._lines[call.at]
        if call.result is not None:
            line.present += 1
            return
        line.missing, line.reason = line.missing + 1, (reason := self._reason_of_tensor(tensor))
        self._last_missing = call.at, reason, self.run.trace.backward_passes

    def on_error(self, error: BaseException, at: Span) -> None:
        """A None is a fault only once the program has tripped over it."""
        wanted_a_tensor = isinstance(error, TypeError) or (
            isinstance(error, AttributeError) and hasattr(Parameter, error.name or "")
        )
        if not (wanted_a_tensor and "None" in str(error) and (missing := self._tripped_over(error, at))):
            return
        read, reason = missing
        evidence = f"{reason.evidence}; the program then raised {type(error).__name__}"
        # A None read elsewhere is tied to this error by a small distance, or else only by the linter.
        if (read.filename, read.cell) == (at.filename, at.cell) and 0 <= at.row - read.row <= 1:
            self.log.fault(reason.code, reason.message, at, evidence, None, [reason.cause], [at, read])
        else:
            self.log.note(reason.code, Weight.SYMPTOM, evidence, at, read)

    def _tripped_over(self, error: BaseException, at: Span) -> tuple[Span, NoGradientReason] | None:
        """The cheap tier sees only parameters' reads, but another tensor is still in the failed frame."""
        for tensor in map(self.run.frames.in_sight(error).get, READ.findall(at.excerpt)):
            if type(tensor) is not torch.Tensor or tensor.retains_grad:
                continue
            if not tensor.is_leaf or grad_of(tensor) is None:
                return at, self._reason_of_tensor(tensor)
        if self._last_missing and self._last_missing[2] == self.run.trace.backward_passes:
            read, subject, _ = self._last_missing
            return read, subject if isinstance(subject, NoGradientReason) else self._reason(subject)
        return None

    def conclude(self) -> None:
        for span, line in self._lines.items():
            if line.reason:
                self._missing(span, line, line.reason)
                continue
            evidence = f"`.grad` was there in all {counted(line.present, 'read')}"
            for code in ("GL401", "GL403"):
                self.log.note(code, Weight.HARMLESS, evidence, span)
            if line.zeroed == line.present:
                self.log.note(
                    "GL404",
                    Weight.SYMPTOM,
                    "each read came after `zero_grad`, with no backward between",
                    span,
                )
            else:
                self.log.note("GL404", Weight.UNCLEAR if line.zeroed else Weight.HARMLESS, evidence, span)
            if self.run.by_deepspeed:
                self.log.note("GL402", Weight.HARMLESS, evidence, span)
            else:
                self.log.note("GL402", Weight.UNCLEAR, "this run did not use DeepSpeed", span)

    def _missing(self, span: Span, line: ReadsAtLine, reason: NoGradientReason) -> None:
        is_blind = not line.present and not line.has_fallback
        if reason.code == "GL402" and is_blind and line.censuses > 1:
            self.log.fault("GL402", "silent", span, reason.evidence, Severity.WARNING, [reason.cause])
        elif reason.code != "GL401":
            self.log.note(reason.code, Weight.SYMPTOM, reason.evidence, span)
        for code in ("GL401", "GL402"):
            self.log.note(code, Weight.UNCLEAR, f"{reason.evidence}, but the program went on", span)

    def _out_of_time(self) -> NoGradientReason | None:
        if self._cleared_at and self.run.trace.backward_passes:
            cause = self._cleared_at, "the gradients are cleared here"
            return NoGradientReason("GL404", "cleared", "`.grad` was None after `zero_grad`", cause)
        if not self.run.trace.backward_passes:
            return NoGradientReason("GL404", "early", "`.grad` was None, and no backward pass had run")
        return None

    def _reason_of_tensor(self, tensor: torch.Tensor) -> NoGradientReason:
        if internals.is_flat(internals.base_of(tensor)):
            return NoGradientReason(
                "GL405", "flattened", "`.grad` was None on a view of FSDP's flat parameter"
            )
        if node := graph.node_of(tensor):
            cause = self.run.timeline.made_at(node), "it is computed here"
            return NoGradientReason(
                "GL403", "non-leaf", f"`.grad` was None on a result of `{node.name()}`", cause
            )
        if tensor.requires_grad:
            return self._out_of_time() or NoGradientReason("GL401", "unreached", "`.grad` was None on a leaf")
        cuts = [cut.span for cut in self.run.provenance.operand(tensor).tag.nearest]
        cause = cuts[0] if cuts else None, "it is detached here"
        evidence = "`.grad` was None on a tensor that does not require grad"
        return NoGradientReason("GL403", "detached" if cuts else "constant", evidence, cause)

    def _reason(self, parameter: int) -> NoGradientReason:
        parameters = self.run.models.around(parameter)
        missing = [(name, each) for name, each in parameters if grad_of(each) is None]
        trainable = [(name, each) for name, each in missing if each.requires_grad]
        frozen = [each for _, each in missing if not each.requires_grad]
        is_frozen = any(id(each) == parameter for each in frozen)
        is_managed = self.run.by_deepspeed or any(is_deepspeeds(each) for _, each in trainable)
        if is_managed and self.run.last_pass and trainable and len(missing) == len(parameters):
            evidence = (
                f"after DeepSpeed's backward `.grad` was None on every parameter, including "
                f"{len(trainable)} not frozen: {listed([name for name, _ in trainable])}"
            )
            cause = self.run.last_pass.span, "DeepSpeed clears every `.grad` in this backward"
            return NoGradientReason("GL402", "crash", evidence, cause)
        if not is_frozen and len(missing) == len(parameters) and (reason := self._out_of_time()):
            return reason
        if any(id(each) == parameter and internals.is_flattened(each) for _, each in trainable):
            return NoGradientReason(
                "GL405", "flattened", "`.grad` was None on a parameter that FSDP has flattened"
            )
        evidence = (
            f"`.grad` was None on {len(missing)} of {counted(len(parameters), 'parameter')}, "
            f"{len(frozen)} of them frozen: {listed([name for name, _ in missing])}"
        )
        freezes = (self.ledger.entry(each).frozen for each in frozen if id(each) == parameter)
        frozen_at = next((origin.span for origin in freezes if origin), None)
        message = "frozen" if is_frozen else "unreached"
        return NoGradientReason(
            "GL401", message, evidence if parameters else "`.grad` was None", (frozen_at, "frozen here")
        )
