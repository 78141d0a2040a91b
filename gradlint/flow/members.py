"""Reading and writing attributes."""

from __future__ import annotations

from dataclasses import replace
from difflib import get_close_matches

from gradlint.core import facts
from gradlint.flow import calls, conditions, generators, gradients, imports, in_place, models, paths, tensors
from gradlint.flow.joins import join, join_all, unwrapped
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.marks import Futile, GradRead, Loaded, Replaced, Stored, Unwrapped, Zeroed
from gradlint.flow.values import (
    NONE,
    Class,
    Cond,
    Const,
    Either,
    Func,
    Grad,
    Graph,
    Map,
    Namespace,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Super,
    Tensor,
    Value,
    options,
    unknown,
)
from gradlint.syntax import tree


def read(m: Machine, holder: Value, name: str, site: tree.Node) -> Value:
    match holder:
        case Obj(wraps=Obj() as module):
            if facts.of_attribute(name) == "unwrap" and models.is_wrapped(m, module, name):
                m.record(Unwrapped(site, m.path), module)
            return read(m, module, name, site)
        case Seq() if name in ("values", "indices") and len(holder.items.values) == 2:  # as `topk` gives
            return holder.items.values[name == "indices"]
        case Obj():
            return own(m, holder, name, site) or _unseen(m, holder, name, site)
        case Ref() if facts.of_attribute(name) == "asks-deepspeed" and name.isupper():
            return conditions.about_deepspeed()
        case Ref():
            return Ref(f"{holder.name}.{name}")
        case Namespace():
            return generators.forced(m, imports.member(m, holder, name))
        case Tensor() | Param() | Grad():
            return tensors.attribute(m, holder, name, site)
        case Class() | Super():
            return own(m, holder, name, site) or unknown()
        case Map() if holder.is_record and name in holder.cells:
            return holder.cells[name]
        case Cond():
            return holder
        case Either() if name == "requires_grad" and not any(isinstance(o, Param) for o in holder.options):
            return conditions.about(paths.Sifts(holder))
        case Either():
            return join_all(read(m, each, name, site) for each in holder.options if each != NONE)
    return unknown()


def own(m: Machine, holder: Obj | Class | Super, name: str, site: tree.Node) -> Value | None:
    """An attribute that the source sets or defines, bound as Python binds it."""
    if isinstance(holder, Obj) and (name in holder.attrs or not holder.cls):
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
    return calls.call(m, bound, Arguments(site)) if found.kind == "property" else bound


def write(m: Machine, holder: Value, name: str, value: Value, site: tree.Node) -> None:
    name = "grad" if name == "_grad" else name
    if name == "grad" and isinstance(value, Grad):  # it is handed to another model
        m.record(GradRead(site, m.path, is_shown=True), value.parameter.owner)
    for target in options(unwrapped(holder)):
        _note_futile_freeze(m, target, name, value, site)
        if name == "grad":
            m.record(Zeroed(site, m.path, None))
        match target:
            case Param() if name == "requires_grad":
                models.set_trainable(m, target, value, site)
            case Param() if name == "grad":
                guard = paths.Guard(target.identity, "grad")
                m.path = m.path - {(guard, True), (guard, False)} | {(guard, value != NONE)}
            case Param() if name == "data":
                in_place.write(m, name, replace(target, is_detached=True), value, site)
            case Tensor() | Obj() if name == "requires_grad" and (
                in_place.is_changeable(target) or target.node
            ):
                if value == Const(False):
                    tensors.released(m, target, site)
                elif isinstance(site, tree.Attribute):
                    in_place.rebind(m, site.value, target, tensors.made_leaf(m, target, site))
            case Obj():
                for each in models.candidates(target, name):
                    m.state.set(each.attrs, name, join(each.attrs.get(name, value), value))
                m.state.set(target.attrs, name, value)
                _register(m, target, name, value, site)
            case Class():
                m.state.set(target.cells, name, value)
            case Namespace():
                m.state.set(target.scope.cells, name, value)
            case Map():
                m.state.set(target.cells, name, value)


def _register(m: Machine, holder: Obj, name: str, value: Value, site: tree.Node) -> None:
    """A module registers the modules and parameters that it is given, but not those in a list or dict."""
    for option in options(value):
        if isinstance(option, Param) and facts.of_attribute(name) == "weight" and not holder.cls:
            m.record(Replaced(site, m.path, "assignment", option.owner), holder)
            m.record(Loaded(site, m.path), holder)
        if isinstance(option, (Seq, Map, Tensor)):
            if holder.is_module:
                m.record(Stored(site, m.path, name, option), holder)
        elif holder.is_module or not holder.cls:
            models.adopt(m, holder, option, site)


def _note_futile_freeze(m: Machine, target: Value, name: str, value: Value, site: tree.Node) -> None:
    if value != Const(False):
        return
    if name == "requires_grad":
        is_own = target is m.frame.receiver and bool(m.frame.function and m.frame.function.owner)
        if isinstance(target, Obj) and not is_own:
            m.record(Futile(site, m.path, "module"), target)
        elif isinstance(target, Tensor) and (owner := in_place.weight_owner(target)):
            m.record(Futile(site, m.path, "data"), owner)
    elif isinstance(target, Param) and (
        name == "trainable" or get_close_matches(name, ["requires_grad"], 1, 0.8)
    ):
        m.record(Futile(site, m.path, "misspelt", name), target.owner)


def _unseen(m: Machine, holder: Obj, name: str, site: tree.Node) -> Value:
    """An attribute that the source does not set. Its name may be a library's API."""
    effect = facts.of_attribute(name)
    if effect == "weight" and holder.graph is not Graph.NONE:
        return Param(holder, name, site, identity=(holder, name))
    if holder.node and not holder.is_module and not holder.cls and name in ("grad", "data", "requires_grad"):
        return tensors.attribute(m, tensors.of(m, holder, site), name, site)
    if name == "grad":
        return gradients.of_tensor(m, None, site)
    if effect == "settings":
        return holder.parts.setdefault(name, Obj(graph=Graph.NONE))
    if effect == "training":
        return Const(False) if models.is_evaluating(m, holder) else conditions.about(paths.TRAINING)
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
