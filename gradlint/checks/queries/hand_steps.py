"""A loop that has no optimizer: it reads `.grad`, and changes the weights or an input itself."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import Altered, BackwardPass, GradRead, Stepped, Written, Zeroed
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Mark, Node, Obj
from gradlint.checks.queries import updates
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.syntax import tree


def never_cleared(t: Training) -> Iterator[tuple[BackwardPass, GradRead, Mark]]:
    """Each backward pass, with a read of a gradient that it adds to for ever, and the update after that."""
    history = t.history
    for backward in t.passes if history.every(GradRead) else ():
        this = history.round_of(backward.time)
        if not (this and this.loop and this.repeats) or backward.by != "tensor" or backward.is_partial:
            continue
        for read, subject in _reads(t, backward, this):
            update = next(_updates(t, subject, read.time, this.end), None)
            if (
                update
                and subject.born < this.loop.start
                and all(isinstance(claim, paths.Guard) for claim, _ in update.path - backward.path)
                and t.reaches(backward, subject)
                and not _may_be_cleared(t, subject, read, this.loop)
            ):
                yield backward, read, update
                break


def _reads(t: Training, backward: BackwardPass, this: Stretch) -> Iterator[tuple[GradRead, Obj]]:
    """Each with the module or the bare tensor whose gradient it is."""
    modules = dict(t.history.targets(GradRead))
    for read in t.history.between(GradRead, backward.time, this.end):
        if not read.is_shown and (subject := modules.get(read) or _leaf(read.node)):
            yield read, subject


def _leaf(node: Node | None) -> Obj | None:
    return node.source if node and node.effect == "leaf" else None


def _updates(t: Training, subject: Obj, start: int, end: float) -> Iterator[Mark]:
    for write, module in t.history.targets_after(Written, start):
        if write.time < end and module is subject and not write.is_random:
            yield write
    for change in t.history.between(Altered, start, end):
        node = change.node
        aliased = node.inputs[0] if node.cut and node.name in ("data", "detach") and node.inputs else node
        if change.how in ("write", "values") and _leaf(aliased) is subject:
            yield change


def _may_be_cleared(t: Training, subject: Obj, read: GradRead, loop: Stretch) -> bool:
    history, stretch = t.history, (loop.start, loop.end)
    steps = history.between(Stepped, *stretch)
    return (
        any(_may_clear(t, each, subject) for each in history.between(Zeroed, *stretch))
        or any(t.holds(each.optimizer, subject) is not Holds.NO for each in steps)
        or history.hides(Does.ZERO, *stretch)
        or any(each.time in loop for each in t.near(t.exposure, subject))
        or any(_may_change_it(each, read) for each in tree.descend(loop.site, *_bodies(t)))
    )


def _may_clear(t: Training, zero: Zeroed, subject: Obj) -> bool:
    """A model's `zero_grad` does not reach a bare tensor."""
    owner = zero.subject
    if owner and not subject.is_module and (owner.is_module or updates.is_called(t, owner)):
        return False
    return owner is None or t.overlap(owner, subject) or t.holds(owner, subject) is not Holds.NO


def _bodies(t: Training) -> list[tree.Block]:
    return [each.body for each in t.history.visits if "grad" in each.words]


def _may_change_it(node: tree.Node, read: GradRead) -> bool:
    """It writes to some `.grad`, or is a statement that hands this one or its tensor to a function."""
    match node:
        case tree.Assign(targets):
            return any(map(_is_a_gradient, targets))
        case tree.Call(tree.Attribute(receiver, name)) if name.endswith("_"):
            return _is_a_gradient(receiver)
        case tree.Loop(body=body) | tree.If(then=body) | tree.With(body=body):
            calls = (each for each in body if isinstance(each, tree.Call) and each.called != "print")
            given = (each for call in calls if not call.called.endswith("_") for each in call.positional)
            tensor = getattr(read.site, "value", None)
            return any(_is_a_gradient(each) or _is_same(each, tensor) for each in given)
    return False


def _is_a_gradient(node: tree.Node) -> bool:
    while isinstance(node, (tree.Attribute, tree.Subscript, tree.Call)):
        if isinstance(node, tree.Attribute) and node.name == "grad":
            return True
        node = node.function if isinstance(node, tree.Call) else node.value
    return False


def _is_same(one: object, other: object) -> bool:
    if isinstance(one, tree.Attribute) and isinstance(other, tree.Attribute):
        return one.name == other.name and _is_same(one.value, other.value)
    return isinstance(one, tree.Name) and isinstance(other, tree.Name) and one.id == other.id
