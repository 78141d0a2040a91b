"""How values hold one another: the parts of a module, and the tensors in a container."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradlint.analysis.domain.values import Either, Func, Graph, Map, Obj, Param, Seq, Tensor, Value, options
from gradlint.core.events import CutKind
from gradlint.syntax import tree

PARAMETER = "torch.nn.Parameter"  # the type of the module that stands for a lone parameter


CONTENTS = object()  # a container module's list or dict
MAY_BE_A_MODULE = object()  # on an unknown: the program asks whether it is one
MAY_BE_A_TENSOR = object()  # likewise
MAY_BE_ABSENT = object()  # on what `hasattr`, or `getattr` with a default, gives


def contents(module: Obj) -> Value | None:
    return module.attrs.get(CONTENTS)


def some_part(holder: Obj) -> Obj:
    """An item or attribute that cannot be told from the others."""
    return holder.part(f"[?{len(holder.parts)}]")


def some_submodule(module: Obj) -> Obj:
    child = some_part(module)
    module.is_module = child.is_module = True
    return child


def candidates(part: Obj, attribute: str) -> list[Obj]:
    """The project's own modules with this attribute, for which an item of `modules()` may stand."""
    if not (part.parent and part.is_module and part.label.startswith("[?")):
        return []
    inside = below(part.parent)
    return [each for each in inside if each.cls and (attribute in each.attrs or each.cls.defines(attribute))]


def children(module: Obj) -> Iterator[tuple[str, Obj]]:
    """Submodules that the source builds, by name. An unknown position in a list counts as 0."""
    for key, value in module.attrs.items():
        if key is CONTENTS and isinstance(value, Seq):
            named = [(str(n if value.items.exact else 0), each) for n, each in enumerate(value.items.values)]
        elif key is CONTENTS and isinstance(value, Map):
            named = [(name if isinstance(name, str) else "0", each) for name, each in value.cells.items()]
        else:
            named = [(key, value)] if isinstance(key, str) and not isinstance(value, (Seq, Map)) else []
        yield from (
            (name, child) for name, each in named for child in modules_in(each) if module in child.owners
        )


def below(module: Obj) -> list[Obj]:
    """The module and all that it is known to contain."""
    found = {module: None}
    pending = [module]
    while pending:
        current = pending.pop()
        for child in (*(child for _, child in children(current)), *current.parts.values()):
            if child not in found:
                found[child] = None
                pending.append(child)
    return list(found)


def above(module: Obj) -> list[Obj]:
    """The module and all that contain it."""
    found = [module]
    for current in found:
        found += [each for each in (current.parent, *current.owners) if each and each not in found]
    return found


def methods(holder: Obj) -> list[tree.FunctionDef]:
    return [each.node for each in functions_of(holder)]


def functions_of(holder: Obj) -> list[Func]:
    """The methods that the source gives to its class and to that class's ancestors."""
    classes = (holder.cls, *holder.cls.ancestors) if holder.cls else ()
    return [f for each in classes for f in each.cells.values() if isinstance(f, Func)]


def lineage(module: Obj) -> list[Obj]:
    return [*lineage(module.parent), module] if module.parent else [module]


def modules_in(value: Value, depth: int = 2) -> Iterator[Obj]:
    for option in options(value):
        if isinstance(option, Obj) and option.graph is Graph.UNKNOWN:
            yield option.wraps or option
        elif isinstance(option, Param) and option.owner.type == PARAMETER:
            yield option.owner
        elif isinstance(option, (Seq, Map)) and depth:
            for each in option.items.values if isinstance(option, Seq) else option.cells.values():
                yield from modules_in(each, depth - 1)


def carried(values: Iterable[Value]) -> list[Tensor]:
    """The tensors among some values, found without using them."""
    return [
        value if isinstance(value, Tensor) else Tensor(Graph.LIVE)
        for value in flattened(values)
        if isinstance(value, Tensor) or (isinstance(value, Obj) and value.graph is Graph.LIVE)
    ]


def flattened(values: Iterable[Value], depth: int = 3) -> list[Value]:
    found: list[Value] = []
    for value in values:
        if type(value) is Either:
            found += flattened(value.options, depth)
        elif depth and (type(value) is Seq or type(value) is Map):
            found += flattened(inside(value), depth - 1)
        else:
            found.append(value)
    return found


def inside(holder: Seq | Map) -> tuple[Value, ...]:
    return holder.items.values if isinstance(holder, Seq) else tuple(holder.cells.values())


def is_changeable(value: Value) -> bool:
    """Whether a value may be a tensor whose graph an in-place operation would change."""
    if isinstance(value, Either):
        return any(map(is_changeable, value.options))
    return isinstance(value, Tensor) or (isinstance(value, Obj) and value.graph is not Graph.UNKNOWN)


def weight_owner(value: Value) -> Obj | None:
    """The module of a weight, of its `.data`, or of a slice of that."""
    if isinstance(value, Param):
        return value.owner
    node = value.node if isinstance(value, Tensor) else None
    while node and (node.name in ("index", "data", "detach") or node.name.endswith("_")) and node.inputs:
        if node.cut and node.cut.kind not in (CutKind.DETACH, CutKind.NO_GRAD):
            return None
        node = node.inputs[0]
    return node.source if node and node.effect == "weight" else None


HOLDS = object()  # on an unknown result: the arguments it was made from, whose modules it may hold or gather
