"""What the tracer saw in a real run."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from gradlint.core.finding import Finding, Span

SPAWNED = "the tracer does not see the processes that `torch.multiprocessing` started"


class Weight(Enum):
    """What an observation shows, strongest first."""

    FAULT = "fault"  # a finding by itself
    SYMPTOM = "symptom"  # too weak alone, but confirms what the linter suspects there
    HARMLESS = "harmless"  # refutes what the linter suspects there
    UNCLEAR = "unclear"  # the line ran, and that settles nothing


@dataclass(frozen=True)
class Observation:
    code: str
    weight: Weight
    evidence: str
    spans: tuple[Span, ...]  # the lines it speaks about; none if its cause ran before the trace
    finding: Finding | None = None  # what to report for a fault that the linter did not see
    through: Span | None = None  # a symptom counts only for a finding whose way leads through here
    subject: str = ""  # with no spans, it counts only for a finding that names this
    ranks: tuple[int, ...] = ()  # that saw it, in a run of several

    @property
    def rank(self) -> tuple[int, int]:
        """Lowest for the one that shows most."""
        return list(Weight).index(self.weight), self.finding.severity.rank if self.finding else 0


class Status(str, Enum):
    """What became of a parameter."""

    LEARNING = "learning"
    FROZEN = "frozen"
    UNREACHED = "unreached"  # it is trainable, and gets no gradient
    ZERO = "zero"  # its gradient is exactly zero
    NOT_IN_OPTIMIZER = "not in optimizer"
    NOT_UPDATED = "not updated"  # it has a gradient and an optimizer, and no step changes it
    NON_FINITE = "non-finite"
    UNKNOWN = "unknown"  # it is trainable, and too little was seen to say more
    # Only for a model at rest, which holds no gradients to go by:
    TRAINABLE = "trainable"
    NEVER_STEPPED = "never stepped"  # its optimizer has applied gradients, but none to it


TRACED_STATUSES = [each for each in Status if each not in (Status.TRAINABLE, Status.NEVER_STEPPED)]


@dataclass(frozen=True)
class ParameterState:
    name: str  # a dotted path; with several models, it starts with a label of its model
    trainable: bool
    reached: bool  # by a backward pass
    status: Status = Status.UNKNOWN
    size: int = 0  # its number of values
    gradient: float | None = None  # the largest absolute value in its latest gradient, if one was measured


@dataclass(frozen=True)
class OptimizerState:
    """What one optimizer has to do with the trainable parameters of a model."""

    name: str
    held: int
    stepped: int | None  # how many it has ever applied a gradient to, if it keeps a record


@dataclass(frozen=True)
class ModelState:
    """A model as it is now, read without running it."""

    parameters: list[ParameterState]
    optimizers: list[OptimizerState]  # those that hold any of its trainable parameters


@dataclass(frozen=True)
class LossTerm:
    """One summand of a back-propagated loss. A loss that is no sum has one."""

    span: Span  # where it is computed, or added
    backward: Span  # where its loss is back-propagated
    reaches: int  # how many parameter tensors get a gradient from it
    cut: Span | None = None  # the line that keeps it from training anything
    repeats: int = 1  # how many terms of the loss are computed there
    is_proven: bool = True  # if not, its cut may be meant, and counts only beside a confirmed finding


@dataclass(frozen=True)
class Checksums:
    """Of one weight on one rank of DDP."""

    name: str
    span: Span  # where the user's code writes to it, or else where it is wrapped or made
    is_written: bool
    is_wrapped: bool
    by_step: dict[int, float]


@dataclass
class Trace:
    observations: list[Observation] = field(default_factory=list)
    parameters: list[ParameterState] = field(default_factory=list)
    terms: list[LossTerm] = field(default_factory=list)
    checksums: list[Checksums] = field(default_factory=list)
    ran: list[Span] = field(default_factory=list)  # the user's lines that the deep tier saw call torch
    backward_passes: int = 0
    steps: int = 0
    gaps: list[str] = field(default_factory=list)  # what could not be traced
    is_judged: bool = False  # a backward pass was seen in depth, and the tracer lasted to the end
    has_finished: bool = False  # the program came to its own end
    ran_eagerly: bool = False  # compiled code ran as it is written, so that its lines could be seen
    rank: int | None = None  # in torch's process group, if it is one of several
    start: Span = field(default_factory=lambda: Span(""))  # the place that a gap is reported at

    @property
    def has_verdict(self) -> bool:
        """A fault may end a program before its first backward pass."""
        return self.is_judged or any(each.finding and each.finding.fails for each in self.observations)

    @classmethod
    def of_all(cls, traces: list[Trace]) -> Trace:
        """The replays of several cells. One's verdict must not pass for another's."""
        blank = [
            f"no gradient was checked in In[{each.start.cell}]" for each in traces if not each.has_verdict
        ]
        return cls(
            observations=[each for trace in traces for each in trace.observations],
            parameters=traces[-1].parameters,
            terms=[each for trace in traces for each in trace.terms],
            ran=[each for trace in traces for each in trace.ran],
            backward_passes=sum(trace.backward_passes for trace in traces),
            steps=sum(trace.steps for trace in traces),
            gaps=[gap for trace in traces for gap in trace.gaps] + blank * (len(blank) < len(traces)),
            is_judged=any(trace.is_judged for trace in traces),
            ran_eagerly=any(trace.ran_eagerly for trace in traces),
            start=traces[-1].start,
        )
