"""How several possible values become one, and how many of them are kept apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gradlint.analysis.domain.values import (
    CONSTANT,
    NONE,
    PLAIN,
    REST,
    Ambient,
    Assumed,
    Cells,
    Const,
    Either,
    Generated,
    Graph,
    Items,
    Marks,
    Node,
    Obj,
    Seq,
    Source,
    Tensor,
    Value,
    options,
    unknown,
)
from gradlint.core.events import Site

MOST_OPTIONS = 5
MOST_ITEMS = 40
MOST_CUTS = 6
ONE_OF_MANY = object()  # on the unknown that stands for too many options


def unwrapped(value: Value) -> Value:
    if isinstance(value, Either) and any(isinstance(o, Obj) and o.wraps for o in value.options):
        return join_all(map(unwrapped, value.options))
    return value.wraps if isinstance(value, Obj) and value.wraps else value


def items(values: Iterable[Value], exact: bool) -> Items:
    listed = tuple(values)
    if exact and (len(listed) <= MOST_ITEMS or all(isinstance(value, Const) for value in listed)):
        return Items(listed, exact=True)
    distinct = tuple(dict.fromkeys(listed))
    return Items(distinct if len(distinct) <= MOST_ITEMS else (join_all(distinct),), exact=False)


def sequence(values: Iterable[Value], exact: bool = True, lazy: Site | None = None) -> Seq:
    found, cells = items(values, exact), Cells()
    cells[REST] = found
    return Seq(cells, lazy)


def distinct_cuts(cuts: Sequence[Generated]) -> tuple[Generated, ...]:
    if not cuts:
        return ()
    found: dict[Generated, Generated] = {}
    for cut in cuts:
        first = found.setdefault(cut, cut)
        if first.path is not cut.path:
            found[cut] = replace(first, path=first.path & cut.path)
    return tuple(found.values())[:MOST_CUTS]


def join_all(values: Iterable[Value]) -> Value:
    joined = None
    for value in values:
        joined = value if joined is None else join(joined, value)
    return joined or unknown()


def join(a: Value, b: Value) -> Value:
    if a is b:
        return a
    joiner = JOINERS.get(type(a)) if type(a) is type(b) else None
    return joiner(a, b) if joiner else _either(a, b)


def _join_tensors(a: Tensor, b: Tensor) -> Value:
    return Tensor(
        max(a.graph, b.graph),
        distinct_cuts(a.cuts + b.cuts),
        distinct_cuts(a.terms + b.terms),
        a.fed | b.fed,
        (a.scalar and (b.scalar or b == PLAIN)) or (b.scalar and a == PLAIN),  # a sum starts at 0
        a.is_loss and b.is_loss,
        node=_one_of(a.node, b.node),
    )


def _join_objects(a: Obj, b: Obj) -> Value:
    if _is_output(a) and _is_output(b):
        return Obj(Source.COMPUTED, Graph.LIVE, node=_one_of(a.node, b.node))
    return Either((a, b))


def _join_items(a: Items, b: Items) -> Value:
    if a.exact and b.exact and len(a.values) == len(b.values):
        return Items(tuple(map(join, a.values, b.values)), exact=True)
    return items(a.values + b.values, exact=False)


def _join_ambients(a: Ambient, b: Ambient) -> Value:
    gathered = tuple(dict.fromkeys(a.gathered + b.gathered))
    off, read_only = a.off and b.off, a.read_only and b.read_only
    return Ambient(off, gathered, read_only, a.partitions, a.in_forward or b.in_forward)


JOINERS: dict[type, Callable[[Any, Any], Value]] = {
    Tensor: _join_tensors,
    Obj: _join_objects,
    Items: _join_items,
    Ambient: _join_ambients,
    Assumed: lambda a, b: Assumed(a.path & b.path),
    Marks: lambda a, b: Marks(tuple(dict.fromkeys(a.marks + b.marks))),
}


def _either(a: Value, b: Value) -> Value:
    if not (isinstance(a, (Either, Tensor)) or isinstance(b, (Either, Tensor))):
        return a if a == b else Either((a, b))
    merged = list(dict.fromkeys(options(a) + options(b)))
    if len(tensors := [value for value in merged if isinstance(value, Tensor)]) > 1:
        merged = [join_all(tensors), *(value for value in merged if not isinstance(value, Tensor))]
    if len(merged) > MOST_OPTIONS:  # one wrapper stands for its module, and for the module's other wrappers
        wrappers: dict[Value, Value] = {unwrapped(o): o for o in merged if isinstance(o, Obj) and o.wraps}
        merged = list(dict.fromkeys(wrappers.get(unwrapped(each), each) for each in merged))
    if len(merged) > MOST_OPTIONS:
        others = [value for value in merged if not isinstance(value, Tensor)]
        merged = [*(value for value in merged if isinstance(value, Tensor)), _any_of(others)]
    if isinstance(a, Either) and tuple(merged) == a.options:
        a.branches = ()  # there is now another way to one of its options
        return a
    return merged[0] if len(merged) == 1 else Either(tuple(merged))


def _is_output(value: Obj) -> bool:
    return value.graph is Graph.LIVE and not value.is_module and not value.attrs


def _one_of(*nodes: Node | None) -> Node | None:
    distinct = tuple(dict.fromkeys(nodes))
    return distinct[0] if len(distinct) == 1 else Node("join", tuple(node or CONSTANT for node in distinct))


def _any_of(values: list[Value]) -> Obj:
    """One unknown in place of too many options. It keeps their history, or the module that they are in."""
    objects = [value for value in values if isinstance(value, Obj)]
    holders = [{*each.owners, each.parent} - {None} for each in objects if each.is_module]
    if len(holders) == len(values) and (shared := set.intersection(*holders)):
        holder = min(filter(None, shared), key=lambda each: each.born)
        part = holder.part(f"[?{len(holder.parts)}]")
        part.is_module = True
        return part
    nodes = [each.node for each in objects if each.node]
    lost = Node("given", source=unknown())
    merged = Obj(Source.COMPUTED, node=_one_of(*nodes, lost) if nodes else None)
    merged.attrs[ONE_OF_MANY] = NONE
    return merged
