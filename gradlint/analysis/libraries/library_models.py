"""Which tree of rules/models/ a library's model has."""

from __future__ import annotations

from typing import NamedTuple

from gradlint.analysis.domain import configured, structure
from gradlint.analysis.domain.values import NONE, Class, Const, Func, Obj, Partial, Ref, Value
from gradlint.analysis.libraries import kinds
from gradlint.analysis.libraries.effects import LibraryCall
from gradlint.analysis.python.machine import Machine
from gradlint.core import models
from gradlint.core.models import Architecture, Part

# Keys among a model's attributes:
CHECKPOINT = object()  # the name that it is made from
UNUSUAL = object()  # an argument may give it another tree


class Tree(NamedTuple):
    """A model or a part of it, in one release of its library."""

    architecture: Architecture
    part: Part
    path: str = ""


def note_making(model: Obj, call: LibraryCall) -> None:
    if checkpoint := call.given("checkpoint"):
        model.attrs[CHECKPOINT] = checkpoint
    if call.is_set("reshapes") or any(map(_makes_layers, call.args.keywords.values())):
        model.attrs[UNUSUAL] = NONE


def _makes_layers(value: Value) -> bool:
    return isinstance(value, (Class, Func, Partial)) or (
        isinstance(value, Ref) and kinds.is_module_type(value.name)
    )


def trees(m: Machine, module: Obj) -> list[Tree]:
    """One for each release that has it. None at all if the source does not tell the model or the part."""
    root, *parts = structure.lineage(module)
    found = [Tree(each, each.root) for each in _architectures(m, root)]
    for part in parts:
        found = [inner for tree in found if (inner := _inside(tree, part.label))]
    return found


def is_default(module: Obj) -> bool:
    """Whether the user may ask for another model than the one that `trees` gives."""
    root = structure.lineage(module)[0]
    name = None if models.architectures(root.type) else configured.known(root.attrs.get(CHECKPOINT))
    return name is not None and not name.is_sure


def key_of(label: str, part: Part) -> str:
    """The name of the child that an attribute or an index leads to."""
    key = label.removeprefix("[").removesuffix("]")
    if (
        label.startswith("[")
        and key.lstrip("-").isdigit()
        and -len(part.children) <= int(key) < len(part.children)
    ):
        return list(part.children)[int(key)]
    return key


def _architectures(m: Machine, model: Obj) -> tuple[Architecture, ...]:
    if UNUSUAL in model.attrs or not model.type:
        return ()
    if by_class := models.architectures(model.type):
        return by_class
    match configured.known(model.attrs.get(CHECKPOINT)):
        case Const(str() as name), _ if model.type.startswith("transformers."):
            kind = m.code.model_type(name, m.frame.scope.module.file)
            return models.architectures(model.type, kind) if kind else ()
        case Const(str() as name), _:
            return models.architectures(model.type, name)
    return ()


def _inside(tree: Tree, label: str) -> Tree | None:
    architecture, part, path = tree
    key = key_of(label, part)
    if (
        label == "base_model"
        and not path
        and key not in part.children
        and architecture.library == "transformers"
    ):
        if not architecture.base:
            return tree
        key = architecture.base
    return Tree(architecture, part.children[key], f"{path}{key}.") if key in part.children else None
