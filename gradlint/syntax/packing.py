"""A small tree as JSON, to cross from the parser's process and to lie in the cache.

It is a flat table, children first, in which a node is named by its serial. The rows of a function's body are
a string of their own, and are unpacked only if the function is ever run.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from gradlint.syntax import tree

Nodes = dict[int, tree.Node]
KINDS: list[type[tree.Node]] = [
    kind for kind in vars(tree).values() if isinstance(kind, type) and tree.Node in kind.__bases__
]
FIELDS: dict[type, tuple[str, ...]] = {kind: kind.__match_args__ for kind in KINDS}
NUMBERS = {kind: number for number, kind in enumerate(KINDS)}


def _block(nodes: Nodes, serials: list[int]) -> list[tree.Node]:
    return [nodes[serial] for serial in serials]


# By the annotation of a field. One that is not here is plain data.
READERS: dict[str, Callable[[Nodes, Any], object]] = {
    "Node": dict.__getitem__,
    "Node | None": dict.get,
    "Block": _block,
    "list[Node]": _block,
    "list[Parameter]": _block,
    "list[Block]": lambda nodes, blocks: [_block(nodes, block) for block in blocks],
    "list[tuple[str | None, Node]]": lambda nodes, pairs: [(key, nodes[value]) for key, value in pairs],
    "list[tuple[Node | None, Node]]": lambda nodes, pairs: [(nodes.get(k), nodes[v]) for k, v in pairs],
    "str": lambda _, text: sys.intern(text),
    "tuple[str, ...]": lambda _, words: tuple(map(sys.intern, words)),
}
PLANS = [
    [
        (n, READERS[str(each.type)])
        for n, each in enumerate(f for f in fields(kind) if f.init)
        if each.type in READERS
    ]
    for kind in KINDS
]
BODY = tree.FunctionDef.__match_args__.index("body")
_dumps = json.JSONEncoder(
    separators=(",", ":"), check_circular=False, default=lambda each: getattr(each, "serial", None) or [*each]
).encode


def pack(
    nodes: Sequence[tree.Node], body: tree.Block, words: frozenset[str], bodies: dict[int, range]
) -> str:
    """`bodies` gives, by a function's serial, the serials that are made for its body."""
    rows: list[Any] = [
        [node.serial, NUMBERS[type(node)], *[getattr(node, name) for name in FIELDS[type(node)]]]
        for node in nodes
    ]
    for serial, inside in bodies.items():
        function = rows[serial - 1]
        function[2 + BODY] = _dumps(
            [[*filter(None, rows[inside.start - 1 : inside.stop - 1])], function[2 + BODY]]
        )
        rows[inside.start - 1 : inside.stop - 1] = [None] * len(inside)
    return _dumps([[*filter(None, rows)], body, words])


def unpack(packed: str, origin: tree.Origin) -> tuple[tree.Block, frozenset[str]]:
    rows, body, words = json.loads(packed)
    return _block(_nodes(rows, origin), body), frozenset(map(sys.intern, words))


def _unpack_body(packed: str, origin: tree.Origin) -> tree.Block:
    rows, body = json.loads(packed)
    return _block(_nodes(rows, origin), body)


def _nodes(rows: list[list[Any]], origin: tree.Origin) -> Nodes:
    nodes: Nodes = {}
    for serial, number, *parts in rows:
        kind, later = KINDS[number], None
        if kind is tree.FunctionDef and isinstance(parts[BODY], str):
            later, parts[BODY] = partial(_unpack_body, parts[BODY], origin), []
        for position, read in PLANS[number]:
            parts[position] = read(nodes, parts[position])
        node = nodes[serial] = kind(*parts)
        node.origin, node.serial = origin, serial
        if later and isinstance(node, tree.FunctionDef):
            node.make_body = later
            node.drop_body()
    return nodes
