"""Whether code that has not run may use an attribute of an object."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path as File

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.values import Obj
from gradlint.checks.queries.training import Training
from gradlint.syntax import outline, tree


def may_be_read(t: Training, holder: Obj, name: str) -> bool:
    """Wherever the name stands, except as a target, or on something that is known to be another object."""
    lineage = (
        {(each.file, each.node.name) for each in (holder.cls, *holder.cls.ancestors)} if holder.cls else set()
    )
    reads = [(site, each) for site, each in t.history.reads if site.name == name]
    elsewhere = {site.span() for site, _ in reads} - {site.span() for site, each in reads if each is holder}
    for file in dict.fromkeys([*t.files(), *(file for file, _ in lineage)]):
        for top in (node for piece in t.code.code_with(file, name) for node in piece.block):
            is_unrelated = isinstance(top, tree.ClassDef) and (file, top.name) not in lineage
            others = set(_on_self(top, name)) if is_unrelated else set()
            if any(each not in others and each.span() not in elsewhere for each in _reads(top, name)):
                return True
    return False


def reads_outside(t: Training, holder: Obj, name: str) -> Iterator[tuple[File, tree.Node, set[tree.Node]]]:
    """Where it is read on anything but a method's own instance, by the top-level statement."""
    for file in dict.fromkeys([*t.files(), *([holder.cls.file] if holder.cls else [])]):
        for top in (node for piece in t.code.code_with(file, name) for node in piece.block):
            own = _on_self(top, name) if isinstance(top, tree.ClassDef) else ()
            if reads := {*_reads(top, name)}.difference(own):
                yield file, top, reads


def users(t: Training, holder: Obj, name: str) -> Iterator[tree.FunctionDef]:
    """The methods that name it, and the helpers that read it from one of their arguments."""
    methods = structure.methods(holder)
    yield from (each for each in methods if name in each.words)
    if not (
        called := frozenset(word for each in filter(_may_pass_itself_on, methods) for word in each.words)
    ):
        return
    for file in t.files():
        for top in (node for piece in t.code.code_with(file, name) for node in piece.block):
            is_class = isinstance(top, tree.ClassDef)
            for each in top.body if isinstance(top, tree.ClassDef) else [top]:
                if isinstance(each, tree.FunctionDef) and each.name in called and each not in methods:
                    given = {parameter.name for parameter in each.parameters[is_class:]}
                    if any(_receiver(read) in given for read in _reads(each, name)):
                        yield each


def _may_pass_itself_on(method: tree.FunctionDef) -> bool:
    return not method.later or outline.ANY_MEMBER in method.later.outline.mentions.members


def _receiver(read: tree.Node) -> str | None:
    return getattr(getattr(read, "value", None), "id", None)


def is_a_leftover(layer: Obj) -> bool:
    """Whether it is an attribute of one of the project's modules, which only sets it."""
    for holder in layer.owners:
        names = [name for name, each in structure.children(holder) if each is layer]
        methods = structure.methods(holder)
        if holder.type != "torch.nn.Module" or not methods or any(map(picks_by_name, methods)):
            return False
        if any(reads_its_own(method, name) for method in methods for name in names):
            return False
    return bool(layer.owners)


def has_picked_a_part(module: Obj) -> bool:
    """By a computed name, which may be that of any layer."""
    picked = (each for label, each in module.parts.items() if label == "_modules" or label.startswith("[?"))
    return any(not each.is_module for each in picked) and any(map(picks_by_name, structure.methods(module)))


def picks_by_name(method: tree.FunctionDef) -> bool:
    listings = ("children", "named_children", "_modules")
    return "getattr" in method.words or any(reads_its_own(method, each) for each in listings)


def reads_its_own(method: tree.FunctionDef, name: str) -> bool:
    return name in method.words and any(_on_self(method, name))


def _reads(top: tree.Node, name: str) -> Iterator[tree.Node]:
    nodes = list(tree.descend(top))
    assigned = (
        each for node in nodes if isinstance(node, (tree.Assign, tree.Declare)) for each in node.targets
    )
    targets = {target for each in assigned for target in getattr(each, "items", [each])}
    for node in nodes:
        is_attribute = isinstance(node, tree.Attribute) and node.name == name and node not in targets
        if is_attribute or (isinstance(node, tree.Literal) and node.value == name):
            yield node


def _on_self(cls: tree.Node, name: str) -> Iterator[tree.Node]:
    for method in (
        each for each in tree.descend(cls) if isinstance(each, tree.FunctionDef) and each.parameters
    ):
        for node in _reads(method, name):
            if _receiver(node) == method.parameters[0].name:
                yield node
