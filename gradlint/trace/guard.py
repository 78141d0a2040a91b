"""Stops a replay before it does to the world what a rollback could not undo."""

from __future__ import annotations

import http.client
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from itertools import islice
from typing import Any

import torch

from gradlint.core import facts
from gradlint.trace.frames import Frames, outwards, package_of
from gradlint.trace.intercept import wrap
from gradlint.trace.startup import Stop, handling

DELETIONS = ("os.remove", "os.rmdir", "os.truncate", "shutil.rmtree")
PROCESSES = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.forkpty")
WATCHED = frozenset({"open", "os.mkdir", "os.rename", *DELETIONS, *PROCESSES})
NATIVE_WRITERS = (
    ("safetensors.torch", "serialize_file"),
    ("torch.jit", "RecursiveScriptModule.save"),
    ("tokenizers", "Tokenizer.save"),
    ("pandas", "DataFrame.to_parquet"),  # it empties the file before Arrow's writer starts
    ("pyarrow.parquet", "ParquetWriter.__init__"),
    ("pyarrow.feather", "write_feather"),
)
MOST_FILES_SCANNED = 20_000
_guards: list[Guard] = []


class Guard:
    """New files and appended logs are let through, since loggers make them before training starts."""

    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.touched: dict[str, bool] = {}  # path -> whether the replay created it
        self._process = os.getpid()
        # Threads that were already at work, such as the kernel's own, are not part of the replay.
        self._bystanders = set(threading.enumerate()) - {threading.current_thread()}
        self._folder, self._began = os.getcwd(), time.time() - 0.02  # files get a coarser clock

    @contextmanager
    def active(self) -> Iterator[None]:
        _install()
        with ExitStack() as stack:
            # These write from C++ and Rust, which Python's audit events do not cover.
            wrap(stack, torch.serialization, "_open_zipfile_writer", self._save)
            for module, path in NATIVE_WRITERS:
                *owners, name = path.split(".")
                if module in sys.modules:
                    wrap(stack, reduce(getattr, owners, sys.modules[module]), name, self._save_file)
            wrap(stack, http.client.HTTPConnection, "putrequest", self._request)
            for client in filter(None, map(sys.modules.get, ("httpx", "httpx2"))):
                wrap(stack, client.Client, "send", self._request)
            _guards.append(self)
            stack.callback(_guards.remove, self)
            yield

    def left_behind(self) -> list[str]:
        """The files that were let through, and any nearby that changed in a way that was not seen."""
        nearby = islice(_files_below(self._folder), MOST_FILES_SCANNED)
        changed = (path for path in nearby if os.path.isfile(path) and os.path.getmtime(path) > self._began)
        found = dict.fromkeys([*self.touched, *changed])
        return [path for path in found if os.path.isfile(path) and not _is_scratch(path)]

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in PROCESSES:
            callers = (f for f in outwards(sys._getframe(2)) if package_of(f) not in sys.stdlib_module_names)
            caller = next(callers, None)
            # Libraries start compilers and probes of their own; only the user's commands are a risk.
            if caller and (self.frames.is_user(caller) or package_of(caller) in ("IPython", "ptyprocess")):
                raise Stop("before a shell command")
            return
        if isinstance(args[0], int) or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        path = os.path.abspath(os.fsdecode(args[0]))
        if any(
            frame.f_code.co_name in facts.words("save") and not self.frames.is_user(frame)
            for frame in outwards(sys._getframe())
        ):
            raise Stop("before writing a checkpoint")
        if event == "os.rename":
            target = os.path.abspath(os.fsdecode(args[1]))
            self._protect(path, "moving")
            self._protect(target, "overwriting")
            self.touched[target] = True
        elif event in DELETIONS:
            self._protect(path, "deleting")
        elif not os.path.lexists(path):
            self.touched[path] = True
        elif event == "open" and args[2] & os.O_APPEND:
            self.touched.setdefault(path, False)
        elif event == "open" and not args[2] & os.O_EXCL and os.path.isfile(path):
            self._protect(path, "overwriting")

    def _protect(self, path: str, verb: str) -> None:
        if os.path.lexists(path) and not self.touched.get(path) and not _is_scratch(path):
            raise Stop(f"before {verb} {path}")

    def is_replaying(self) -> bool:
        return os.getpid() == self._process and threading.current_thread() not in self._bystanders

    def _save(self, save: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
        is_file = isinstance(target, str | os.PathLike) or hasattr(target, "name")
        return self._save_file(save, target, *args, **kwargs) if is_file else save(target, *args, **kwargs)

    def _save_file(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_replaying():
            raise Stop("before writing a checkpoint or data file")
        return save(*args, **kwargs)

    def _request(self, send: Callable[..., Any], client: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if self.is_replaying() and getattr(request, "method", request) not in ("GET", "HEAD"):
            raise Stop("before an upload")
        return send(client, request, *args, **kwargs)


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


def _files_below(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.join(parent, name) for name in files if not name.endswith(".ipynb"))


def _is_scratch(path: str) -> bool:
    return "__pycache__" in path or (
        path.endswith(".lock") and not (os.path.isfile(path) and os.path.getsize(path))
    )


@cache
def _install() -> None:
    """An audit hook cannot be removed, so there is one for the process, idle between replays."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _guards and event in WATCHED and _guards[-1].is_replaying():
            _guards[-1].audit(event, args)

    sys.addaudithook(hook)
