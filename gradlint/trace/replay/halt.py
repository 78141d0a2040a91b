"""Ending a replay: before it starts, before a step that it could not undo, or when it takes too long."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from gradlint.core.finding import Span
from gradlint.trace.hooks.patches import Patches
from gradlint.trace.lines.frames import Frames, outwards, package_of
from gradlint.trace.startup import Stop, handling, insisting


class CannotReplay(Exception):
    """The cell cannot be replayed. The message says why."""


class ReplayStopper:
    """Knows which code belongs to the replay, and stops it."""

    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.patches = Patches()  # all that holds the replay back
        self.reason = ""  # of the first stop, which the cell may swallow or turn into another error
        self.at: Span | None = None  # the user's line
        self.is_armed = False
        # Threads that were already at work, such as the kernel's own. Autograd's are not among them.
        busy = sys._current_frames().keys() - {threading.get_ident()}
        self.bystanders = {thread for thread in threading.enumerate() if thread.ident in busy}
        self._exempt: list[int] = []  # threads
        self._give_up_insisting: Callable[[], None] | None = None

    def applies(self) -> bool:
        """Whether the code that is running now is the replay's."""
        if not self.is_armed or threading.get_ident() in self._exempt:
            return False
        return threading.current_thread() not in self.bystanders

    @contextmanager
    def exempt(self) -> Iterator[None]:
        """For gradlint's own work, and for importing a library."""
        try:
            self._exempt.append(threading.get_ident())
            yield
        finally:
            self._exempt.remove(threading.get_ident())

    def stop_insisting(self) -> None:
        """Once the cell has ended. This lets go of the stop, whose traceback holds the cell's objects."""
        if self._give_up_insisting:
            self._give_up_insisting()
        self._give_up_insisting = None

    def end(self) -> None:
        self.stop_insisting()
        self.is_armed = False
        self.patches.close()

    def before(self, step: str) -> NoReturn:
        stop = Stop(f"before {step}")
        if self.reason and not self._give_up_insisting and sys.exc_info()[0] is not Stop:
            users = filter(self.frames.is_user, outwards(sys._getframe()))
            self._give_up_insisting = insisting(stop, users)
        if not self.reason:
            self.reason, self.at = str(stop), self.frames.here()
        raise stop


def calling_module(skipped: frozenset[str] = frozenset()) -> str:
    """The nearest module on the stack that is neither gradlint's nor of the skipped packages."""
    for frame in outwards(sys._getframe()):
        if (package := package_of(frame)) != "gradlint" and package not in skipped:
            return str(frame.f_globals.get("__name__"))
    return ""


@contextmanager
def time_limit(seconds: float, is_progressing: Callable[[], bool]) -> Iterator[None]:
    """Stop the block if it makes no progress for this long. Windows and other threads have no alarm."""

    def ring(number: int, frame: object) -> None:
        if not is_progressing():
            raise Stop(f"after {seconds:g} seconds with no optimizer step")

    with handling(getattr(signal, "SIGALRM", None), ring) as is_set:
        earlier = signal.setitimer(signal.ITIMER_REAL, seconds, seconds) if is_set else None
        try:
            yield
        finally:
            if earlier:
                signal.setitimer(signal.ITIMER_REAL, *earlier)
