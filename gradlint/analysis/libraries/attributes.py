"""The attributes that are a library's API, such as `weight`, `grad` and `requires_grad`."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import configured, paths, structure
from gradlint.analysis.domain.joins import join
from gradlint.analysis.domain.marks import (
    Altered,
    Carried,
    Futile,
    GradRead,
    Loaded,
    Mode,
    Replaced,
    Reshaped,
    Stored,
    Unwrapped,
    Zeroed,
)
from gradlint.analysis.domain.values import (
    NONE,
    Class,
    Const,
    Either,
    Func,
    Grad,
    Graph,
    Map,
    Node,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Tensor,
    Value,
    options,
    unknown,
)
from gradlint.analysis.libraries import (
    building,
    freezing,
    gradients,
    in_place,
    kinds,
    library_models,
    tensor_api,
    tensors,
)
from gradlint.analysis.python import aliases, conditions
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.syntax import tree


def read(m: Machine, holder: Value, name: str, site: tree.Node) -> Value | None:
    match holder:
        case Obj(wraps=Obj() as module):
            if facts.of_attribute(name) == "unwrap" and kinds.is_wrapped(m, module, name):
                m.record(Unwrapped(site, m.path), module)
            return m.read(module, name, site)
        case Obj():
            return _unseen(m, holder, name, site)
        case Ref() if name.isupper() and facts.of_attribute(name) == "asks-deepspeed":
            return kinds.about_deepspeed()
        case Tensor() | Param() | Grad():
            return tensor_api.attribute(m, holder, name, site)
        case Seq() if name in ("values", "indices") and len(holder.items.values) == 2:  # as `topk` gives
            return holder.items.values[name == "indices"]
        case Either() if name == "requires_grad" and not any(isinstance(o, Param) for o in holder.options):
            return conditions.about(paths.TermFilter(holder))
    return None


def write(m: Machine, holder: Value, name: str, value: Value, site: tree.Node) -> None:
    name = "grad" if name == "_grad" else name
    _note_futile_freeze(m, holder, name, value, site)
    if name == "grad":
        if isinstance(value, Grad):  # it is handed to another model
            m.record(GradRead(site, m.path, is_shown=True), value.parameter.owner)
        tests = freezing.selection(m, holder) if isinstance(holder, Param) else paths.ANYWHERE
        is_selective = any(truth and isinstance(claim, paths.Contains) for claim, truth in tests)
        m.record(Zeroed(site, m.path, None, is_selective=is_selective))
    if (
        facts.of_attribute(name) == "training"
        and isinstance(holder, Obj)
        and holder.parent
        and value != Const(False)
    ):
        m.mark(holder, Mode(site, m.path))  # as where each layer's mode is put back
    match holder:
        case Param() if name == "requires_grad":
            freezing.set_trainable(m, holder, value, site)
        case Param() if name == "grad":
            guard = paths.Guard(holder.identity, "grad")
            m.path = m.path - {(guard, True), (guard, False)} | {(guard, value != NONE)}
        case Param() if name == "data":
            in_place.write(m, name, replace(holder, is_detached=True), value, site)
        case Tensor(node=Node() as node) if name == "data":
            m.record(Altered(site, m.path, node, "values"))
        case Tensor() | Obj() if name == "requires_grad" and (structure.is_changeable(holder) or holder.node):
            if value == Const(False):
                tensors.released(m, holder, site)
            elif isinstance(site, tree.Attribute):
                aliases.rebind(m, site.value, holder, tensors.made_leaf(m, holder, site))
        case Obj(parent=Obj(), is_module=False) if name == "requires_grad" and value != Const(False):
            freezing.set_trainable(m, holder, value, site)  # it may be a bare parameter, as `cls_token` is
        case Ref() if isinstance(value, (Class, Func)):  # a library's class is patched, and any model with it
            m.record(Reshaped(site, m.path), unknown())
        case Obj(cls=None) if name == "data" and isinstance(value, Param):
            pass  # the holder is a tensor, which takes over the values alone
        case Obj():
            for each in structure.candidates(holder, name):
                m.state.set(each.attrs, name, join(each.attrs.get(name, value), value))
            if isinstance(value, Tensor) and value.node and _carries_on(m, holder, name, value.node):
                m.record(Carried(value.node.site or site, m.path, value.node))
            _register(m, holder, name, value, site)
            m.state.set(holder.attrs, name, value)


def _carries_on(m: Machine, holder: Obj, name: str, total: Node) -> bool:
    """Whether it adds to what the attribute was when the unit's function was called."""
    if not (total.effect == "add" and m.is_training and m.history.function and len(m.frames) > 1):
        return False
    call, operands = m.frames[1].start, getattr(total.site, "operands", ())
    is_its_own = any(isinstance(each, tree.Attribute) and each.name == name for each in operands)
    return is_its_own and holder.born < call.time and (holder.attrs, name) not in m.state.changes(call)


def _register(m: Machine, holder: Obj, name: str, value: Value, site: tree.Node) -> None:
    """A module registers the modules and parameters that it is given, but not those in a list or dict."""
    for option in options(value):
        if isinstance(option, Param) and facts.of_attribute(name) == "weight" and not holder.cls:
            m.record(Replaced(site, m.path, "assignment", option.owner), holder)
            m.record(Loaded(site, m.path), holder)
        if isinstance(option, (Seq, Map, Tensor)):
            if holder.is_module:
                may_be_a_module = any(isinstance(each, Obj) and each.is_module for each in options(value))
                m.record(Stored(site, m.path, name, option, may_be_a_module), holder)
        elif holder.is_module or not holder.cls:
            if isinstance(option, Obj) and _may_be_a_new_layer(holder, option):
                m.record(Reshaped(site, m.path), holder)
            building.adopt(m, holder, option, site, holder.attrs.get(name))


def _may_be_a_new_layer(holder: Obj, value: Obj) -> bool:
    """An unknown library's class has made it, and it becomes a part of a library's model."""
    root = structure.lineage(holder)[0]
    is_in_a_model = root.is_module and not root.cls
    is_unknown = value.source is Source.COMPUTED and not (value.is_module or value.node)
    return is_in_a_model and is_unknown and value.type.rpartition(".")[2][:1].isupper()


def _note_futile_freeze(m: Machine, target: Value, name: str, value: Value, site: tree.Node) -> None:
    if isinstance(value, Const) and not isinstance(value.value, bool):
        return
    sets = value.value is True if isinstance(value, Const) else None
    if name != "requires_grad":
        if isinstance(target, Param) and freezing.is_meant_to_freeze(name):
            m.record(Futile(site, m.path, "misspelt", name, sets), target.owner)
    elif isinstance(target, Tensor) and sets is False and (owner := structure.weight_owner(target)):
        m.record(Futile(site, m.path, "data"), owner)
    elif isinstance(target, Obj) and structure.MAY_BE_A_TENSOR not in target.attrs:
        if any(each and each.defines(name) for each in (target.cls, *_classes_tested_for(m))):
            return  # a field that the class declares
        target.is_module |= bool(target.parent and library_models.trees(m, target))
        is_own = target is m.frame.receiver and bool(m.frame.function and m.frame.function.owner)
        m.record(Futile(site, m.path, "own" if is_own else "module", sets=sets), target)


def _classes_tested_for(m: Machine) -> list[Class]:
    """Those of the project's of which something is an instance on this path."""
    claims = (claim for claim, truth in m.path if truth and type(claim) is tuple and claim[0] == "isinstance")
    return [each for claim in claims for each in structure.flattened([claim[2]]) if isinstance(each, Class)]


def _unseen(m: Machine, holder: Obj, name: str, site: tree.Node) -> Value:
    """An attribute that the source does not set. Its name may be a library's API."""
    effect = facts.of_attribute(name)
    if name == "__dict__" and configured.section_of(holder):
        return holder  # its settings are items too
    if effect == "weight" and holder.graph is not Graph.NONE:
        return Param(holder, name, site, identity=(holder, name))
    if holder.node and not holder.is_module and not holder.cls and name in ("grad", "data", "requires_grad"):
        return tensor_api.attribute(m, tensors.of(m, holder, site), name, site)
    if name == "grad":
        return gradients.of_tensor(m, None, site)
    if effect == "settings":
        return holder.parts.setdefault(name, Obj(graph=Graph.NONE))
    if effect == "training":
        return Const(False) if freezing.is_evaluating(m, holder) else conditions.about(paths.TRAINING)
    if effect == "unwrap" and (kinds.is_wrapped(m, holder, name)):
        return holder
    if (
        effect == "model-output"
        and holder.graph is not Graph.NONE
        and not holder.is_module
        and not holder.cls
    ):
        return tensor_api.attribute(m, tensors.of(m, holder, site), name, site)
    if facts.of_operation(name) in ("size", "metadata") and name != "requires_grad":
        return holder.parts.setdefault(name, Obj(graph=Graph.NONE))
    return holder.part(name)
