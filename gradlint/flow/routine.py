"""Code that a large project calls from everywhere: base classes, common layers, settings and logging.

It can be nine tenths of all that runs. A costly function that has been routine in several entries is from
then on taken for a library's, except in a script's own run.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradlint.core.events import Certainty, Event, WeightUse
from gradlint.flow import conditions, distributed, library, marks, models, tensors
from gradlint.flow.machine import Arguments, Experience, Extent, Machine
from gradlint.flow.values import NONE, Func, Grad, Graph, Manager, Obj, Param, Tensor, Value, unknown

PROOF_ENTRIES = 4
PROOF_STEPS = 1_000
SHORT = 8  # steps a call; such a function is always followed
ROUTINE_MARKS = {
    *(marks.Constructed, marks.Adopted, marks.Stored, marks.Loaded, marks.Written, marks.Hooked),
    *(marks.InputsAttached, marks.Listed, marks.Mode, marks.Called, marks.Altered, marks.Escaped),
}


def is_proven(m: Machine, function: Func, args: Arguments) -> bool:
    seen = m.experience.get(function.node)
    if not (seen and seen.is_routine) or (m.is_in_a_script and not m.importing):
        return False
    is_costly = seen.entries > PROOF_ENTRIES and seen.steps >= max(PROOF_STEPS, SHORT * seen.calls)
    return is_costly and not _is_special(args.values)


def call(m: Machine, function: Func, args: Arguments) -> Value:
    """In the place of following it."""
    receiver = function.receiver
    if isinstance(receiver, Obj) and receiver.is_module and function.node.name == "forward":
        return tensors.through_module(m, receiver, args.values, args.site)
    models.escape(m, [receiver or NONE], args.site)
    return library.opaque(m, args, callee=receiver if isinstance(receiver, Obj) else unknown())


def note(m: Machine, function: Func, result: Value, before: Extent) -> None:
    """Count a call that has been followed. A closure differs with what it holds, and is not counted."""
    seen = m.experience.get(function.node) or m.experience.setdefault(function.node, Experience())
    if not seen.is_routine or function.scope.parent:
        return
    entry = m.frames[0].start.time
    seen.entries += entry != seen.last_entry
    seen.calls, seen.steps, seen.last_entry = seen.calls + 1, seen.steps + m.steps - before.steps, entry
    seen.is_routine = (
        all(_is_only_possible(event) for event, _ in m.program.events[before.events :])
        and m.history.kinds(before.marks) <= ROUTINE_MARKS
        and not _is_special([result])
        and not any(each.node and each.graph is Graph.NONE for each in tensors.carried([result]))
    )


def _is_only_possible(event: Event) -> bool:
    return isinstance(event, WeightUse) and event.certainty is Certainty.UNSETTLED


def _is_special(values: Iterable[Value]) -> bool:
    """Whether a finding, or the silence about one, may rest on what becomes of one of these."""
    return any(
        isinstance(each, (Param, Grad, Manager, Func))
        or (isinstance(each, Tensor) and bool(each.cuts or each.terms))
        or distributed.is_rank(each)
        or conditions.asks_deepspeed(each)
        for each in tensors.flattened(values)
    )
