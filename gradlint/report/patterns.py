"""A model as a flat list of name patterns with one status each, such as `layers.*.q_proj.lora_B`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradlint.core.observation import Status
from gradlint.report import marks, tree
from gradlint.report.tree import ModelPart, Parameters

MOST_ROWS = 16
MOST_TREE_ROWS = 24
MOST_FROZEN_ROWS = 3
TREE_SHARE = 2 / 3  # of its usual rows, for a tree that follows patterns
MOST_CHOICES = 8
THE_REST = "everything else"

Path = tuple[str, ...]


@dataclass(frozen=True)
class _Pattern:
    path: Path
    status: Status
    parameters: Parameters
    repeats: int = 1  # how many modules or parameters it matches
    members: Sequence[Parameters] = ()  # its parameters in each member of its outermost list


def are_needed(root: ModelPart) -> bool:
    """Whether the tree, opened as far as its trouble, would hide what trains, or bury it in other rows."""
    is_mostly_frozen = root.statuses.total() / 2 < root.statuses[Status.FROZEN] < root.statuses.total()
    is_long = root.has_trouble and tree.limited(tree.folded(root), MOST_TREE_ROWS)[1] > 0
    return is_mostly_frozen or is_long or _hides_a_status(root)


def _hides_a_status(part: ModelPart) -> bool:
    return any(map(_hides_a_status, part.children)) if part.hides_trouble else len(part.statuses) > 1


def build(root: ModelPart) -> tuple[ModelPart, int]:
    """The patterns as the children of the tree's root, and how many are left out."""
    every = _folded(root)
    frozen = [each for each in every if each.status is Status.FROZEN]
    if len(frozen) > MOST_FROZEN_ROWS:
        frozen = [_Pattern((THE_REST,), Status.FROZEN, [p for each in frozen for p in each.parameters])]
    kept, rest = _chosen(_shortened([each for each in every if each.status is not Status.FROZEN]))
    more = [tree.summed(list(map(_row, rest)))] if rest else []
    return ModelPart(root.name, root.parameters, [*map(_row, kept), *more, *map(_row, frozen)]), len(rest)


def _row(pattern: _Pattern) -> ModelPart:
    return ModelPart(".".join(pattern.path), pattern.parameters, (), pattern.repeats, pattern.members)


def _folded(root: ModelPart) -> list[_Pattern]:
    """The outermost parts that have one status, with those that differ only in their numbers as one."""
    paths = [tuple(root.within(each.name).split(".", tree.MOST_DEPTH)) for each in root.parameters]
    statuses, children = defaultdict(set), defaultdict(set)
    for path, parameter in zip(paths, root.parameters, strict=True):
        for depth, name in enumerate(path):
            statuses[path[: depth + 1]].add(parameter.status)
            children[path[:depth]].add(name)

    def is_a_row(path: Path) -> bool:
        is_list = len(children[path]) > 1 and all(map(_is_index, children[path]))
        return len(statuses[path]) == 1 and not is_list

    def numbers(holder: Path, names: list[str]) -> str:
        return "*" if len(names) == len(children[holder]) else tree.label(sorted(names, key=int))

    held = defaultdict(list)
    for path, parameter in zip(paths, root.parameters, strict=True):
        row = next(filter(is_a_row, (path[: depth + 1] for depth in range(len(path)))), path)
        held[row, parameter.status].append(parameter)
    found = [_Pattern(path, status, parameters) for (path, status), parameters in held.items()]
    for depth in reversed(range(max(map(len, paths)))):  # from the inside, so that each holder is a real one
        found = _joined(found, depth, _is_index, numbers)
    return found


def _shortened(patterns: list[_Pattern]) -> list[_Pattern]:
    """While there are too many, those that differ in one name become one, such as `{q_proj,v_proj}`."""

    def choices(_: Path, names: list[str]) -> str:
        more = f",… {len(names) - MOST_CHOICES} more" if len(names) > MOST_CHOICES else ""
        return f"{{{','.join(names[:MOST_CHOICES])}{more}}}"

    for depth in reversed(range(max((len(each.path) for each in patterns), default=0))):
        if len(patterns) > MOST_ROWS:
            patterns = _joined(patterns, depth, bool, choices)
    return patterns


def _joined(
    patterns: list[_Pattern],
    depth: int,
    may_vary: Callable[[str], bool],
    label: Callable[[Path, list[str]], str],
) -> list[_Pattern]:
    """Those that differ only at this depth of their paths become one."""
    groups: dict[object, list[_Pattern]] = defaultdict(list)
    for each in patterns:
        varies = depth < len(each.path) and may_vary(each.path[depth])
        groups[each.status, each.path[:depth], each.path[depth + varies :], varies].append(each)
    found = []
    for first, *others in groups.values():
        if others:
            group, holder = [first, *others], first.path[:depth]
            path = (*holder, label(holder, [each.path[depth] for each in group]), *first.path[depth + 1 :])
            parameters = [p for each in group for p in each.parameters]
            repeats = sum(each.repeats for each in group)
            first = _Pattern(path, first.status, parameters, repeats, _members(group, depth))
        found.append(first)
    return found


def _members(group: list[_Pattern], depth: int) -> Sequence[Parameters]:
    if _is_index(group[0].path[depth]):
        return [each.parameters for each in group]
    if len({len(each.members) for each in group}) > 1:
        return ()
    alongside = zip(*(each.members for each in group), strict=True)
    return [[p for member in members for p in member] for members in alongside]


def _chosen(patterns: list[_Pattern]) -> tuple[list[_Pattern], list[_Pattern]]:
    """Those to show, gravest first, and the rest. Each status gets its share of the rows."""
    patterns = sorted(patterns, key=lambda each: list(marks.MARKS).index(each.status))
    seen: Counter[Status] = Counter()
    turns = []
    for position, each in enumerate(patterns):
        seen[each.status] += 1
        turns.append((seen[each.status], position))
    order = [position for _, position in sorted(turns)]
    return [patterns[n] for n in sorted(order[:MOST_ROWS])], [patterns[n] for n in order[MOST_ROWS:]]


def _is_index(name: str) -> bool:
    numbered = tree.NUMBERED.fullmatch(name)
    return bool(numbered and not numbered[1])
