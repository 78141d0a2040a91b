"""A progress bar for long runs, in a terminal only."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 1.0
SECONDS_PER_FRAME = 0.1
WIDTH = 30
CLEAR = "\r" + " " * 70 + "\r"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """It appears only once the run has proved long, and leaves nothing behind."""
    due = first = time.monotonic() + QUIET_SECONDS

    def show(stage: str, done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + SECONDS_PER_FRAME
            bar = "#" * (WIDTH * done // max(total, 1))
            print(f"{CLEAR}{stage} [{bar:-<{WIDTH}}] {done}/{total}", end="", file=sys.stderr, flush=True)

    try:
        yield show if sys.stderr.isatty() else None
    finally:
        has_shown, due = due != first, float("inf")
        if has_shown:
            print(CLEAR, end="", file=sys.stderr, flush=True)
