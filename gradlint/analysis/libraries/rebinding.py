"""A variable or an attribute gets a new model, while an optimizer may still have the old one's weights."""

from __future__ import annotations

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Optimizes, Superseded
from gradlint.analysis.domain.values import NONE, Obj, Source, Value, unknown
from gradlint.analysis.python.machine import Machine
from gradlint.syntax import tree

UNSHARED = object()  # on an unknown that is unpickled or copied


def unshared() -> Obj:
    """An unknown object that has no weight in common with an older one."""
    made = unknown()
    made.attrs[UNSHARED] = NONE
    return made


def note(m: Machine, target: tree.Node, heir: Obj, site: tree.Node) -> None:
    """Before the assignment. A model that the source builds may have been given parts of the old one."""
    root = structure.lineage(heir)[0]
    is_new = UNSHARED in root.attrs or (root.is_module and root.source in (Source.BUILT, Source.LOADED))
    if is_new and (settings := m.history.every(Optimizes)) and settings[0].time < root.born:
        for old in structure.modules_in(_held_by(m, target) or NONE, depth=0):
            if old.born < root.born:
                m.record(Superseded(site, m.path, heir), old)


def _held_by(m: Machine, place: tree.Node) -> Value | None:
    if isinstance(place, tree.Name):
        return m.frame.scope.cells.get(place.id)
    if isinstance(place, tree.Attribute) and isinstance(holder := _held_by(m, place.value), Obj):
        return holder.attrs.get(place.name) or holder.parts.get(place.name)
    return None
