"""A model's parameters as a tree of parts, for every format to draw."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby, pairwise

from gradlint.core.observation import ParameterState, Status
from gradlint.report.marks import TROUBLE

NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})")
MOST_EVEN_RANGES = 4
MOST_RANGES = 12
MOST_DEPTH = 24

Parameters = Sequence[ParameterState]


@dataclass(frozen=True, eq=False)
class ModelPart:
    """A module, a parameter, or a group of repeated ones."""

    name: str
    parameters: Parameters  # all that it holds
    children: Sequence[ModelPart] = ()
    repeats: int = 1
    members: Sequence[Parameters] = ()  # its parameters in each member of the nearest group

    @cached_property
    def statuses(self) -> Counter[Status]:
        return Counter(parameter.status for parameter in self.parameters)

    @property
    def has_trouble(self) -> bool:
        return not TROUBLE.isdisjoint(self.statuses)

    @property
    def hides_trouble(self) -> bool:
        """Whether one must look inside to see where the trouble is."""
        return self.has_trouble and len(self.statuses) > 1

    def within(self, name: str) -> str:
        """A name without the root's own."""
        return name.removeprefix(f"{self.name}.") if self.name else name


def build(parameters: Parameters) -> ModelPart:
    """The whole model, named by the path that all of its parameters share."""
    root = _TreeNode()
    for parameter in parameters:
        node = root
        for name in parameter.name.split(".", MOST_DEPTH):
            node = node.children[name]
        node.own.append(parameter)
    children = _children([[root]])
    if len(children) == 1 and children[0].children and children[0].repeats == 1:
        return children[0]
    return ModelPart("", parameters, children)


def folded(part: ModelPart) -> ModelPart:
    """Without the insides of the parts that start folded."""
    children = [folded(c) if c.hides_trouble else replace(c, children=()) for c in part.children]
    return replace(part, children=children)


def limited(root: ModelPart, most: int) -> tuple[ModelPart, int]:
    """Keep `most` parts, and count those left out. The rarest trouble is kept first."""

    def ranked(
        parent: ModelPart, is_hidden: bool, depth: int
    ) -> Iterator[tuple[tuple[float, ...], ModelPart]]:
        for part in parent.children:
            rarity = min((root.statuses[s] for s in part.statuses if s in TROUBLE), default=math.inf)
            yield (is_hidden, rarity, depth), part
            yield from ranked(part, is_hidden or not part.hides_trouble, depth + 1)

    def pruned(parent: ModelPart) -> ModelPart:
        children = [pruned(part) for part in parent.children if part in kept]
        rest = [part for part in parent.children if part not in kept]
        if children and rest:
            children.append(summed(rest))
        return replace(parent, children=children)

    parts = [part for _, part in sorted(ranked(root, False, 0), key=lambda pair: pair[0])]
    kept = set(parts[:most])
    return pruned(root), len(parts) - len(kept)


def summed(parts: Sequence[ModelPart]) -> ModelPart:
    """One row for those that are left out."""
    return ModelPart(f"… {len(parts)} more", [each for part in parts for each in part.parameters])


@dataclass
class _TreeNode:
    own: list[ParameterState] = field(default_factory=list)
    children: defaultdict[str, _TreeNode] = field(default_factory=lambda: defaultdict(_TreeNode))

    @cached_property
    def parameters(self) -> list[ParameterState]:
        return self.own + [each for child in self.children.values() for each in child.parameters]

    @cached_property
    def likeness(self) -> object:
        """Equal for nodes that agree in structure, sizes and statuses."""
        own = tuple((parameter.size, parameter.status) for parameter in self.own)
        return own, frozenset((name, child.likeness) for name, child in self.children.items())


def _children(members: list[list[_TreeNode]]) -> list[ModelPart]:
    """The parts inside nodes that are all alike, given by member of their group."""
    groups = defaultdict(list)
    for name, child in members[0][0].children.items():
        numbered = NUMBERED.fullmatch(name)
        groups[(numbered[1], child.likeness) if numbered else name].append(name)
    parts = []
    for names in groups.values():
        if len(names) > 1:
            inner = [[node.children[name] for nodes in members for node in nodes] for name in names]
        else:
            inner = [[node.children[names[0]] for node in nodes] for nodes in members]
        parts += _parts(names, inner)
    return parts


def _parts(names: list[str], members: list[list[_TreeNode]]) -> list[ModelPart]:
    """One part; or its children under its name, if it is only a link in a chain or a list of layers."""
    name, first, children = label(names), members[0][0], _children(members)
    is_list = all(map(str.isdigit, first.children)) and any(child.repeats > 1 for child in children)
    if not first.own and (len(children) == 1 or is_list):
        return [replace(c, name=f"{name}.{c.name}", repeats=c.repeats * len(names)) for c in children]
    held = [[each for node in nodes for each in node.parameters] for nodes in members]
    everything = [each for member in held for each in member]
    return [ModelPart(name, everything, children, len(names), held if len(held) > 1 else ())]


def label(names: list[str]) -> str:
    """Such as "0-4,6-11", "conv1-3" or "0,2,4,…,38"."""
    if len(names) == 1:
        return names[0]
    matches = [match for name in names if (match := NUMBERED.fullmatch(name))]
    numbers, ranges = [int(match[2]) for match in matches], []
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *others = (number for _, number in run)
        ranges.append(f"{first}-{others[-1]}" if others else str(first))
    is_even = len({later - earlier for earlier, later in pairwise(numbers)}) == 1
    if len(ranges) > (most := MOST_EVEN_RANGES if is_even else MOST_RANGES):
        ranges[most - 1 : -1] = ["…"]
    return matches[0][1] + ",".join(ranges)
