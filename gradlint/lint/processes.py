"""Helper processes. Each calls a module's `serve`, with pipes for its standard input and output."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from importlib import import_module

from gradlint.core.data import PACKAGE

SECONDS_PER_POLL = 0.005


def python_running(module: str) -> list[str]:
    """The command line of one, with the very gradlint that is running here.

    The checked project's folder stays off its path, or the project's `yaml.py` would be taken for a library.
    """
    code = (
        "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; import gradlint; del sys.path[0]; "
        f"import {module} as m; m.serve()"
    )
    return [sys.executable, "-c", code, str(PACKAGE.parent)]


def can_fork() -> bool:
    """Only in the linter's own process, where one thread lints, another waits, and no model is loaded."""
    return sys.platform == "linux" and threading.active_count() <= 2 and "torch" not in sys.modules


def start(module: str) -> Process:
    if can_fork():
        return Fork(module)
    pipe = subprocess.PIPE
    return subprocess.Popen(python_running(module), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)


class Fork:
    """A copy of this process, which so need not import anything again. It is used as a `Popen` is."""

    def __init__(self, module: str) -> None:
        (its_input, stdin), (stdout, its_output) = os.pipe(), os.pipe()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about the thread that waits
            self._pid = os.fork()
        if not self._pid:
            _serve(module, its_input, its_output)
        os.close(its_input)
        os.close(its_output)
        self.stdin, self.stdout = os.fdopen(stdin, "wb"), os.fdopen(stdout, "rb")
        self._status: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        end = time.monotonic() + (timeout or 0)
        while self._status is None:
            ended, status = os.waitpid(self._pid, 0 if timeout is None else os.WNOHANG)
            if ended:
                self._status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() >= end:
                raise subprocess.TimeoutExpired(str(self._pid), timeout or 0)
            else:
                time.sleep(SECONDS_PER_POLL)
        return self._status

    def kill(self) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)


Process = subprocess.Popen[bytes] | Fork


def _serve(module: str, stdin: int, stdout: int) -> None:
    """It keeps no other pipe open, so that each helper sees the end of its input when the parent dies."""
    try:
        for number, file in enumerate((stdin, stdout, os.open(os.devnull, os.O_WRONLY))):
            os.dup2(file, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        streams = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w")  # they stay open while this holds them
        sys.stdin, sys.stdout, sys.stderr = streams
        import_module(module).serve()
    finally:
        os._exit(0)
