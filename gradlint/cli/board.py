"""A file through which the ranks on one machine share results, since a collective could hang."""

from __future__ import annotations

import errno
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from gradlint.cli.job import Job
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey

if sys.platform != "win32":
    import fcntl

PARENT = -1  # in place of a rank, for a process that starts the ranks itself
LAUNCH = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


@dataclass
class RankNotes:
    """What the ranks of one launch tell each other."""

    job: Job | None = None  # for ranks that the program starts
    expected: int = 1  # how many processes are to join
    joined: set[int] = field(default_factory=set)
    ended: set[int] = field(default_factory=set)  # their program has
    left: set[int] = field(default_factory=set)  # these have chosen their exit status
    survey: Survey = field(default_factory=Survey)
    traces: dict[int, Trace] = field(default_factory=dict)  # the latest of each
    earlier: list[Trace] = field(default_factory=list)  # of ranks whose number has been given out again
    stopped: str = ""  # when `--steps` stopped a rank that the program started
    announced: set[object] = field(default_factory=set)  # the faults told while the run went on
    reported: set[object] | None = None  # the faults shown, once there has been a report


class RankNotesFile:
    """The locked file through which the ranks on one machine share their notes.

    A lock on byte 0 guards the notes. Rank N locks byte N + 2 for as long as its process lives.
    """

    def __init__(self, rank: int, path: str = "") -> None:
        """Without a path, it is that of the launch that started this process."""
        if sys.platform == "win32":
            raise OSError("Windows has no POSIX locks")
        launcher = os.getpid() if rank == PARENT else os.getppid()
        launch = repr([os.getuid(), launcher, rank == PARENT, *map(os.environ.get, LAUNCH)])
        name = f"gradlint-ranks-{hashlib.sha256(launch.encode()).hexdigest()[:16]}"
        self.rank, self.path = rank, path or os.path.join(tempfile.gettempdir(), name)
        self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        about = os.fstat(self._file)
        if about.st_uid != os.getuid() or about.st_mode & 0o077 or about.st_nlink > 1:
            os.close(self._file)
            raise PermissionError(f"{self.path} is not private")
        with self.notes() as notes:
            if not path and not self.others_alive(notes):  # any notes are from a launch that was killed
                vars(notes).update(vars(RankNotes()))
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank + 2)
            if rank in notes.joined:  # the program starts its ranks a second time
                notes.earlier += filter(None, [notes.traces.pop(rank, None)])
                notes.expected, notes.ended, notes.left = (
                    notes.expected - 1,
                    notes.ended - {rank},
                    notes.left - {rank},
                )
            notes.joined.add(rank)

    @contextmanager
    def notes(self) -> Iterator[RankNotes]:
        """The notes, to read and change while the other ranks wait."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1)
        try:
            before = os.pread(self._file, os.fstat(self._file).st_size, 0)
            notes = pickle.loads(before) if before else RankNotes()
            yield notes
            if (after := pickle.dumps(notes)) != before:
                os.pwrite(self._file, after, 0)  # a pickle ends itself, so an older tail does no harm
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1)

    def others_alive(self, notes: RankNotes) -> set[int]:
        """Ask only while holding the notes, or two ranks could take each other's test for a life."""
        return set(filter(self._is_alive, notes.joined - {self.rank}))

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def _is_alive(self, rank: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank + 2)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, rank + 2)
        return False
