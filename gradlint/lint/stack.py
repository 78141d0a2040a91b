"""A stack that is deep enough for any program within the limit on nesting."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")
STACK_BYTES = 255 << 20  # the most that Windows allows
ROOM_FOR_FRAMES = 1 << 17  # in words
RECURSION_LIMIT = 100_000  # each level of nesting costs several frames


def on_a_deep_stack(work: Callable[[], T]) -> T:
    outcome: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()

    def run() -> None:
        try:
            threading.stack_size(usual)
            outcome.put((work(),))
        except BaseException as error:
            outcome.put(error)

    # CPython maps and unmaps a small block of frames each time that a call crosses a block's end.
    # A frame this large gets a block with as much room again, which all the calls inside it then use.
    run.__code__ = run.__code__.replace(co_stacksize=ROOM_FOR_FRAMES)
    limit, usual = sys.getrecursionlimit(), threading.stack_size()
    sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=run, daemon=True).start()
    found = outcome.get()
    sys.setrecursionlimit(limit)
    if isinstance(found, BaseException):
        raise found
    return found[0]
