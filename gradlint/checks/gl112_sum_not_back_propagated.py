"""GL112: the whole loss is only logged, and one of its terms is back-propagated."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import BackwardPass, Differentiation, Returned, SumLeft
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL112", unless=Does.BACKWARD)
def sum_not_back_propagated(t: Training) -> Iterator[Fault]:
    if not (marks := t.history.every(SumLeft)) or t.history.hides(Does.BACKWARD):
        return
    uses = t.history.every(Differentiation)
    reached = {node.site for node in graph.attached(*(each.loss for each in uses))}
    for mark in marks:
        backward = next((each for each in uses if _trains_on(each, mark)), None)
        lost = [each for each in _terms(mark.total) if each.site not in reached]
        if backward and mark.total.site not in reached and any(_would_train(t, each, mark) for each in lost):
            way = {mark.site: "only one of its terms goes on from here", backward.site: backward.says}
            yield fault("term", mark.total.site, SOMETIMES, *way.items(), name=mark.name)


def _trains_on(use: Differentiation, mark: SumLeft) -> bool:
    is_loss = isinstance(use, BackwardPass) or (isinstance(use, Returned) and use.is_hook and use.is_loss)
    return is_loss and use.time > mark.time and may(use, mark) and mark.term in graph.summands(use.loss)


def _terms(total: Node) -> Iterator[Node]:
    """The scalars that it adds up, without their factors."""
    if total.effect in ("add", "subtract", "scale") and any(each.is_term for each in total.inputs):
        for each in total.inputs if not total.cut else ():
            yield from _terms(each)
    elif total.is_term:
        yield total


def _would_train(t: Training, term: Node, mark: SumLeft) -> bool:
    """Whether it comes from a model that the other term trains. A penalty on the weights alone does not.

    Such a penalty is often logged for an optimizer that applies it as weight decay.
    """
    trained = t.sources(mark.term)
    calls = (node for node in t.attached(term) if node.effect in ("layer", "unknown"))
    return any(node.source in trained and t.may_require_grad(node, mark) for node in calls)
