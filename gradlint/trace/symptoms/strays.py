"""Parameters that get gradients and are in no optimizer, and optimizers that hold what is no longer used."""

from __future__ import annotations

from typing import NamedTuple

from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted
from gradlint.trace.lines.frames import CallOrigin
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry, OptimizerRecord
from gradlint.trace.records.log import BACKWARD, named, part
from gradlint.trace.run import Watcher


class StrayCause(NamedTuple):
    """Why a parameter with gradients is in no optimizer."""

    code: str
    message: str
    span: Span | None = None  # None for the optimizer's own line


class StrayParameterWatcher(Watcher):
    def conclude(self) -> None:
        if not self._strays():
            return
        self.run.find_optimizers()
        groups: dict[tuple[OptimizerRecord, object], tuple[BackwardRecord, list[LeafEntry]]] = {}
        stepped = [(done, done.next) for done in self.ledger.passes.values() if done.next]
        for entry in self._strays():
            for done, record in [each for each in stepped if (each[0].reached or 0) & entry.bit][:1]:
                made = _origin(entry, record)
                is_placed = _is_later(made, record) or _is_unregistered(entry)
                key = made.span if made and is_placed else entry.layer and entry.layer.model
                groups.setdefault((record, key), (done, []))[1].append(entry)
        by_cause: dict[tuple[StrayCause | None, OptimizerRecord], tuple[BackwardRecord, list[LeafEntry]]] = {}
        for (record, _), (done, entries) in groups.items():
            by_cause.setdefault((_cause(entries, record, done), record), (done, []))[1].extend(entries)
        for (cause, record), (done, entries) in by_cause.items():
            self._report(cause, entries, record, done)

    def _strays(self) -> list[LeafEntry]:
        return [e for e in self.ledger.entries if e.is_parameter and e.reached and not (e.held or e.by_hand)]

    def _report(
        self,
        cause: StrayCause | None,
        entries: list[LeafEntry],
        record: OptimizerRecord,
        done: BackwardRecord,
    ) -> None:
        first, what, taken = entries[0], part(entries), record.span or done.span
        evidence = (
            f"{named(entries)} got gradients, and were in no optimizer in {counted(record.steps, 'step')}"
        )
        if is_idle := _is_idle(record, done):
            evidence += "; this loss reached nothing that the optimizer holds"
        places = [record.made_at, *dict.fromkeys(entry.born_at for entry in entries)]
        places.append(first.unfrozen.span if first.unfrozen else None)
        for code in ("GL302", "GL303", "GL304", "GL305"):
            self.log.note(code, Weight.SYMPTOM, evidence, *places)
        if cause is None:
            self.log.fault("GL302", "unfrozen", taken, evidence, Severity.NOTE, about=places, what=what)
            return
        self.log.explained.update(entries, (e for e in record.entries if is_idle or not e.layer))
        other = (
            (record.made_at, "the optimizer takes its parameters here")
            if cause.span
            else (first.born_at, "made here")
        )
        way = [other, (done.span, BACKWARD)]
        about = [cause.span or record.made_at]
        what = "this layer" if cause.code == "GL305" else what
        self.log.fault(cause.code, cause.message, cause.span or taken, evidence, None, way, about, what=what)


def _cause(entries: list[LeafEntry], record: OptimizerRecord, done: BackwardRecord) -> StrayCause | None:
    """None where they may be meant to stay as they are, as a loaded backbone or a perceptual loss is."""
    first, born, is_idle = entries[0], _origin(entries[0], record), _is_idle(record, done)
    models = {each.layer.model for each in record.entries if each.layer and each.has_gradient}
    is_inside = bool(first.layer and first.layer.model in models)
    is_new = all(
        (e.is_fresh or _is_added_by_a_wrapper(e, record))
        and not e.grad_is_read
        and (not e.layer or e.layer.is_training)
        for e in entries
    )
    has_stale = any(
        e.is_parameter and e.trainable and not (e.layer or e.has_gradient) for e in record.entries
    )
    has_empty_group = not record.holds_copies and [] in record.groups
    # Otherwise it optimizes an input, against a network that is meant to stay as it is.
    holds_a_model = any(e.layer and (e.layer.was_called or not e.layer.is_loose) for e in record.entries)
    is_new = is_new and (is_idle or holds_a_model)
    is_wanted = is_idle or (is_inside and (is_new or has_stale or has_empty_group or first.is_adapter))
    if born and born.in_forward and born.by_user and _is_rebuilt(entries):
        return StrayCause("GL305", "built", born.span) if is_new else None
    if born and is_wanted and _is_later(born, record):
        return StrayCause(*_how_outdated(first, born), born.span)
    if is_inside and first.unfrozen and first.unfrozen.by_user and _is_later(first.unfrozen, record):
        return StrayCause("GL303", "unfrozen", first.unfrozen.span)
    if is_new and _is_unregistered(first):
        return StrayCause("GL304", "traced-container" if first.layer else "traced-converted", first.born_at)
    if is_wanted or (is_new and born):
        return StrayCause("GL302", "wrong" if is_idle else "missing")
    return None


def _is_added_by_a_wrapper(entry: LeafEntry, record: OptimizerRecord) -> bool:
    """A library's class has put its own layer around the optimizer's model, as a loss with a head does."""
    born, layer = entry.born, entry.layer
    if (
        not (born and layer)
        or layer.is_own
        or entry.is_loaded
        or born.is_copy
        or "from_pretrained" in born.calls
    ):
        return False
    inner = [each for each in record.entries if each.layer and each.layer.model == layer.model]
    is_older = bool(inner) and all(
        each.born and each.born.span != born.span and each.born.time < born.time for each in inner
    )
    return is_older and "__init__" in born.calls and not born.in_constructor


def _is_idle(record: OptimizerRecord, done: BackwardRecord) -> bool:
    return not (done.reached or 0) & record.bits


def _origin(entry: LeafEntry, record: OptimizerRecord) -> CallOrigin | None:
    """Where it was born, unless FSDP has replaced it since the optimizer took its like."""
    is_outdated = _is_later(entry.wrapped, record) and not any(each.is_managed for each in record.entries)
    return entry.wrapped if is_outdated else entry.born


def _is_later(origin: CallOrigin | None, record: OptimizerRecord) -> bool:
    return bool(origin and record.made and origin.time > record.made.time)


def _is_rebuilt(entries: list[LeafEntry]) -> bool:
    names = [entry.name for entry in entries if entry.layer and not entry.layer.is_loose]
    return len(set(names)) < len(entries)


def _is_unregistered(entry: LeafEntry) -> bool:
    """A constructor made it, and no module that has a constructor of its own holds it."""
    return bool(entry.born and entry.born.in_constructor) and (not entry.layer or entry.layer.is_loose)


def _how_outdated(entry: LeafEntry, born: CallOrigin) -> tuple[str, str]:
    if "torch.distributed" in born.libraries:
        return "GL805", "sharding"
    if entry.is_adapter:
        return "GL303", "adapter"
    return "GL303", "copy" if born.is_copy else "traced"
