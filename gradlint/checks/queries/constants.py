"""Telling a constant that belongs in a loss from a term that has lost its gradient."""

from itertools import islice

from gradlint.analysis.domain.marks import BackwardPass, Differentiation, SumReturned
from gradlint.analysis.domain.values import Node
from gradlint.checks.queries import graph
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training

MOST_OTHERS = 20
OF_WEIGHTS = ("weight", "compute", "reduce", "loss")  # a mere setting has none of these behind it


def is_meant(t: Training, backward: Differentiation, total: Node, term: Node, cut: Node) -> bool:
    """Whether the cut value is older than the step that adds it to `total`, and so was never part of it."""
    earlier = (each for each in t.passes if each.site is backward.site and each.time < backward.time)
    if any(cut.inputs and set(cut.inputs) <= set(t.attached(each.loss)) for each in earlier):
        return True  # an earlier step's loss, as in a running baseline
    if _has_its_gradient_elsewhere(t, total, cut):
        return True
    is_baseline = total.effect == "subtract" and term is total.inputs[-1] and term.effect != "scale"
    if is_baseline and (this := t.history.round_of(total.time, backward.time)) and this.loop:
        return cut.time < max(this.loop.start, _training_began(t, backward, total))
    effects = {node.effect for node in graph.behind(cut)}
    is_penalty = effects.isdisjoint(("layer", "unknown")) and not effects.isdisjoint(OF_WEIGHTS)
    return cut.time < _training_began(t, backward, total) and (is_baseline or not is_penalty)


def _has_its_gradient_elsewhere(t: Training, total: Node, cut: Node) -> bool:
    """Whether the term is back-propagated by itself, or is whole in a sum like this one."""
    live = {each for each in graph.summands(total) if each.is_term and not each.cut} - {total}
    # What the live terms have too is a factor, such as a count that all are divided by.
    terms = {each for each in graph.summands(*cut.inputs) if each.is_term} - live or set(cut.inputs)
    since = min((each.time for each in terms), default=cut.time)
    passes = islice(t.history.after(BackwardPass, since), MOST_OTHERS)
    sums = islice(t.history.after(SumReturned, since), MOST_OTHERS)
    others = [
        *((each.loss, True) for each in passes if may(each, cut)),
        *((each.node, False) for each in sums if may(each, cut)),
    ]
    for root, is_a_pass in others:
        summands = set(graph.summands(root))
        if total not in summands and terms & summands and (is_a_pass or live & summands):
            return True
    return False


def _training_began(t: Training, backward: Differentiation, total: Node) -> int:
    """The start of the outermost loop that trains one and the same model, or of a call that recurs."""
    born = max((each.born for each in t.sources(total) if each.is_module and not each.parent), default=0)
    loops = (
        each.loop for each in t.history.rounds if each.loop and total.time in each and backward.time in each
    )
    call = max((time for time in t.history.repeated_calls if time < total.time), default=0)
    first = min((each.start for each in loops if each.start > born), default=0)
    return first or call
