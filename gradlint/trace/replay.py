"""Running code under the tracer for a few steps, and leaving the process as it was."""

from __future__ import annotations

import dis
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from io import IOBase
from types import CodeType, FrameType
from typing import Any

import psutil
import torch

from gradlint.core import facts
from gradlint.core.finding import Finding, Span
from gradlint.core.observation import Trace
from gradlint.core.text import listed
from gradlint.trace import tree
from gradlint.trace.frames import CellFinder, outwards
from gradlint.trace.guard import Guard, time_limit
from gradlint.trace.snapshot import CannotReplay, Snapshot
from gradlint.trace.startup import Stop, handling
from gradlint.trace.tracer import Tracer

MOST_IDLE_PASSES = 8
MOST_IDLE_SECONDS = 60.0
REMOTE_LOGGERS = ("wandb", "mlflow", "comet_ml", "neptune", "clearml")


@dataclass
class Replay:
    trace: Trace
    ending: str = "ran to its end"
    not_undone: list[str] = field(default_factory=list)


class _Interrupts:
    """A handler that lets Ctrl-C stop the replayed code, and never the work before and after it."""

    has_come = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if any(each.f_code is _Interrupts.run.__code__ for each in outwards(frame)):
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
) -> Replay:
    _check_room_for_copies(code, namespace)
    iterators = [name for name in _names(code, "LOAD") if _is_consumable(namespace.get(name))]
    tracer = Tracer(suspected, steps, MOST_IDLE_PASSES, find_cell, start)
    guard, outcome = Guard(tracer.frames), Replay(tracer.trace)
    counts = [0]

    def is_progressing() -> bool:
        counts.append(tracer.trace.steps)
        return counts[-1] > counts[-2]

    error: BaseException | None = None
    snapshot, interrupts = Snapshot(namespace, hidden), _Interrupts()
    with handling(signal.SIGINT, interrupts):
        try:
            snapshot.push_on()
            _reopen_finished_fits(namespace)
            tracer.start()
            with guard.active(), time_limit(MOST_IDLE_SECONDS, is_progressing):
                interrupts.run(code, namespace)
        except BaseException as raised:
            error = raised
        finally:
            try:
                tracer.stop(error)
            finally:
                outcome.not_undone = snapshot.restore()
    if error is not None:
        outcome.ending = _ending(error)
    if iterators:
        outcome.not_undone.append(f"items may have been taken from {listed(iterators)}")
    if files := guard.left_behind():
        outcome.not_undone.append(f"the replay created or changed {listed(files)}")
    if loggers := [name for name in REMOTE_LOGGERS if name in sys.modules]:
        outcome.not_undone.append(f"anything that the cell logged to {listed(loggers)} stays logged")
    return outcome


def _ending(error: BaseException) -> str:
    if isinstance(error, Stop):
        return f"was stopped {error}"
    if isinstance(error, KeyboardInterrupt):
        return "was interrupted"
    return f"raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _is_consumable(value: object) -> bool:
    return isinstance(value, Iterator) and not (
        isinstance(value, IOBase) and (value.closed or value.writable())
    )


def _reopen_finished_fits(namespace: dict[str, Any]) -> None:
    """A Lightning Trainer that has reached its limits would take no step. The rollback puts them back."""
    for value in namespace.values():
        classes = (facts.for_call(f"{each.__module__}.{each.__name__}.fit") for each in type(value).__mro__)
        if any(fact and fact.effect == "fit" for fact in classes) and value.global_step:
            value.fit_loop.max_epochs = value.fit_loop.epoch_loop.max_steps = -1


def _names(code: CodeType, action: str) -> list[str]:
    wanted = (f"{action}_NAME", f"{action}_GLOBAL")
    return list(dict.fromkeys(each.argval for each in dis.get_instructions(code) if each.opname in wanted))


def _check_room_for_copies(code: CodeType, namespace: dict[str, Any]) -> None:
    """A cell that builds a model anew would hold it beside the old one, which the snapshot keeps alive."""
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
