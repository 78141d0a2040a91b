"""The processes that judge files. One that dies costs the file that it was reading, and is replaced.

They keep a crash of libcst away from the rest of the run. On Linux they are forked, which saves each of them
its imports.
"""

from __future__ import annotations

import atexit
import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue

from gradlint.core import facts
from gradlint.core.survey import Progress
from gradlint.lint import processes
from gradlint.lint.cache import edition
from gradlint.lint.stack import on_a_deep_stack
from gradlint.lint.tasks import Claim, Outcome, Setting, Task
from gradlint.sources.reading import Unreadable, refusal

MOST_WORKERS = 8
TEXT_PER_WORKER = 100_000  # judging less takes no longer than starting a process
FILES_PER_WORKER = 20  # the same, before their sizes are known
MOST_MEMORY = 6 << 30  # for nesting that the text does not show, such as inside an f-string


class Worker:
    def __init__(self) -> None:
        self.lock = threading.Lock()  # it serves one run at a time
        self._start()

    def _start(self) -> None:
        self._process = processes.start(__name__)
        self._setting: Setting | None = None  # the one that it has been sent
        atexit.register(processes.end, self._process)

    def perform(self, setting: Setting, task: Task, lethal: dict[Path, str]) -> Outcome:
        """If it dies on a file that the task imports, the task is tried again without that file."""
        reading = None
        try:
            news = None if setting is self._setting else setting
            processes.send(self._process, (news, replace(task, lethal=dict(lethal))))
            self._setting = setting
            while isinstance(answer := processes.receive(self._process), Path | None):
                reading = answer
        except (OSError, EOFError, pickle.UnpicklingError):
            answer = processes.cause_of_death(self._process)
        if isinstance(answer, Outcome):
            answer.has_failed |= bool(lethal)
            return answer
        processes.end(self._process)
        self._start()
        cause = f"the parser's process died on it ({answer})"
        if reading:
            lethal[reading] = cause
            return self.perform(setting, task, lethal)
        return Outcome([Claim(refusal(task.file, Unreadable(cause)))], has_failed=True)


class Pool:
    """Its workers start as the work piles up, and end with this process."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._workers: list[Worker] = []

    def prepare(self, files: int) -> None:
        """Have workers start while the files are read."""
        self._hire(1 + files // FILES_PER_WORKER)

    def perform(self, setting: Setting, tasks: list[Task], progress: Progress) -> list[Outcome]:
        """The largest go first, so that the workers end together."""
        sizes = [sum(len(chunk.python) for chunk in task.chunks or ()) for task in tasks]
        waiting = iter(sorted(range(len(tasks)), key=lambda number: -sizes[number]))
        finished: SimpleQueue[tuple[int, Outcome] | Exception] = SimpleQueue()
        lethal: dict[Path, str] = {}

        def feed(worker: Worker) -> None:
            try:
                with worker.lock:
                    for number in waiting:
                        finished.put((number, worker.perform(setting, tasks[number], lethal)))
            except Exception as error:
                finished.put(error)

        self._hire(1 + sum(sizes) // TEXT_PER_WORKER)
        for worker in self._workers:  # an executor's threads would finish the run after Ctrl-C
            threading.Thread(target=feed, args=[worker], daemon=True).start()
        outcomes: dict[int, Outcome] = {}
        while len(outcomes) < len(tasks):
            progress("judging", len(outcomes), len(tasks))
            if isinstance(answer := finished.get(), Exception):
                raise answer
            outcomes.update([answer])
        return [outcomes[number] for number in range(len(tasks))]

    def _hire(self, wanted: int) -> None:
        missing = min(wanted, self._most) - len(self._workers)
        if missing > 1 and processes.can_fork():
            _load_for_all()
        self._workers += [Worker() for _ in range(missing)]


def _load_for_all() -> None:
    """What each worker would load for itself."""
    gc.disable()
    import_module("gradlint.lint.judging")
    import_module("gradlint.syntax.parsing")
    facts.built_in()
    edition()
    gc.freeze()  # so that no collection makes a worker copy the pages that it shares
    gc.enable()


@cache
def workers(most: int | None) -> Pool:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Pool(most or min(cores, MOST_WORKERS))


def serve() -> None:
    gc.set_threshold(1_000_000, 1_000)  # most objects stay, or die young, so each is looked at only once
    live_for(_perform_tasks)


def live_for(work: Callable[[], None]) -> None:
    """The life of a process that parses."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of standard input ends it
    with suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    try:
        on_a_deep_stack(work)
    finally:
        os._exit(0)


def _perform_tasks() -> None:
    from gradlint.lint.judging import Judging

    answers, sys.stdout = sys.stdout.buffer, sys.stderr

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    while True:
        setting, task = pickle.load(sys.stdin.buffer)
        try:
            if setting:
                judging = Judging(setting, announce=send)
            send(judging.perform(task))
        except BaseException as error:  # a panic of libcst's is no `Exception`
            send(repr(error))
