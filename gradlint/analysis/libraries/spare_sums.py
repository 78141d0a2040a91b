"""A sum of loss terms that is only logged, while one of its terms goes on alone."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import SumLeft
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import Node, Obj, Scope, Tensor, Value
from gradlint.analysis.python.machine import Frame, Machine
from gradlint.core import facts
from gradlint.syntax import tree

DEEPEST = 6  # additions and factors between a sum and its term


def note(m: Machine, leaving: Value, site: tree.Node, frames: list[Frame]) -> None:
    """The value is returned or back-propagated, and these frames may hold a sum of it."""
    nodes = (each.node for each in flattened([leaving]) if isinstance(each, (Tensor, Obj)))
    terms = {node for node in nodes if node and node.is_term}
    if not terms or m.ambient.off:
        return
    for scope in (frame.scope for frame in frames):
        for name, value in scope.cells.items():
            total = value.node if type(value) is Tensor else None
            if total and total.effect in facts.SUMS and total not in terms:
                term = next((each for each in _summands(total, DEEPEST) if each in terms), None)
                if term and isinstance(name, str) and _is_only_logged(m, scope, name):
                    m.record(SumLeft(site, m.path, total, term, name))


def _summands(total: Node, depth: int) -> Iterator[Node]:
    if depth and not total.cut and total.effect in (*facts.SUMS, "scale"):
        for each in total.inputs:
            yield each
            yield from _summands(each, depth - 1)


def _is_only_logged(m: Machine, scope: Scope, name: str) -> bool:
    """By the text, so that a use on a branch that this run does not take counts too."""
    body = (
        scope.function.body
        if scope.function
        else [statement for each in m.code.code_with(scope.module.file, name) for statement in each.block]
    )
    nodes = list(tree.descend(body))
    harmless = {
        *tree.descend(list(_sure_calls(body))),
        *(each for node in nodes for each in _logged_or_set(node, name)),
    }
    return all(node in harmless for node in nodes if isinstance(node, tree.Name) and node.id == name)


def _sure_calls(block: tree.Block) -> Iterator[tree.Call]:
    """Statements that no test can skip. The history shows whether one of them back-propagates the sum."""
    for statement in block:
        if isinstance(statement, tree.Call):
            yield statement
        elif isinstance(statement, (tree.Loop, tree.With)):
            yield from _sure_calls(statement.body)
        elif isinstance(statement, tree.If) and any(
            isinstance(each, (tree.Return, tree.Jump)) for each in tree.descend(statement)
        ):
            return


def _logged_or_set(node: tree.Node, name: str) -> list[tree.Node]:
    match node:
        case tree.Assign(targets=[tree.Name() as target]) if target.id == name:
            return list(tree.descend(node))
        case tree.Attribute() if facts.of_operation(node.name) == "detach":
            return [node.value]
        case tree.Text():
            return list(tree.descend(node))
        case tree.Call(function=tree.Name(id="print" | "float")):
            return list(tree.descend(node))
        case tree.Call(function=tree.Attribute(name=method)) if method in facts.words("data"):
            return list(tree.descend(node))
    return []
