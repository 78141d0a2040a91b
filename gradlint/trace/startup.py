"""Starting and ending a traced program. This module does not import torch."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import Any


class Stop(BaseException):
    """Ends a traced program early. Not an Exception, so that the program's own handlers let it by."""


def own_fault(error: Exception) -> str:
    return f"the tracer stopped observing, because of a bug in gradlint: {error!r}"


@contextmanager
def noting_faults(gaps: list[str]) -> Iterator[None]:
    """For starting a trace, which may happen inside the program's `import torch`."""
    try:
        yield
    except Exception as error:
        gaps.append(own_fault(error))


def insisting(stop: Stop, frames: Iterable[FrameType]) -> Callable[[], None]:
    """A bare `except:` has swallowed a Stop. Raise it again on the frames' next line: that `except`.

    The result undoes this.
    """

    def on_event(frame: FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise stop
        return on_event

    before = sys.gettrace()
    for frame in frames:
        frame.f_trace = on_event
    sys.settrace(lambda *_: None)
    return lambda: sys.settrace(before)


@contextmanager
def handling(number: int | None, handler: Any) -> Iterator[bool]:
    """Handle a signal for a while, where that can be done."""
    if number is None or threading.current_thread() is not threading.main_thread():
        yield False
        return
    before = signal.signal(number, handler)
    try:
        yield True
    finally:
        signal.signal(number, before)


class AfterImport(MetaPathFinder):
    """Acts once a module has been imported. That is left to the program, which may not need the module, or
    may first set variables such as OMP_NUM_THREADS."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def start(self) -> None:
        if module := sys.modules.get(self._name):
            self._action(module)
        else:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if self in sys.meta_path and module.__name__ == self._name:  # a loader may serve others too
                self._action(module)

        loader.exec_module = execute_then_act
        return spec
