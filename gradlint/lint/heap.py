"""Python's collector, set for a heap of millions of objects that mostly stay."""

from __future__ import annotations

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from gradlint.core.survey import Progress

BATCH = 100_000  # new objects

atexit.register(gc.freeze)  # or Python would take the heap apart before it ends


@contextmanager
def collecting_between_entries(progress: Progress) -> Iterator[Progress]:
    """Progress is told between entries, when the last one's objects are garbage and the others will stay."""

    def collect_and_tell(stage: str, done: int, total: int) -> None:
        if gc.get_count()[0] > BATCH:
            gc.collect()
            gc.freeze()
        progress(stage, done, total)

    usual = gc.get_threshold()
    gc.set_threshold(10 * BATCH)
    try:
        yield collect_and_tell
    finally:
        gc.unfreeze()
        gc.set_threshold(*usual)
