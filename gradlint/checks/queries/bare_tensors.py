"""A tensor that is made to require grad, and that a module keeps as if it were a parameter."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Stored, TriedOut
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj, Tensor
from gradlint.analysis.libraries import tensors
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import readers
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.syntax import tree


def unregistered(t: Training) -> Iterator[Fault]:
    if t.uses("hooks-gradients"):  # a hook may pass its gradient on to a parameter
        return
    for stored, holder in t.history.targets(Stored):
        leaves = t.sources(stored.value.node if isinstance(stored.value, Tensor) else None)
        if len(leaves) != 1 or leaves[0].type != tensors.LEAF or leaves[0].born < holder.born:
            continue
        if (
            t.held(leaves[0], t.optimizers) <= Holds.MAYBE
            and _serves_as_a_weight(t, holder, stored, leaves[0])
            and not _may_be_taken_outside(t, holder, stored.name)
        ):
            yield fault("tensor", stored.site, SOMETIMES, name=stored.name)


def _serves_as_a_weight(t: Training, holder: Obj, stored: Stored, leaf: Obj) -> bool:
    """State is set again, and a checkpoint's dummy comes to no result."""
    later = t.history.targets_after(TriedOut, stored.time)
    trials = [each for each, module in later if module is holder and each.name == stored.name]
    reached = (node for each in trials for output in each.outputs for node in t.attached(output))
    nodes = (node for node in reached if node.effect not in ("unknown", "inputs"))
    users = [node for node in nodes if any(t.sources(operand) == [leaf] for operand in node.inputs)]
    mixers = {node.effect for node in users if t.sources(node) != [leaf]}
    cancels = mixers == {"add", "subtract"}  # as in `x + dummy - dummy`
    return bool(users) and not cancels and all(each.is_left_alone for each in trials)


def _may_be_taken_outside(t: Training, holder: Obj, name: str) -> bool:
    """Whether other code may train it: it optimizes or differentiates, or keeps or returns what it reads."""
    for file, top, reads in readers.reads_outside(t, holder, name):
        if t.code.summary(file, getattr(top, "name", "")) & (Does.OPTIMIZE | Does.BACKWARD):
            return True
        if any(each in reads for node in tree.descend(top) for each in _kept_by(node)):
            return True
    return False


def _kept_by(node: tree.Node) -> list[tree.Node]:
    match node:
        case tree.Assign() | tree.Return() | tree.Yield():
            return [node.value]
        case tree.Sequence():
            return node.items
        case tree.Mapping():
            return [value for _, value in node.items]
        case tree.Call() if hasattr(list, node.method):
            return node.positional
    return []
