"""Signs of life during a long run, on standard error, and only if that is a terminal."""

from __future__ import annotations

import _thread
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain, count, repeat

from gradlint.core.survey import Progress

STARTED = time.monotonic()
SECONDS_TO_BAR, SECONDS_TO_LINES = 1.0, 2.0
SECONDS_PER_FRAME = 0.1
BAR, LINE = 20, 60  # columns


@contextmanager
def progress_bar(stage: str) -> Iterator[Progress]:
    """It appears only once the run has proved long, and leaves nothing behind."""
    state, has_shown = stage, False

    def note(stage: str, done: int, total: int) -> None:
        nonlocal state
        state = f"{stage} [{'#' * (BAR * done // max(total, 1)):-<{BAR}}] {done}/{total}"

    def frame() -> str:
        nonlocal has_shown
        has_shown = True
        return f"\r{f'{state} {_elapsed()}':{LINE}}"

    try:
        with _writing(frame, SECONDS_TO_BAR, repeat(SECONDS_PER_FRAME)):
            yield note
    finally:
        if has_shown:
            print(f"\r{'':{LINE}}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def progress_lines(state: Callable[[], str]) -> Iterator[None]:
    """Beside a program that prints too, and whose text a bar would overwrite. They come ever more seldom."""
    pauses = (SECONDS_TO_LINES * 2**n for n in count())
    with _writing(lambda: f"gradlint, at {_elapsed()}: {state()}\n", SECONDS_TO_LINES, pauses):
        yield


def _elapsed() -> timedelta:
    return timedelta(seconds=int(time.monotonic() - STARTED))


@contextmanager
def _writing(text: Callable[[], str], start: float, pauses: Iterable[float]) -> Iterator[None]:
    """The thread is not one of `threading`'s, which a program may count or wait for. It writes past Python's
    streams, so it holds no lock that a forked process needs, and a program's own log gets none of it."""
    if not sys.stderr.isatty():
        yield
        return
    terminal, turn = os.dup(sys.stderr.fileno()), _thread.allocate_lock()

    def write() -> None:
        for pause in chain([max(STARTED + start - time.monotonic(), SECONDS_PER_FRAME)], pauses):
            time.sleep(pause)
            if not turn.acquire(blocking=False):
                return
            with suppress(OSError):  # the terminal may have been closed
                os.write(terminal, text().encode())
            turn.release()

    _thread.start_new_thread(write, ())
    try:
        yield
    finally:
        turn.acquire(timeout=1)  # for good; in a forked process, no one may be left to release it
        os.close(terminal)
