"""Making modules, and registering one in another."""

from __future__ import annotations

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.joins import join_all, sequence
from gradlint.analysis.domain.marks import Adopted, Copied
from gradlint.analysis.domain.values import Cells, Const, Obj, Seq, Source, Value, options
from gradlint.analysis.libraries import kinds, partitions
from gradlint.analysis.python.machine import MARKS, Machine
from gradlint.core import facts
from gradlint.syntax import tree

# Keys among a module's attributes:
REDUCES = object()  # a loss gives a scalar
IN_PLACE = object()  # an activation overwrites its input
NEW_HEAD = object()  # a pretrained model is loaded with a head for new labels
WEIGHTLESS = object()  # a norm is made without its scale and shift
TRIMMED = object()  # a model is made without its optional part


def has_weights(layer: Obj) -> bool:
    """Of one of torch's own layers."""
    is_affine = facts.has_trait(layer.type, "normalizes") and WEIGHTLESS not in layer.attrs
    return is_affine or facts.has_trait(layer.type, "has-weights")


def add_library_children(m: Machine, module: Obj, site: tree.Node) -> None:
    if not (fact := facts.for_call(module.type)):
        return
    for path, type_name in fact.children.items():
        child = Obj(Source.BUILT, type=type_name, site=module.site, is_module=True)
        add_library_children(m, child, site)
        partitions.built(m, child)
        attach(m, module, path, child, site)


def copy(m: Machine, module: Obj, site: tree.Node, depth: int = 8) -> Obj:
    """A deep copy's structure. What has happened to the original is not carried over."""
    made = Obj(module.source, type=module.type, cls=module.cls, site=module.site, is_module=module.is_module)
    m.record(Copied(site, m.path, module), made)
    for key, value in module.attrs.items():
        if isinstance(value, Obj) and value.is_module and depth:
            attach(m, made, str(key), copy(m, value, site, depth - 1), site)
        elif key is structure.CONTENTS and isinstance(value, Seq) and depth:
            inside = [
                join_all(copy(m, o, site, depth - 1) if isinstance(o, Obj) else o for o in options(item))
                for item in value.items.values
            ]
            made.attrs[key] = sequence(inside, value.items.exact)
            adopt(m, made, made.attrs[key], site)
        elif isinstance(value, Obj) and kinds.effect_of(value.type) == "stateless-module":
            layer = Obj(value.source, type=value.type, site=value.site, attrs=Cells(value.attrs.items()))
            attach(m, made, str(key), layer, site)
        elif key is not MARKS and isinstance(value, Const):
            made.attrs[key] = value
    return made


def adopt(m: Machine, owner: Obj, value: Value, site: tree.Node, replaces: Value | None = None) -> None:
    for child in structure.modules_in(value):
        if owner not in child.owners:
            child.owners[owner] = Adopted(site, m.path, child, bool(m.forward_began), replaces)
            if child.is_module:
                m.record(child.owners[owner], owner)


def attach(m: Machine, owner: Obj, path: str, child: Obj, site: tree.Node) -> None:
    owner.attrs[path] = child
    adopt(m, owner, child, site)
