"""Running code under the tracer for a few steps, and leaving the session and the disk as they were."""

from __future__ import annotations

import dis
import importlib
import io
import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

import psutil
import torch

from gradlint.core import facts
from gradlint.core.finding import Finding, Span
from gradlint.core.observation import Trace
from gradlint.trace.hooks import internals, tree
from gradlint.trace.lines.frames import CellFinder, outwards
from gradlint.trace.replay import trackers
from gradlint.trace.replay.disk import DiskGuard
from gradlint.trace.replay.gates import CallGates
from gradlint.trace.replay.halt import CannotReplay, ReplayStopper, time_limit
from gradlint.trace.replay.outside import confine
from gradlint.trace.replay.snapshot import Snapshot
from gradlint.trace.startup import Stop, handling
from gradlint.trace.tracer import Tracer

MOST_IDLE_PASSES = 8
MOST_IDLE_SECONDS = 60.0


@dataclass
class ReplayResult:
    trace: Trace
    ending: str = "ran to its end"
    stopped_at: Span | None = None
    not_undone: list[str] = field(default_factory=list)

    @property
    def is_held_back(self) -> bool:
        """Whether it was stopped before a step that cannot be undone."""
        return self.ending.startswith("was stopped before")


class _InterruptHandler:
    """A handler that lets Ctrl-C stop the replayed code, and never the work before and after it."""

    has_come = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if any(each.f_code is _InterruptHandler.run.__code__ for each in outwards(frame)):
            raise KeyboardInterrupt

    def run(self, code: CodeType, namespace: dict[str, Any]) -> None:
        if self.has_come:
            raise KeyboardInterrupt
        exec(code, namespace)


def replay(
    code: CodeType,
    namespace: dict[str, Any],
    hidden: Iterable[str],
    suspected: Sequence[Finding],
    steps: int,
    find_cell: CellFinder,
    start: Span,
) -> ReplayResult:
    """`hidden` names the shell's own variables."""
    _check_room_for_copies(code, namespace)
    importlib.import_module(internals.DYNAMO)  # the first optimizer would, during the replay
    tracer = Tracer(suspected, steps, MOST_IDLE_PASSES, find_cell, start)
    halt, outcome = ReplayStopper(tracer.frames), ReplayResult(tracer.trace)
    gates, disk = CallGates(halt), DiskGuard(halt)
    gates.add(io.open, disk.open)
    with _or_no_replay(), internals.unseen_by_modes():
        gates.search()
        snapshot = Snapshot(halt, gates, code, namespace, hidden)
    interrupts = _InterruptHandler()
    with handling(signal.SIGINT, interrupts), ExitStack() as rollback:
        rollback.callback(disk.clean_up)
        rollback.callback(lambda: outcome.not_undone.extend(snapshot.restore()))
        rollback.callback(halt.end)
        rollback.callback(snapshot.drop_new_objects)
        rollback.callback(halt.stop_insisting)
        # Even if the tracer fails, since compiling fills caches on the disk.
        rollback.enter_context(torch.compiler.set_stance("force_eager"))
        with _or_no_replay():
            snapshot.hand_over()
            _reopen_finished_fits(namespace)
            trackers.replace_current_run(halt)
            confine(halt, disk.audits)
            gates.install()
        halt.is_armed = True
        outcome.ending = _run(tracer, halt, partial(interrupts.run, code, namespace))
        outcome.stopped_at = halt.at
    return outcome


@contextmanager
def _or_no_replay() -> Iterator[None]:
    try:
        yield
    except CannotReplay:
        raise
    except Exception as error:  # an object may do anything when it is looked at
        raise CannotReplay(f"the session could not be saved ({type(error).__name__}: {error})") from error


def _run(tracer: Tracer, halt: ReplayStopper, cell: Callable[[], None]) -> str:
    """Says how it ended. The error is not kept, since its traceback holds the replay's tensors."""
    counts = [0]

    def is_progressing() -> bool:
        counts.append(tracer.trace.steps)
        return counts[-1] > counts[-2]

    try:
        tracer.start()
        with time_limit(MOST_IDLE_SECONDS, is_progressing):
            copy_context().run(cell)
    except BaseException as error:
        # A `finally` that saves may have been stopped on the way out of the error that matters.
        is_masked = isinstance(error, Stop) and isinstance(error.__context__, RuntimeError)
        tracer.stop(error.__context__ if is_masked else error)
        return f"was stopped {halt.reason}" if halt.reason else _ending(error)
    tracer.stop(Stop(halt.reason) if halt.reason else None)
    return f"was stopped {halt.reason}" if halt.reason else "ran to its end"


def _ending(error: BaseException) -> str:
    if isinstance(error, Stop):
        return f"was stopped {error}"
    if isinstance(error, KeyboardInterrupt):
        return "was interrupted"
    return f"raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _reopen_finished_fits(namespace: dict[str, Any]) -> None:
    """A Lightning Trainer that has reached its limits would take no step. The rollback puts them back."""
    for value in namespace.values():
        classes = (facts.for_call(f"{each.__module__}.{each.__name__}.fit") for each in type(value).__mro__)
        if any(fact and fact.kind == "fit" for fact in classes) and value.global_step:
            value.fit_loop.max_epochs = value.fit_loop.epoch_loop.max_steps = -1


def _check_room_for_copies(code: CodeType, namespace: dict[str, Any]) -> None:
    """A cell that builds a model anew would hold it beside the old one, which may be freed only later."""
    first_uses: dict[str, str] = {}
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_NAME", "STORE_NAME"):
            first_uses.setdefault(each.argval, each.opname)
    rebuilt = [namespace.get(name) for name, use in first_uses.items() if use == "STORE_NAME"]
    parameters = {
        id(p): p for model in rebuilt if isinstance(model, torch.nn.Module) for p in tree.parameters(model)
    }
    sizes: Counter[torch.device] = Counter()
    for parameter in parameters.values():
        sizes[parameter.device] += parameter.numel() * parameter.element_size()
    for device, size in sizes.items():
        if device.type != "meta" and size > _free_bytes(device):
            raise CannotReplay(f"the cell builds a model, and a second copy would not fit on {device}")


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return int(psutil.virtual_memory().available)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
