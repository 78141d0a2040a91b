"""What becomes of the results of `generate`.

Other cuts are judged from the finished graph. This one is followed operation by operation, because it matters
whether token ids or scores are used, and because a fragment with no optimizer in sight shows it too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.joins import distinct_cuts
from gradlint.analysis.domain.marks import DeadLoss, Revived
from gradlint.analysis.domain.values import Generated, Graph, Tensor, Value
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.events import Certainty, Site, Step
from gradlint.core.finding import MOST_RELATED
from gradlint.syntax import tree

LONGEST_WAY = 8
RETURNED = "returned from"
Cuts = tuple[Generated, ...]


def combined(
    m: Machine, kind: str, operands: Sequence[Tensor], site: tree.Node, name: str
) -> tuple[Cuts, Cuts]:
    """The cuts and the dead terms of an operation's result."""
    cuts: list[Generated] = []
    terms: list[Generated] = []
    for position, operand in enumerate(operands):
        if not (operand.cuts or operand.terms):
            continue
        others = [
            other for n, other in enumerate(operands) if n != position and other.graph is not Graph.NONE
        ]
        divides = name.startswith("div") and position > 0
        if kind in facts.LINEAR and not divides and (kind != "scale" or all(map(_is_factor, others))):
            terms += operand.terms
        for cut in operand.cuts:
            if paths.contradicts(cut.path, m.path):
                continue
            if not (cut.sure or cut.floats or kind in facts.SUMS) and _is_reweighted(operand, operands):
                continue
            rivals = [o for o in others if not any(cut.site is each.site and each.sure for each in o.cuts)]
            if not rivals:
                cuts.append(cut)
            else:
                terms += _as_term(cut, operand, rivals, kind, site)
                cuts += _beside_unknown(cut, operand, rivals)
    return distinct_cuts(cuts), distinct_cuts(terms)


def _is_reweighted(operand: Tensor, operands: Sequence[Tensor]) -> bool:
    """An unknown function of sampled tokens, times their reward, is a policy's log-probability."""
    return any(other is not operand and other.cuts for other in operands)


def _is_factor(tensor: Tensor) -> bool:
    return tensor.given and tensor.graph is Graph.UNKNOWN


def _as_term(cut: Generated, operand: Tensor, rivals: list[Tensor], kind: str, site: tree.Node) -> Cuts:
    """A cut value that is added to one with a graph is a dead term, if the two are scalars."""
    if kind not in facts.SUMS or (cut.floats and any(cut.site in rival.fed for rival in rivals)):
        return ()  # the second is a constant that belongs to the live term, as a teacher's entropy does
    if not (operand.scalar or any(rival.scalar for rival in rivals)):
        if kind != "add":
            return ()  # a baseline, or old log-probabilities
        cut = replace(cut, sure=False)
    return stepped((cut,), site, "added to the loss here")


def _beside_unknown(cut: Generated, operand: Tensor, rivals: list[Tensor]) -> Cuts:
    """Whether the result may still have no graph, though another operand may have one."""
    if any(rival.graph is Graph.LIVE for rival in rivals):
        return ()
    is_weighted = operand.scalar and all(map(_is_factor, rivals))
    if not cut.floats and not is_weighted:
        return ()  # token ids, and what is made of them, serve as indices, masks and rewards
    return (replace(cut, sure=False),)


def fed(operands: Sequence[Tensor], with_cuts: bool = True) -> frozenset[Site]:
    used = [cut.site for tensor in operands for cut in tensor.cuts if cut.floats and with_cuts]
    return frozenset(used).union(*[tensor.fed for tensor in operands])


def stepped(cuts: Cuts, site: tree.Node, says: str) -> Cuts:
    def further(cut: Generated) -> Generated:
        is_new = len(cut.way) < LONGEST_WAY and all(step.message != says for step in cut.way)
        return replace(cut, way=(*cut.way, Step(site, says))) if is_new else cut

    return tuple(map(further, cuts))


def returned(value: Value, site: tree.Node, function_name: str) -> Value:
    if not (isinstance(value, Tensor) and (value.cuts or value.terms) and function_name):
        return value
    says = f"{RETURNED} `{function_name}`"
    return replace(value, cuts=stepped(value.cuts, site, says), terms=stepped(value.terms, site, says))


def report(m: Machine, loss: Tensor, end: Step, is_loss: Certainty) -> None:
    """Emit each `generate` that leaves the loss, or a term of it, without a graph."""
    revived = {cut for mark in m.marks(m.world, Revived) for cut in mark.cuts}
    training = m.path | {(paths.TRAINING, True)}
    for whole, cuts in ((False, loss.terms), (True, loss.cuts)):
        for cut in cuts:
            if paths.contradicts(cut.path, training):
                continue
            if not (cut.sure and cut.recognised) or (whole and cut in revived):
                certainty = Certainty.UNSETTLED
            elif whole and loss.graph is Graph.NONE:
                certainty = Certainty.ALWAYS
            elif whole and not m.path <= cut.path:
                certainty = Certainty.UNSETTLED  # the two branches may never be taken together
            else:
                certainty = Certainty.SOMETIMES
            m.record(DeadLoss(cut.site, m.path, whole, paths.weakest(certainty, is_loss), _way(cut, end)))


def _way(cut: Generated, end: Step) -> tuple[Step, ...]:
    """The steps to show. Where there are too many, the later returns go first."""
    steps = [step for step in cut.way if step.site is not end.site]
    while len(steps) >= MOST_RELATED:
        steps.remove(next((s for s in reversed(steps) if s.message.startswith(RETURNED)), steps[-1]))
    return (*steps, end)
