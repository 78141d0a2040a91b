"""Reading autograd's graph. A set of leaves is an integer, with the ledger's bit for each.

The sets are cached in the graph's own nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.internals import CUSTOM, LEAF

Node = Any
ORIGINALS = "gradlint: originals"  # a key of a node's metadata
STANDS_IN = "gradlint: stands in"  # another
RESHAPES = {"View", "UnsafeView", "ReshapeAlias", "Permute", "Transpose", "T", "Squeeze", "Unsqueeze"}
RESHAPES |= {"Clone", "ToCopy", "Alias"}
NEAR = 4  # operations
LAST = 16  # likewise


def node_of(tensor: torch.Tensor) -> Node:
    try:
        node = tensor.grad_fn
    except RuntimeError:  # a view made under `no_grad`, whose base has changed since
        return None
    return _behind(node, tensor.output_nr) if isinstance(node, CUSTOM) else node


def note_copies(copies: Iterable[tuple[torch.Tensor, object]]) -> None:
    """`DataParallel` copies all parameters in one operation, which would seem to lead from each to all.

    So a copy's node is taken to be its original's.
    """
    leaves: dict[int, Node] = {}
    for copy, original in copies:
        if isinstance(node := copy.grad_fn, CUSTOM):
            if id(original) not in leaves:
                leaves |= {id(each.variable): each for each, _ in node.next_functions if type(each) is LEAF}
            if id(original) in leaves:
                node.metadata.setdefault(ORIGINALS, {})[copy.output_nr] = leaves[id(original)]


def _behind(node: Node, output: int) -> Node:
    originals = node.metadata.get(ORIGINALS)
    return originals.get(output, node) if originals else node


def operation_of(node: Node) -> str:
    """Such as "LogSoftmax"."""
    return type(node).__name__.partition("Backward")[0]


def is_leaf(node: Node) -> bool:
    return type(node) is LEAF or (node is not None and STANDS_IN in node.metadata)


def sources(node: Node) -> list[Node]:
    """Where each gradient that it passes on goes; None for an input that needs none."""
    return [_behind(each, n) if isinstance(each, CUSTOM) else each for each, n in node.next_functions]


def inputs_of(node: Node) -> list[Node]:
    return [earlier for earlier in sources(node) if earlier is not None]


def behind(node: Node, passed: set[str]) -> Node:
    """The first node, along first inputs, whose operation is none of these."""
    while operation_of(node) in passed and (inputs := inputs_of(node)):
        node = inputs[0]
    return node


def walk(
    roots: Iterable[torch.Tensor], is_within: Callable[[Node], bool] = lambda node: True
) -> Iterator[Node]:
    """Every node that a backward pass from these would run."""
    pending = [node for node in map(node_of, roots) if node is not None]
    seen = set(pending)
    while pending:
        if is_within(node := pending.pop()):
            yield node
            fresh = [earlier for earlier in dict.fromkeys(inputs_of(node)) if earlier not in seen]
            seen.update(fresh)
            pending += fresh


class LastOperations(NamedTuple):
    """The end of a loss's graph, which the cheap tier can afford to look at in each pass."""

    nodes: list[Node]
    outline: int  # it changes when one of them gains or loses an input that has a graph


def last_operations(roots: Iterable[torch.Tensor]) -> LastOperations:
    nodes, inputs = [node for node in map(node_of, roots) if node is not None], []
    for node in islice(nodes, LAST):
        earlier = [each for each, _ in node.next_functions if each is not None]
        inputs.append(len(earlier))
        nodes += earlier
    return LastOperations(nodes[:LAST], hash(tuple(inputs)))


def stems(node: Node) -> frozenset[int]:
    """The numbers of a node and of those just before it."""
    found: set[int] = set()
    layer = [node] if node is not None else []
    for _ in range(NEAR):
        found.update(internals.number_of(each) for each in layer if type(each) is not LEAF)
        layer = [earlier for each in layer[:8] for earlier in inputs_of(each)]
    return frozenset(found)


class LeafFinder:
    """Finds the leaves behind a tensor. Answers are kept in the nodes' metadata, and die with the graph."""

    def __init__(self, bit_of: Callable[[torch.Tensor], int]) -> None:
        self._bit_of, self._key = bit_of, object()
        self._has_blocks = False

    def of(self, tensor: torch.Tensor) -> int:
        node = node_of(tensor)
        if node is None:
            return self._bit_of(tensor) if tensor.requires_grad else 0
        return self.of_node(node)

    def of_loss(self, tensor: torch.Tensor) -> int:
        """The same, but faster for a single question: the nodes on the way do not keep their answers."""
        root = node_of(tensor)
        if root is None or self._has_blocks or self._known(root) is not None:
            return self.of(tensor)
        bits, nodes, seen = 0, [root], {root, None}
        for node in nodes:
            for earlier, output in node.next_functions:
                if earlier not in seen:
                    if isinstance(earlier, CUSTOM) and (earlier := _behind(earlier, output)) in seen:
                        continue
                    seen.add(earlier)
                    if type(earlier) is LEAF:
                        bits |= self._bit_of(earlier.variable)
                    else:
                        nodes.append(earlier)
        root.metadata[self._key] = bits
        return bits

    def of_node(self, root: Node) -> int:
        pending = [root] if self._known(root) is None else []
        while pending:
            bits, size = 0, len(pending)
            for earlier in inputs_of(node := pending[-1]):
                if (known := self._known(earlier)) is None:
                    pending.append(earlier)
                else:
                    bits |= known
            if len(pending) == size:
                node.metadata[self._key] = bits
                pending.pop()
        return self._known(root) or 0

    def block(self, tensor: torch.Tensor) -> None:
        """Its operation's derivative is zero everywhere, so nothing is reached through it."""
        if (node := node_of(tensor)) is not None:
            node.metadata[self._key], self._has_blocks = 0, True

    def stand_in(self, node: Node, bits: int) -> None:
        """Its result counts as these leaves, as a view of FSDP's flat parameter does."""
        node.metadata[self._key], node.metadata[STANDS_IN], self._has_blocks = bits, True, True

    def _known(self, node: Node) -> int | None:
        if type(node) is LEAF:
            return self._bit_of(node.variable)
        known: int | None = node.metadata.get(self._key)
        return known
