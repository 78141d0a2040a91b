"""What the interpreter tells the checks: the things a program does to its gradients."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Protocol

from gradlint.core.finding import Span


class Site(Protocol):
    """A place in the source. Working out its position is costly, so it is asked for last."""

    def span(self) -> Span: ...


class CutKind(Enum):
    GENERATE = "generate"
    NO_GRAD = "no-grad"
    DETACH = "detach"
    NO_DERIVATIVE = "no-derivative"
    SAMPLE = "sample"
    METRIC = "metric"
    GATHER = "gather"
    GRADIENT = "gradient"
    INFERENCE_CALL = "inference-call"
    CHECKPOINT = "checkpoint"


class Certainty(Enum):
    ALWAYS = "always"
    SOMETIMES = "sometimes"  # on some path, or under some launch
    UNSETTLED = "unsettled"


@dataclass(frozen=True)
class Step:
    """A place on the way from a cause to its symptom."""

    site: Site
    message: str


@dataclass(frozen=True)
class DeadLoss:
    """A back-propagated loss, or one term of it, has no graph because of the `generate` at `site`."""

    site: Site
    whole: bool
    certainty: Certainty
    way: tuple[Step, ...]


@dataclass(frozen=True)
class Backward:
    site: Site


@dataclass(frozen=True)
class Freeze:
    """A whole model is frozen."""

    site: Site


@dataclass(frozen=True)
class GradUse:
    """A parameter's `.grad` is used."""

    site: Site
    source: Site  # where the parameter was taken from its module
    read: Site  # where `.grad` stands
    in_loop: bool  # it stands for any member of `parameters()`
    bears_none: bool  # the code tests for None first, or only shows the value
    trainable: bool  # the code tests `requires_grad` first, or nothing can have frozen it
    freeze: Site | None
    freeze_certainty: Certainty
    cleared_by: tuple[Step, ...]  # DeepSpeed's backward, and what turns DeepSpeed on
    cleared_certainty: Certainty


@dataclass(frozen=True)
class WeightUse:
    """A weight that ZeRO-3 holds partitioned, or may hold, is used outside a gather."""

    site: Site
    how: str  # "size", "compute", "call", "save", "load" or "copy"
    subject: object  # the same for uses that one gather would mend
    certainty: Certainty
    why: tuple[Step, ...]
    can_gather: bool = False  # it is the parameter itself, and every rank gets here


@dataclass(frozen=True)
class Target:
    """A submodule that an adapter's configuration selects."""

    site: Site
    pattern: str
    path: str
    bypassed_by: Site | None  # where the parent that never calls it is built


@dataclass(frozen=True)
class Injection:
    site: Site
    targets: tuple[Target, ...]


@dataclass(frozen=True)
class Fault:
    """What a check found in one entry's history. Several entries may find the same."""

    code: str
    message: str
    site: Site
    certainty: Certainty
    way: tuple[Step, ...] = ()
    words: dict[str, str] = field(default_factory=dict, compare=False)
    is_clear_cut: bool = False  # what a fix needs to know, and the syntax does not tell, holds


Event = DeadLoss | Backward | Freeze | GradUse | WeightUse | Injection | Fault
