"""Reading and writing attributes."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.joins import join_all, unwrapped
from gradlint.analysis.domain.values import (
    NONE,
    Class,
    Cond,
    Const,
    Either,
    Func,
    Map,
    Namespace,
    Obj,
    Ref,
    Seq,
    Source,
    Super,
    Value,
    options,
    unknown,
)
from gradlint.analysis.python import generators, imports
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree


def read(m: Machine, holder: Value, name: str, site: tree.Node) -> Value:
    if type(holder) is Obj and not holder.wraps and (found := own(m, holder, name, site)):
        return found
    if found := m.libraries.attribute(m, holder, name, site):
        return found
    match holder:
        case Obj():
            return holder.part(name)
        case Ref():
            return Ref(f"{holder.name}.{name}")
        case Namespace() if name == "__dict__":
            return holder  # its members are items too
        case Namespace():
            return generators.forced(m, imports.member(m, holder, name, site))
        case Class() | Func() if name == "__name__":
            return Const(holder.node.name, site)
        case Class() | Super():
            return own(m, holder, name, site) or unknown()
        case Map() if holder.is_record and name in holder.cells:
            return holder.cells[name]
        case Seq() if name in holder.cells:  # a named tuple
            return holder.cells[name]
        case Cond():
            return holder
        case Either():
            return join_all(read(m, each, name, site) for each in holder.options if each != NONE)
    return unknown()


def own(m: Machine, holder: Obj | Class | Super, name: str, site: tree.Node) -> Value | None:
    """An attribute that the source sets or defines, bound as Python binds it."""
    if isinstance(holder, Obj) and (name in holder.attrs or not holder.cls):
        if holder.cls and holder.is_module and holder is not m.frame.receiver:
            m.history.note_read(site, holder)
        return holder.attrs.get(name)
    receiver = holder.receiver if isinstance(holder, Super) else holder
    cls = receiver if isinstance(receiver, Class) else receiver.cls if isinstance(receiver, Obj) else None
    classes = [cls, *cls.ancestors] if cls else []
    if isinstance(holder, Super):
        after = holder.after
        classes = classes[classes.index(after) + 1 :] if after in classes else after.ancestors
    found = next((each.cells[name] for each in classes if name in each.cells), None)
    if isinstance(receiver, Obj) and receiver.source is Source.COMPUTED and not isinstance(found, Func):
        return None  # it was made out of sight, so the class's default may not hold
    if not isinstance(found, Func) or found.kind == "staticmethod":
        return found
    if found.kind == "classmethod":
        return replace(found, receiver=cls)
    if isinstance(receiver, Class):
        return found
    bound = Func(found.node, found.scope, found.owner, found.kind, found.managers, receiver, found.defaults)
    return _property(m, bound, name, site) if found.kind.endswith("property") else bound


def _property(m: Machine, getter: Func, name: str, site: tree.Node) -> Value:
    """An unknown that it gives is taken to be the same one each time."""
    value, holder = m.call(getter, Arguments(site)), getter.receiver
    if isinstance(holder, Obj) and getter.kind == "cached property":
        m.state.set(holder.attrs, name, value)
    elif isinstance(holder, Obj) and isinstance(value, Obj) and _is_unknown(value):
        return holder.parts.setdefault(f"(){name}", value)
    return value


def _is_unknown(value: Obj) -> bool:
    return value.source is Source.COMPUTED and not (
        value.node or value.parent or value.cls or value.is_module
    )


def write(m: Machine, holder: Value, name: str, value: Value, site: tree.Node) -> None:
    for target in options(unwrapped(holder)):
        if isinstance(target, (Class, Map)):
            m.state.set(target.cells, name, value)
        elif isinstance(target, Namespace):
            m.state.set(target.scope.cells, name, value)
        else:
            m.libraries.set_attribute(m, target, name, value, site)
