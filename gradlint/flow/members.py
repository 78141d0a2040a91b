"""Reading and writing attributes."""

from __future__ import annotations

from dataclasses import replace

from gradlint.core import facts
from gradlint.flow import calls, conditions, imports, models, paths, statements, tensors
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.values import (
    NONE,
    Class,
    Cond,
    Either,
    Func,
    Grad,
    Graph,
    Map,
    Namespace,
    Obj,
    Param,
    Ref,
    Source,
    Super,
    Tensor,
    Value,
    join_all,
    options,
    unknown,
)
from gradlint.syntax import tree


def read(m: Machine, holder: Value, name: str, site: tree.Node) -> Value:
    match holder:
        case Obj():
            return own(m, holder, name, site) or _unseen(m, holder, name, site)
        case Ref() if facts.of_attribute(name) == "asks-deepspeed" and name.isupper():
            return conditions.about_deepspeed()
        case Ref():
            return Ref(f"{holder.name}.{name}")
        case Namespace():
            return imports.member(m, holder, name)
        case Tensor() | Param() | Grad():
            return tensors.attribute(m, holder, name, site)
        case Class() | Super():
            return own(m, holder, name, site) or unknown()
        case Map() if holder.is_record and name in holder.cells:
            return holder.cells[name]
        case Cond():
            return holder
        case Either():
            return join_all(read(m, each, name, site) for each in holder.options if each != NONE)
    return unknown()


def own(m: Machine, holder: Obj | Class | Super, name: str, site: tree.Node) -> Value | None:
    """An attribute that the source sets or defines, bound as Python binds it."""
    if isinstance(holder, Obj) and name in holder.attrs:
        return holder.attrs[name]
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
    bound = replace(found, receiver=receiver)
    return calls.call(m, bound, Arguments(site)) if found.kind == "property" else bound


def write(m: Machine, holder: Value, name: str, value: Value, site: tree.Node) -> None:
    for target in options(holder):
        match target:
            case Param() if name == "requires_grad":
                models.set_trainable(m, target, value, site)
            case Param() if name == "grad":
                guard = paths.Guard(target.identity, "grad")
                m.path = m.path - {(guard, True), (guard, False)} | {(guard, value != NONE)}
            case Tensor() | Obj() if name == "requires_grad" and tensors.changes_in_place(target):
                if isinstance(site, tree.Attribute):
                    statements.rebind(m, site.value, target, tensors.made_leaf(target))
            case Obj():
                m.state.set(target.attrs, name, value)
                if target.is_module:
                    models.adopt(target, value)
            case Class():
                m.state.set(target.cells, name, value)
            case Namespace():
                m.state.set(target.scope.cells, name, value)
            case Map():
                m.state.set(target.cells, name, value)


def _unseen(m: Machine, holder: Obj, name: str, site: tree.Node) -> Value:
    """An attribute that the source does not set. Its name may be a library's API."""
    effect = facts.of_attribute(name)
    if effect == "weight" and holder.graph is not Graph.NONE:
        return Param(holder, name, site, identity=(holder, name))
    if effect == "settings":
        return holder.parts.setdefault(name, Obj(graph=Graph.NONE))
    if effect == "training":
        return conditions.about(paths.TRAINING)
    if effect == "unwrap" and (models.is_wrapped(m, holder, name)):
        return holder
    if (
        effect == "model-output"
        and holder.graph is not Graph.NONE
        and not holder.is_module
        and not holder.cls
    ):
        return tensors.attribute(m, tensors.of(m, holder, site), name, site)
    if facts.of_operation(name) in ("size", "metadata") and name != "requires_grad":
        return holder.parts.setdefault(name, Obj(graph=Graph.NONE))
    return holder.part(name)
