"""Ranks that the program starts by itself: with `torch.multiprocessing`, or by running itself again, as
Lightning does. Each is traced, and the process that started them reports for all."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradlint.cli.job import Terminated, Tracing
from gradlint.cli.program import Program
from gradlint.cli.ranks import Rank
from gradlint.trace.lines.stacks import drop_our_frames
from gradlint.trace.startup import AfterImport, Stop

SPAWN = "torch.multiprocessing.spawn"


class Children:
    def __init__(self, program: Program, rank: Rank, tracing: Tracing) -> None:
        self._program, self._rank, self._tracing = program, rank, tracing

    def watch(self) -> None:
        """For the rest of this process's life."""
        _wrap(subprocess.Popen, "__init__", self._open)
        AfterImport(SPAWN, self._watch_spawn).start()

    def _watch_spawn(self, module: Any) -> None:
        _wrap(module, "start_processes", self._start_processes)
        _wrap(module.ProcessContext, "join", self._join)
        package = vars(sys.modules["torch.multiprocessing"])
        if "start_processes" in package:  # torch was imported before gradlint
            package["start_processes"] = module.start_processes

    def _open(
        self, original: Callable[..., None], process: object, /, args: Any, *more: Any, **options: Any
    ) -> None:
        words, number = (
            list(map(str, args)) if isinstance(args, list) else [],
            (options.get("env") or {}).get("LOCAL_RANK"),
        )
        is_rank = (
            words[:1] == [sys.executable]
            and str(number).isdecimal()
            and self._program.is_started_by(words[1:])
        )
        if is_rank and (board := self._rank.expect(1)):
            args = [sys.executable, "-m", "gradlint.cli.children", board, number, *words[1:]]
        original(process, args, *more, **options)

    def _start_processes(
        self,
        original: Callable[..., Any],
        /,
        fn: Any,
        args: Any = (),
        nprocs: int = 1,
        *more: Any,
        **options: Any,
    ) -> Any:
        if board := self._rank.expect(nprocs):
            fn = SpawnedRank(board, fn, self._tracing)
        return original(fn, args, nprocs, *more, **options)

    def _join(self, original: Callable[..., bool], /, *args: Any, **kwargs: Any) -> bool:
        """What comes after ranks that were stopped early would miss their results."""
        is_over = original(*args, **kwargs)
        if is_over and (when := self._rank.stopped()):
            raise Stop(when)
        return is_over


@dataclass
class SpawnedRank:
    """Takes the place of the function that `torch.multiprocessing` runs in each process."""

    board: str
    function: Callable[..., object]
    inherited: Tracing | None = None  # by a process that is forked

    def __reduce__(self) -> tuple[object, ...]:
        return SpawnedRank, (self.board, self.function)

    def __call__(self, number: int, *args: Any) -> None:
        if self.inherited:
            self.inherited.abandon()
        rank = Rank.started_by_the_program(self.board, number)
        tracing = Tracing(rank.job, self.inherited.find_cell if self.inherited else None, rank.tell_progress)
        tracing.begin()
        error = tracing.around(lambda: self.function(number, *args))
        rank.leave(tracing.trace, str(error) if isinstance(error, Stop) else "")
        if isinstance(error, Terminated):
            sys.exit(1)
        if error and not isinstance(error, Stop):
            drop_our_frames(error)
            raise error


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


def _run_again(board: str, number: str, *args: str) -> int:
    is_module = args[0] == "-m"
    program = Program(args[is_module], args[is_module + 1 :], is_module)
    rank = Rank.started_by_the_program(board, int(number))
    tracing = Tracing(rank.job, program.find_cell, rank.tell_progress)
    tracing.begin()
    error = tracing.around(program.run)
    failed = not isinstance(error, Stop) and program.show_ending(error)
    return rank.conclude(tracing.trace, failed)


if __name__ == "__main__":
    sys.exit(_run_again(*sys.argv[1:]))
