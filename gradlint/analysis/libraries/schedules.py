"""Learning-rate schedulers: which optimizer each is for, and how long it lasts."""

from __future__ import annotations

from gradlint.analysis.domain import amounts
from gradlint.analysis.domain.joins import unwrapped
from gradlint.analysis.domain.marks import Scheduled
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import NONE, Const, Obj, options
from gradlint.analysis.libraries import kinds
from gradlint.analysis.libraries.effects import LibraryCall
from gradlint.analysis.python.machine import Machine


def note(m: Machine, call: LibraryCall, made: Obj) -> None:
    """Nothing, unless the call makes a scheduler."""
    given = call.for_property("scheduler", "optimizer")
    for optimizer in (each for each in options(unwrapped(given or NONE)) if isinstance(each, Obj)):
        length = call.for_property("schedule-length", "length")
        lengths = tuple(map(amounts.factors, flattened([length] if length else [])))
        counts_batches = call.for_property("schedule-length", "batches") not in (None, NONE, Const(1))
        made.attrs[kinds.SCHEDULES] = NONE
        m.record(Scheduled(call.site, m.path, optimizer, lengths, counts_batches), made)
