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
    losses = dict(turns)
    judged = {optimizer: _judgements(loss) for optimizer, loss in losses.items() if len(losses) > 1}
    found: dict[Obj, set[Obj]] = {}
    for optimizer, rival in permutations(judged, 2):
        trained = {each.source for each in _calls(graph.attached(losses[optimizer]))}
        for judge, makers in judged[optimizer].items():
            if both := (makers & judged[rival].get(judge, set())) - trained:
                found.setdefault(optimizer, set()).add(judge)
                found.setdefault(rival, set()).update(both)
    is_clear = all(one.isdisjoint(other) for one, other in permutations(found.values(), 2))
    return found if is_clear else {}


def _judgements(loss: Node) -> dict[Obj, set[Obj]]:
    """Each callee that the gradient reaches, with the others whose results it is given."""
    nodes = sorted(graph.behind(loss), key=lambda each: each.time)
    callees = {each: each.source for each in _calls(nodes) if each.source}
    makers: dict[Node, frozenset[Obj]] = {}
    for node in nodes:
        earlier = [
            makers[each] | {callees[each]} if each in callees else makers[each] for each in node.inputs
        ]
        makers[node] = earlier[0].union(*earlier[1:]) if earlier else frozenset()
    found: dict[Obj, set[Obj]] = {}
    for call in _calls(graph.attached(loss)):
        found.setdefault(callees[call], set()).update(makers[call] - {callees[call]})
    return found


def _calls(nodes: list[Node]) -> list[Node]:
    """Of what the unit was given or keeps. A function that is not followed is another object at each call."""
    return [each for each in nodes if each.effect in ("layer", "unknown") and each.source and each.inputs]
