"""A layer that is never used, while one that was built just like it is called in its place too."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.values import NONE, Obj
from gradlint.analysis.libraries import building
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import readers
from gradlint.checks.queries.training import Training
from gradlint.syntax import tree


def passed_over(t: Training) -> Iterator[Fault]:
    """It is judged by its class alone, since the loop that trains it may be in another project."""
    module = t.history.instance
    if t.history.function or not (module and module.is_module and module.cls):
        return
    layers = {name: each for name, each in structure.children(module) if _has_weights(each)}
    methods = structure.methods(module)
    if any(map(readers.picks_by_name, methods)):
        return
    for name, layer in layers.items():
        if any(readers.reads_its_own(each, name) for each in methods) or t.may_be_frozen(layer):
            continue
        alike = (
            other
            for other, each in layers.items()
            if each is not layer and spelling_of(each) == spelling_of(layer)
        )
        calls = (_calls_in_a_row(readers.users(t, module, other), other) for other in alike)
        busy = next((each for each in calls if len(each) > 1), None)
        if busy and not readers.may_be_read(t, module, name):
            way = ((each, "a layer just like it is called here") for each in busy[:2])
            yield fault("twin", layer.owners[module].site, SOMETIMES, *way, name=name)


def _has_weights(layer: Obj) -> bool:
    """What an unknown class has made of layers holds them."""
    parts = [layer, *structure.modules_in(layer.attrs.get(structure.HOLDS, NONE))]
    return any(building.has_weights(each) for part in parts for each in structure.below(part))


def spelling_of(module: Obj) -> list[object]:
    """The names and constants in the expression that builds it."""
    nodes = list(tree.descend(module.site)) if isinstance(module.site, tree.Node) else []
    return [
        *(each.id for each in nodes if isinstance(each, tree.Name)),
        *(each.name for each in nodes if isinstance(each, tree.Attribute)),
        *(each.value for each in nodes if isinstance(each, tree.Literal)),
    ]


def _calls_in_a_row(functions: Iterable[tree.FunctionDef], name: str) -> list[tree.Node]:
    """The most that one function makes of the attribute, outside its branches."""
    found: list[list[tree.Node]] = [[]]
    for function in functions:
        plain = [each for each in function.body if not isinstance(each, (tree.If, tree.Try))]
        found.append([*reversed([each for each in tree.calls(plain) if each.method == name])])
    return max(found, key=len)
