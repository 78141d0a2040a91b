"""Keeps a replay from changing the disk. Writes are swallowed, and what it creates is removed again."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Any

from gradlint.core import facts
from gradlint.trace.lines.frames import outwards
from gradlint.trace.replay import known
from gradlint.trace.replay.halt import ReplayStopper, calling_module

# Python's audit events that change the file which they get first.
CHANGES = ("os.truncate", "os.chmod", "os.chown", "os.chflags", "os.utime", "os.setxattr", "os.removexattr")
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class DiskGuard:
    def __init__(self, halt: ReplayStopper) -> None:
        self._halt = halt
        self._created: dict[str, None] = {}  # in their order
        self._swallowed: set[str] = set()
        self.audits: dict[str, Callable[..., None]] = {
            "open": self._opening,
            "os.mkdir": self._making_folder,
            "os.rename": self._moving,
            "mmap.__new__": self._using_descriptor,
            **dict.fromkeys(("os.remove", "os.rmdir"), self._deleting),
            "shutil.rmtree": partial(self._changing, "deleting"),
            **dict.fromkeys(CHANGES, partial(self._changing, "changing")),
        }

    def open(
        self, real: Callable[..., IO[Any]], /, file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        """Stands for `open`. What is opened to be written goes to a nameless file instead."""
        if isinstance(file, int) or kwargs.get("opener") or not set(mode) & set("wax"):
            return real(file, mode, *args, **kwargs)
        path = _resolved(file)
        if self._is_own(path):
            return real(file, mode, *args, **kwargs)
        self._check_for_checkpoint()
        self._swallowed.add(path)
        with self._halt.exempt():
            return real(file, mode, *args, **{**kwargs, "opener": nameless_file})

    def clean_up(self) -> None:
        """A folder stays if someone else has put a file there meanwhile."""
        for path in reversed(self._created):
            with suppress(OSError):
                (os.rmdir if os.path.isdir(path) else os.remove)(path)

    def _opening(self, file: Any, mode: str | None, flags: int) -> None:
        if isinstance(file, int):
            self._using_descriptor(file)
            return
        path = _resolved(file)
        if path in self._swallowed:
            self._halt.before(f"reading {path}, whose write it has swallowed")
        keeps_nothing = path == os.devnull or os.path.isdir(path)  # a folder gives a nameless file
        if flags & WRITES and not keeps_nothing:
            self._creating(path, "writing to", may_exist=bool(flags & os.O_EXCL))

    def _making_folder(self, file: Any, *rest: object) -> None:
        self._creating(_resolved(file), "replacing", may_exist=True)

    def _moving(self, source: Any, target: Any, *rest: object) -> None:
        source, target = _resolved(source), _resolved(target)
        self._check_for_checkpoint()
        if os.path.isdir(source) or not self._is_own(source):
            self._halt.before(f"moving {source}")
        self._creating(target, "overwriting", may_exist=False)

    def _using_descriptor(self, descriptor: int, *rest: object) -> None:
        """A known library uses only those that it has opened."""
        if descriptor != -1 and not known.is_known(calling_module(frozenset({"os"}))):
            self._halt.before("using a file descriptor")

    def _deleting(self, file: Any, folder: int) -> None:
        if folder == -1:
            self._changing("deleting", file)
        else:  # as `rmtree` does, once it has been let in
            self._using_descriptor(folder)

    def _changing(self, verb: str, file: Any, *rest: object) -> None:
        if isinstance(file, int):
            self._using_descriptor(file)
            return
        path = _resolved(file)
        exists = os.path.lexists(file) or path in self._swallowed
        if exists and (os.path.islink(file) or not self._is_own(path)):
            self._halt.before(f"{verb} {path}")

    def _creating(self, path: str, verb: str, may_exist: bool) -> None:
        self._check_for_checkpoint()
        if not os.path.lexists(path):
            self._created[path] = None
        elif not (may_exist or self._is_own(path)):
            self._halt.before(f"{verb} {path}")

    def _is_own(self, path: str) -> bool:
        """Made by the replay, or about to be in a folder of its making. A library's empty lock counts too."""
        if not os.path.lexists(path):
            return os.path.dirname(path) in self._created
        is_lock = calling_module(sys.stdlib_module_names).startswith("filelock")
        return path in self._created or (is_lock and not os.path.getsize(path))

    def _check_for_checkpoint(self) -> None:
        """A library that saves goes on to read, move and delete checkpoints, so it is not humoured."""
        for frame in outwards(sys._getframe()):
            if frame.f_code.co_name in facts.words(
                "save", without="any-value"
            ) and not self._halt.frames.is_user(frame):
                self._halt.before("writing a checkpoint")


def nameless_file(*_: object) -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def stand_in(file: Any) -> IO[Any] | None:
    """For a file that was open before the replay: one that swallows, or a second reader at the same place."""
    is_text, name = isinstance(file, io.TextIOBase), getattr(file, "name", "")
    if file.writable() and (is_text or not file.readable()):
        mode, encoding = ("w", "utf-8") if is_text else ("wb", None)
        return open(name if isinstance(name, str) else "", mode, encoding=encoding, opener=nameless_file)
    is_plain_reader = type(getattr(file, "buffer", file)) is io.BufferedReader and file.seekable()
    if not (is_plain_reader and os.path.samestat(os.stat(str(name)), os.fstat(file.fileno()))):
        return None
    place = file.tell()  # a text file refuses while it is iterated over
    reader: IO[Any] = open(name, file.mode, encoding=getattr(file, "encoding", None))  # noqa: SIM115
    reader.seek(place)
    return reader


def _resolved(file: Any) -> str:
    return os.path.realpath(os.fsdecode(file))
