"""The parser, in processes of its own. One that dies costs the file that it was reading, and is replaced."""

from __future__ import annotations

import atexit
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from queue import PriorityQueue

from gradlint.lint.processes import python_running
from gradlint.lint.stack import on_a_deep_stack

MOST_WORKERS = 8
TEXT_PER_WORKER = 400_000  # parsing less takes no longer than starting a process
MOST_MEMORY = 6 << 30  # for nesting that the text does not show, such as inside an f-string


class Died(Exception):
    """The message says how."""


@dataclass
class Job:
    task: str  # a function of `syntax.parse`
    texts: list[str]
    outcome: list[str] | Died | None = None
    done: threading.Event = field(default_factory=threading.Event)

    def result(self) -> list[str]:
        self.done.wait()
        if not isinstance(self.outcome, list):
            raise self.outcome or Died("it gave no answer")
        return self.outcome


class Workers:
    """They start as the work piles up, and end with this process."""

    def __init__(self, most: int) -> None:
        self._most, self._started = most, 0
        self._jobs: PriorityQueue[tuple[bool, int, Job]] = PriorityQueue()
        self._order, self._backlog = count(), 0

    def submit(self, task: str, texts: list[str], is_urgent: bool = False) -> Job:
        job = Job(task, texts)
        self._backlog = sum(map(len, texts)) + (0 if self._jobs.empty() else self._backlog)
        self._jobs.put((not is_urgent, next(self._order), job))
        if self._started < min(self._most, 1 + self._backlog // TEXT_PER_WORKER):
            self._started += 1
            threading.Thread(target=self._feed, daemon=True).start()
        return job

    def _feed(self) -> None:
        process = None
        while job := self._jobs.get()[-1]:
            try:
                if process is None or process.poll() is not None:
                    process = _start()
                job.outcome = _ask(process, job)
            except (Died, OSError) as cause:
                job.outcome = Died(cause)
            finally:
                job.done.set()


@cache
def workers(most: int | None) -> Workers:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Workers(most or min(cores, MOST_WORKERS))


def _start() -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    process = subprocess.Popen(python_running(__name__), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    atexit.register(_end, process)
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    """Waiting for it also makes its time count in `time gradlint`."""
    process.kill()
    process.wait()


def _ask(process: subprocess.Popen[bytes], job: Job) -> list[str]:
    assert process.stdin and process.stdout
    try:
        process.stdin.write(pickle.dumps((job.task, job.texts)))
        process.stdin.flush()
        answer: list[str] | str = pickle.load(process.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        with suppress(OSError):
            process.stdin.close()
        status = process.wait()
        raise Died(signal.strsignal(-status) if status < 0 else f"status {status}") from None
    if isinstance(answer, str):
        raise Died(answer)
    return answer


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of standard input ends it
    with suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    gc.disable()  # libcst's trees have no cycles
    try:
        on_a_deep_stack(_answer_jobs)
    finally:
        os._exit(0)


def _answer_jobs() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    while True:
        task, texts = pickle.load(sys.stdin.buffer)
        try:
            from gradlint.syntax import parse

            parse.skip_validation()
            answer: list[str] | str = list(map(getattr(parse, task), texts))
        except BaseException as error:  # a panic of libcst's is no `Exception`
            answer = repr(error)
        answers.write(pickle.dumps(answer))
        answers.flush()
        gc.collect(0)
