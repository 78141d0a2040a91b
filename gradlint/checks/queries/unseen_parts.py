"""Which of the project's classes a part may be, where its model was made out of sight."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path as File

from gradlint.checks.queries.training import Training
from gradlint.syntax import tree
from gradlint.syntax.outline import SET

MOST_HOPS = 4  # of factories and imports


def classes(t: Training, label: str) -> Iterator[tree.ClassDef]:
    """What is stored in the attribute, if one class alone sets it; or in those that the getter reads."""
    name = label.removeprefix("()")
    stores: dict[tree.ClassDef, list[tuple[File, tree.FunctionDef, tree.Node]]] = {}
    for file in t.files():
        pieces = t.code.code_with(file, name + SET) if name == label else t.code.classes_with(file, name)
        for cls in (node for piece in pieces for node in piece.block if isinstance(node, tree.ClassDef)):
            getters = (each for each in methods_of(cls) if each.name == name)
            read = {name} if name == label else {word for each in getters for word in each.words}
            stores[cls] = [(file, *each) for each in _stored(cls, read)]
    made = {
        cls: [part for each in found for part in _made_by(t, *each, MOST_HOPS)]
        for cls, found in stores.items()
    }
    # A part may keep what it wraps under the same name.
    holders = [cls for cls in made if not any(cls in parts for parts in made.values())]
    if name != label or len(holders) == 1:
        yield from (part for cls in holders for part in made[cls])


def _stored(cls: tree.ClassDef, attributes: set[str]) -> Iterator[tuple[tree.FunctionDef, tree.Node]]:
    for method in (each for each in methods_of(cls) if not attributes.isdisjoint(each.words)):
        for node in tree.descend(method.body):
            if isinstance(node, tree.Assign) and getattr(node.targets[0], "name", None) in attributes:
                yield method, node.value


def methods_of(cls: tree.ClassDef) -> list[tree.FunctionDef]:
    return [each for each in cls.body if isinstance(each, tree.FunctionDef)]


def _made_by(
    t: Training, file: File, function: tree.FunctionDef, value: tree.Node, hops: int
) -> Iterator[tree.ClassDef]:
    match value:
        case tree.Call(callee, given):  # a factory may be given the class
            names = (each.id for each in (callee, *given) if isinstance(each, tree.Name))
            yield from next(filter(None, ([*_called(t, file, name, hops)] for name in names)), [])
        case tree.Name(name) if hops:
            for node in tree.descend(function.body):
                if isinstance(node, tree.Assign) and getattr(node.targets[0], "id", None) == name:
                    yield from _made_by(t, file, function, node.value, hops - 1)


def _called(t: Training, file: File, name: str, hops: int) -> Iterator[tree.ClassDef]:
    if not hops:
        return
    if imported := t.code.imported(file, name):
        module, level, member = imported
        if member and (source := t.code.module(module, level, file, t.script)):
            yield from _called(t, source, member, hops - 1)
        return
    for node in (node for piece in t.code.needed_for(file, name, False) for node in piece.block):
        if isinstance(node, tree.ClassDef) and node.name == name:
            yield node
        elif isinstance(node, tree.FunctionDef) and node.name == name:
            for result in (each.value for each in tree.descend(node.body) if isinstance(each, tree.Return)):
                yield from _made_by(t, file, node, result, hops - 1)
