"""Walks through the history of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import and_, or_

from gradlint.analysis.domain.paths import Path, contradicts
from gradlint.analysis.domain.values import Node
from gradlint.core import facts


def _walk(roots: Iterable[Node | None], passes: Callable[[Node], bool]) -> list[Node]:
    found = list(dict.fromkeys(filter(None, roots)))
    seen = set(found)
    for node in found:
        if passes(node):
            for earlier in node.inputs:
                if earlier not in seen:
                    seen.add(earlier)
                    found.append(earlier)
    return found


def attached(*roots: Node | None) -> list[Node]:
    """The nodes that a gradient may reach."""
    return [node for node in _walk(roots, lambda node: not node.cut) if not node.cut]


def followed(root: Node | None) -> list[Node]:
    """The same, but not past a function that is not known, which may detach what it is given."""

    def is_an_end(node: Node) -> bool:
        callee = node.source
        return node.effect == "unknown" and not (callee and (callee.variable or callee.parent))

    return attached_up_to(root, is_an_end)


def attached_up_to(root: Node | None, is_an_end: Callable[[Node], bool]) -> list[Node]:
    """The same, but not past the nodes that are ends."""
    return [node for node in _walk([root], lambda node: not (node.cut or is_an_end(node))) if not node.cut]


def attached_on(path: Path, root: Node) -> list[Node]:
    """The same in a run that takes this path: of a join, what was made there replaces the rest."""
    found, seen = [(root, False)], {root}
    for node, is_inside in found:  # a join that is used inside the branch does not come from it
        inputs = node.inputs if not node.cut else ()
        if node.effect != "join":
            is_inside = path <= node.path
        elif not is_inside:
            inputs = tuple(each for each in inputs if path <= each.path) or inputs
        found += [(each, is_inside) for each in inputs if each not in seen]
        seen.update(inputs)
    return [node for node, _ in found if not node.cut]


def ways(root: Node) -> list[Node]:
    """The nodes that a join may stand for. Any other node stands for itself."""
    return [each for each in _walk([root], lambda node: node.effect == "join") if each.effect != "join"]


def taken(join: Node, path: Path) -> Node | None:
    """Which input it stands for on this path: the only one left, or one made on a branch that is taken."""
    left = [each for each in ways(join) if not contradicts(each.path, path)]
    latest = max(left, key=lambda each: each.time, default=None)
    others = [each for each in left if each is not latest]
    return latest if latest and all(each.path < latest.path <= path for each in others) else None


def boundary(*roots: Node | None) -> list[Node]:
    """The cuts at which a gradient stops."""
    return [node for node in _walk(roots, lambda node: not node.cut) if node.cut]


def behind(*roots: Node | None) -> list[Node]:
    """All that a value was computed from, nearest first."""
    return _walk(roots, lambda node: True)


def predictions(*roots: Node | None) -> list[Node]:
    """The same, without what serves only as a loss function's target."""
    return _walk(roots, lambda node: node.effect != "target")


def values(root: Node | None) -> list[Node]:
    """What its value is a weighted sum of, whether or not their gradients pass."""

    def keeps_values(node: Node) -> bool:
        return node.name == "neg" or (
            node.effect in (*facts.LINEAR, "join", "cut") and node.name != "compare"
        )

    return _walk([root], keeps_values)


def summands(*roots: Node | None) -> list[Node]:
    """What the value is a weighted sum of."""
    return _walk(roots, lambda node: node.effect in (*facts.LINEAR, "join") and not node.cut)


def addends(root: Node) -> list[Node]:
    """The terms that it adds up, each with its factors."""

    def is_a_sum(node: Node) -> bool:
        return node.effect in (*facts.SUMS, "join") and not node.cut

    return [each for each in _walk([root], is_a_sum) if not is_a_sum(each)]


def viewed(root: Node) -> list[Node]:
    """What the value may share its memory with."""
    views = ("index", "to", "view", "unsqueeze", "squeeze")
    return _walk([root], lambda node: not node.cut and (node.effect == "join" or node.name in views))


def is_an_unknown_method(call: Node) -> bool:
    """It is only taken for a submodule. Some of its results may have no graph, or one of their own."""
    return call.source is not None and call.source.label.startswith("()")


def saves_output(node: Node) -> bool:
    return node.effect != "layer" and facts.has_trait(node.name, "saves-output")


class Certain:
    """What a gradient reaches on every path. A set of nodes is a bit mask, so that joins stay cheap."""

    def __init__(self) -> None:
        self._numbered: list[Node] = []
        self._masks: dict[Node, int] = {}

    def mask(self, node: Node | None) -> int:
        if node is None or node.cut:
            return 0
        if node not in self._masks:
            earlier = [self.mask(each) for each in node.inputs if node.effect != "unknown"]
            mask = reduce(and_, earlier) if node.effect == "join" else reduce(or_, earlier, 0)
            if node.source or node.is_term or saves_output(node):
                mask |= 1 << len(self._numbered)
                self._numbered.append(node)
            self._masks[node] = mask
        return self._masks[node]

    def shared(self, *roots: Node | None) -> Iterator[Node]:
        """The layers, weights, terms and saved outputs that each root reaches, newest first."""
        mask = reduce(and_, map(self.mask, roots))
        while mask:
            highest = mask.bit_length() - 1
            mask ^= 1 << highest
            yield self._numbered[highest]
