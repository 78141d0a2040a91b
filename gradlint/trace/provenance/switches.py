"""Tracks where gradients were turned off, as by `no_grad` or `inference_mode`."""

from __future__ import annotations

import inspect
import sys
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple

from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.core.finding import Span
from gradlint.trace.lines.frames import MODULE_CALL, CallOrigin, Frames, outwards, package_of

DECORATORS = ("decorate_context", "generator_context")  # the frames of `@torch.no_grad()` and its kin
METRIC_LIBRARIES = frozenset(fact.library for fact in facts.with_effect("metric") if fact in facts.claimed())


class GradSwitch(NamedTuple):
    """A place where gradients were turned off."""

    span: Span  # the `with` line, the decorator, or the user's call of the library that did it
    kind: CutKind
    by_user: bool  # or by the very function that the user called, and not deep in a model


def kind_in(origin: CallOrigin, otherwise: CutKind) -> CutKind:
    """A cut inside a metric or a draw is named after that."""
    if origin.libraries & METRIC_LIBRARIES:
        return CutKind.METRIC
    is_draw = "torch.distributions" in origin.libraries and origin.calls & facts.words("sample")
    return CutKind.SAMPLE if is_draw else otherwise


class GradSwitchTracker:
    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.latest: GradSwitch | None = None
        self.latest_inference: GradSwitch | None = None

    def note(self, is_inference: bool, in_depth: bool) -> None:
        """Gradients are about to be turned off. The cheap tier places only the user's own switches."""
        origin = self.frames.origin() if in_depth or is_inference or self.frames.direct_caller() else None
        self.latest = self._switch(origin) if origin else None
        if is_inference:
            self.latest_inference = self.latest

    def _switch(self, origin: CallOrigin) -> GradSwitch:
        if code := _decorated():
            if self.frames.is_users_file(code.co_filename):
                return GradSwitch(self.frames.line(code), CutKind.NO_GRAD, True)
        elif origin.by_user:
            return GradSwitch(origin.span, CutKind.NO_GRAD, True)
        kind = kind_in(origin, CutKind.INFERENCE_CALL)
        return GradSwitch(origin.span, kind, kind is CutKind.METRIC or MODULE_CALL not in origin.calls)

    def generation(self) -> Span | None:
        """The user's call of a library's `generate`, if one is running."""
        is_inside, found = False, None
        for frame in outwards(sys._getframe(1)):
            if self.frames.is_user(frame):
                is_inside, found = False, frame if is_inside else found
            elif (fact := facts.for_method(frame.f_code.co_name)) and fact.effect == "generate":
                is_inside = is_inside or package_of(frame) == fact.library
        return self.frames.span(found) if found else None


def _decorated() -> CodeType | None:
    """The function whose decorator is turning gradients off."""

    def is_switching(frame: FrameType) -> bool:
        return package_of(frame) == "gradlint" or frame.f_code.co_name == "__enter__"

    callers = (frame for frame in outwards(sys._getframe()) if not is_switching(frame))
    for frame in islice(callers, 1):
        if frame.f_code.co_name in DECORATORS:
            return getattr(inspect.unwrap(frame.f_locals["func"]), "__code__", None)
    return None
