"""Takes the tracer out of what Python shows of a stack: a traceback, or the line of a warning."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType

from gradlint.core.data import PACKAGE
from gradlint.trace.lines.frames import outwards

OURS = str(PACKAGE / "trace") + os.sep
DISPATCH = "handle_torch_function"  # how a function of torch's that is written in Python calls a mode


def _added(inner_first: list[FrameType]) -> set[int]:
    """The positions of the frames that only tracing put there. Under a mode, such a function runs twice."""
    ours = {n for n, frame in enumerate(inner_first) if frame.f_code.co_filename.startswith(OURS)}
    dispatches = {n for n, frame in enumerate(inner_first) if frame.f_code.co_name == DISPATCH}
    return ours | {n + outer for n in dispatches if n - 1 in ours for outer in (0, 1)}


def drop_our_frames(error: BaseException | None) -> None:
    """This changes the error's traceback in place."""
    entries: list[TracebackType] = []
    entry = error.__traceback__ if error else None
    while entry:
        entries.insert(0, entry)
        entry = entry.tb_next
    added, inner = _added([each.tb_frame for each in entries]), None
    for position, each in enumerate(entries):
        if position not in added:
            each.tb_next, inner = inner, each
    if error:
        error.__traceback__ = inner


def show_warning(show: Callable[[warnings.WarningMessage], None], warning: warnings.WarningMessage) -> None:
    """A warning names the frame at some distance from where it is raised. If that is one of the tracer's, it
    is raised again, for the frame that it would have named without them."""
    stack, place = list(outwards(sys._getframe(2))), (warning.filename, warning.lineno)  # past the patch
    distance = next((n for n, f in enumerate(stack) if (f.f_code.co_filename, f.f_lineno) == place), -1)
    added = _added(stack)
    clean = [frame for position, frame in enumerate(stack) if position not in added]
    if distance not in added or distance >= len(clean):
        return show(warning)
    # Python has noted the wrong line as one that needs this warning no more.
    key = str(warning.message), warning.category, warning.lineno
    stack[distance].f_globals.get("__warningregistry__", {}).pop(key, None)
    frame = clean[distance]
    module, registry = frame.f_globals.get("__name__"), frame.f_globals.setdefault("__warningregistry__", {})
    filename, row = frame.f_code.co_filename, frame.f_lineno
    warnings.warn_explicit(warning.message, warning.category, filename, row, module, registry)
