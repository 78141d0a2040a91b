"""The user's reads of `.grad`, and why it was None."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType

from torch.nn import Parameter

from gradlint.core.finding import Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted, listed
from gradlint.trace.frames import Frames
from gradlint.trace.log import Log
from gradlint.trace.models import Models

ZERO_ATTRIBUTES = ("ds_id", "_hp_mapping")  # DeepSpeed hangs these on the parameters that it manages
MOST_CENSUSES = 3  # for one line; a guarded read may see None at every step of a long run


@dataclass(frozen=True)
class Reason:
    code: str
    message: str
    evidence: str
    cause: tuple[Span | None, str]


@dataclass
class Line:
    present: int = 0
    missing: int = 0
    reason: Reason | None = None
    censuses: int = 0
    census_pass: int = -1


class GradReads:
    def __init__(self, log: Log, models: Models, frames: Frames) -> None:
        self.log, self.models, self.frames = log, models, frames
        self.backward_at: Span | None = None
        self.by_deepspeed = False
        self._lines: dict[Span, Line] = {}
        self._last_missing: tuple[Span, int, int] | None = None  # place, parameter id, pass

    def note(self, parameter: Parameter, is_none: bool, frame: FrameType) -> None:
        span = self.frames.span(frame)
        line = self._lines.setdefault(span, Line())
        if not is_none:
            line.present += 1
            return
        line.missing += 1
        passes = self.log.trace.backward_passes
        self._last_missing = span, id(parameter), passes
        if line.census_pass != passes and line.censuses < MOST_CENSUSES:
            line.census_pass, line.censuses = passes, line.censuses + 1
            line.reason = self._reason(id(parameter))

    def explain(self, error: BaseException, at: Span) -> None:
        """A None is a fault only once the program has tripped over it."""
        wanted_a_tensor = isinstance(error, TypeError) or (
            isinstance(error, AttributeError) and hasattr(Parameter, error.name or "")
        )
        if not (self._last_missing and wanted_a_tensor and "None" in str(error)):
            return
        read, parameter, passes = self._last_missing
        if passes != self.log.trace.backward_passes:
            return
        reason = self._reason(parameter)
        evidence = f"{reason.evidence}; the program then raised {type(error).__name__}"
        # A None read elsewhere is tied to this error by a small distance, or else only by the linter.
        if (read.filename, read.cell) == (at.filename, at.cell) and 0 <= at.row - read.row <= 1:
            self.log.fault(
                reason.code, reason.message, at, evidence, related=[reason.cause], about=(at, read)
            )
        else:
            self.log.note(reason.code, Weight.SYMPTOM, evidence, at)

    def conclude(self) -> None:
        for span, line in self._lines.items():
            if not line.missing:
                evidence = f"`.grad` was there in all {counted(line.present, 'read')}"
                self.log.note("GL401", Weight.HARMLESS, evidence, span)
                if self.by_deepspeed:
                    self.log.note("GL402", Weight.HARMLESS, evidence, span)
                else:
                    self.log.note("GL402", Weight.UNCLEAR, "this run did not use DeepSpeed", span)
                continue
            evidence = line.reason.evidence if line.reason else ""
            is_cleared = line.reason is not None and line.reason.code == "GL402"
            self.log.note("GL402", Weight.SYMPTOM if is_cleared else Weight.UNCLEAR, evidence, span)
            self.log.note("GL401", Weight.UNCLEAR, f"{evidence}, but the program went on", span)

    def _reason(self, parameter: int) -> Reason:
        parameters = self.models.around(parameter)
        if not parameters:
            return Reason("GL401", "unreached", "`.grad` was None", (None, ""))
        missing = [(name, each) for name, each in parameters if each.grad is None]
        trainable = [(name, each) for name, each in missing if each.requires_grad]
        is_managed = self.by_deepspeed or any(hasattr(p, a) for _, p in trainable for a in ZERO_ATTRIBUTES)
        if is_managed and self.backward_at and trainable and len(missing) == len(parameters):
            evidence = (
                f"after DeepSpeed's backward `.grad` was None on every parameter, including "
                f"{len(trainable)} not frozen: {listed([name for name, _ in trainable])}"
            )
            return Reason(
                "GL402",
                "crash",
                evidence,
                (self.backward_at, "DeepSpeed clears every `.grad` in this backward"),
            )
        frozen = [(name, each) for name, each in missing if not each.requires_grad]
        evidence = (
            f"`.grad` was None on {len(missing)} of {counted(len(parameters), 'parameter')}, "
            f"{len(frozen)} of them frozen: {listed([name for name, _ in missing])}"
        )
        is_frozen = any(id(each) == parameter for _, each in frozen)
        return Reason(
            "GL401",
            "frozen" if is_frozen else "unreached",
            evidence,
            (self.models.frozen_at(frozen), "frozen here"),
        )
