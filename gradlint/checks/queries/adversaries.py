"""Which network an optimizer of unknown make holds, told by how two of them take turns.

In one turn a network judges another's output, which has been cut off. In the other it judges such an output
again, and another optimizer steps. So the first optimizer is the judge's, and the second the maker's.
"""

from __future__ import annotations

from itertools import permutations

from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.queries import graph

Turn = tuple[Obj, Node]  # an optimizer, and the loss whose gradient it applies


def holdings(turns: list[Turn]) -> dict[Obj, set[Obj]]:
    found: dict[Obj, set[Obj]] = {}
    for (optimizer, loss), (rival, theirs) in permutations(dict(turns).items(), 2):
        trained = {each.source for each in _calls(graph.attached(loss))}
        both = _judgements(graph.attached(loss)) & _judgements(graph.attached(theirs))
        for judge, maker in (pair for pair in both if pair[1] not in trained):
            found.setdefault(optimizer, set()).add(judge)
            found.setdefault(rival, set()).add(maker)
    is_clear = all(one.isdisjoint(other) for one, other in permutations(found.values(), 2))
    return found if is_clear else {}


def _judgements(nodes: list[Node]) -> set[tuple[Obj, Obj]]:
    """Each callee, with each other whose result it is given."""
    return {
        (call.source, earlier.source)
        for call in _calls(nodes)
        for earlier in _calls(graph.behind(*call.inputs))
        if call.source and earlier.source and call.source is not earlier.source
    }


def _calls(nodes: list[Node]) -> list[Node]:
    """Of what the unit was given or keeps. A function that is not followed is another object at each call."""
    return [each for each in nodes if each.effect in ("layer", "unknown") and each.source and each.inputs]
