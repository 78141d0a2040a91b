"""Where a cut starts at `generate`, and where a value turns out to be a loss."""

from __future__ import annotations

from dataclasses import dataclass

from gradlint.core.events import Backward, Certainty, CutKind, DeadLoss, Step
from gradlint.core.facts import Fact
from gradlint.core.finding import MOST_RELATED
from gradlint.flow import models, paths, sharding, tensors
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.values import NONE, Cut, Graph, Mark, Obj, Tensor, Value
from gradlint.syntax import tree


@dataclass(frozen=True, eq=False)
class BackwardPass(Mark):
    by_accelerate: bool


@dataclass(frozen=True, eq=False)
class Revived(Mark):
    """A cut value was changed in place, so other names for it may have a graph after all."""

    cuts: tuple[Cut, ...]


def changed_in_place(m: Machine, value: Value, site: tree.Node) -> None:
    if cuts := tuple(cut for tensor in tensors.carried([value]) for cut in tensor.cuts):
        m.mark(m.world, Revived(site, m.path, cuts))


def generate(m: Machine, fact: Fact, receiver: Obj, args: Arguments) -> Value:
    """Anything may have a method of this name, so it takes a library's model or keywords to be sure."""
    recognised = models.is_pretrained(receiver) or any(name in fact.keywords for name in args.keywords)
    site = args.site.function if isinstance(args.site, tree.Call) else args.site
    sharding.call(m, receiver, site)
    if not recognised and any(tensor.graph is Graph.LIVE for tensor in tensors.carried(args.values)):
        return tensors.through_unknown(m, args.values)
    return Tensor(Graph.NONE, (Cut(site, CutKind.GENERATE, m.path, recognised),))


def backward(
    m: Machine, loss: Value, site: tree.Node, says: str = "back-propagated here", by_accelerate: bool = False
) -> Value:
    report(m, loss, Step(site, says), Certainty.ALWAYS)
    m.emit(Backward(site))
    m.mark(m.world, BackwardPass(site, m.path, by_accelerate))
    return NONE


def report(m: Machine, loss: Value, end: Step, is_loss: Certainty) -> None:
    """Emit each cut that leaves the loss, or a term of it, without a graph."""
    assert isinstance(end.site, tree.Node)
    tensor = tensors.of(m, loss, end.site)
    revived = {cut for mark in m.marks(m.world, Revived) for cut in mark.cuts}
    training = m.path | {(paths.TRAINING, True)}
    # One fault gives one finding, and `generate` is a likelier culprit than a target's `no_grad`.
    causes = [cut for cut in tensor.cuts if cut.kind is CutKind.GENERATE] or tensor.cuts[:1]
    for whole, cuts in ((False, tensor.terms), (True, causes)):
        for cut in cuts:
            if paths.contradicts(cut.path, training):
                continue
            if not (cut.sure and cut.recognised) or (whole and cut in revived):
                certainty = Certainty.UNSETTLED
            elif whole and tensor.graph is Graph.NONE:
                certainty = Certainty.ALWAYS
            elif whole and not m.path <= cut.path:
                certainty = Certainty.UNSETTLED  # the two branches may never be taken together
            else:
                certainty = Certainty.SOMETIMES
            m.emit(DeadLoss(cut.site, cut.kind, whole, paths.weakest(certainty, is_loss), _way(cut, end)))


def _way(cut: Cut, end: Step) -> tuple[Step, ...]:
    """The steps to show. Where there are too many, the later returns go first."""
    steps = [step for step in cut.way if step.site is not end.site]
    while len(steps) >= MOST_RELATED:
        steps.remove(next((s for s in reversed(steps) if s.message.startswith(tensors.RETURNED)), steps[-1]))
    return (*steps, end)
