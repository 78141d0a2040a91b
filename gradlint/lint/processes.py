"""Helper processes. Each calls a module's `serve`, with pipes for its standard input and output."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any

from gradlint.core.data import PACKAGE

SECONDS_PER_POLL = 0.002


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
        self._lock = threading.Lock()  # at exit, two threads may wait for it

    def wait(self, timeout: float | None = None) -> int:
        end = time.monotonic() + (timeout or 0)
        while (status := self._poll()) is None:
            if timeout is not None and time.monotonic() >= end:
                raise subprocess.TimeoutExpired(str(self._pid), timeout)
            time.sleep(SECONDS_PER_POLL)
        return status

    def kill(self) -> None:
        with self._lock:
            if self._status is None:
                os.kill(self._pid, signal.SIGKILL)

    def _poll(self) -> int | None:
        with self._lock:
            if self._status is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
                self._status = os.waitstatus_to_exitcode(ended[1])
            return self._status


Process = subprocess.Popen[bytes] | Fork


def end(process: Process, patience: float = 0) -> int:
    """Waiting for it also makes its time count in `time gradlint`."""
    with suppress(subprocess.TimeoutExpired):
        process.wait(patience)
    process.kill()
    with suppress(OSError):
        assert process.stdin
        process.stdin.close()
    return process.wait()


def cause_of_death(process: Process) -> str:
    """Of one that has stopped answering."""
    status = end(process, patience=5)
    return str(signal.strsignal(-status)) if status < 0 else f"status {status}"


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


def send(process: Process, message: object) -> None:
    assert process.stdin
    process.stdin.write(pickle.dumps(message))
    process.stdin.flush()


def receive(process: Process) -> Any:
    assert process.stdout
    return pickle.load(process.stdout)
