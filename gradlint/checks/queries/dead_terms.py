"""A term that is added to a loss, and trains nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import Returned
from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.faults import SOMETIMES, UNSETTLED
from gradlint.checks.queries import constants, factors, graph, modes
from gradlint.checks.queries.loss_review import Blame, LossReview
from gradlint.checks.queries.moments import may
from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.syntax import tree


class Terms(LossReview):
    def dead_terms(self) -> Iterator[Blame]:
        spine = list(self._spine())
        terms = {
            term: node
            for node, is_scalar in spine
            if node.effect in facts.SUMS and not node.cut and self._has_a_live_term(node)
            for addend in (_without_factors(each) for each in node.inputs if not self._is_sifted(each))
            for term in ([addend] if self._is_constant(addend) else self._kinds_of(addend))
            if (is_scalar or _stands_as_a_term(node, term)) and self._is_constant(term)
        }
        live = {node for node, _ in spine if not (node.cut or self._is_constant(node))} if terms else set()
        if any(self._is_straight_through(term, live) for term in terms):
            return
        in_use = self._constants_in_use(live, set(terms)) if terms else set()
        for term, total in terms.items():
            culprits = [cut for cut in graph.summands(term) if self._ends_a_loss(cut)] or self._culprits(term)
            culprits = culprits or [cut for cut in self._cuts(term) if self._ends_a_loss(cut)]
            culprits = culprits or [cut for cut in graph.boundary(term) if self._ends_a_live_value(cut)]
            counted = graph.behind(*filter(_is_a_count, graph.behind(term))) if culprits else []
            culprits = [
                cut
                for cut in culprits
                if not (
                    (cut.name == "item" and cut in counted)
                    or constants.is_meant(self.t, self.mark, total, term, cut)
                )
            ]
            if not in_use.isdisjoint(culprits):
                culprits = self._comparison(term, in_use)
            if culprits and not (self._only_evaluates(total) or self._is_a_report(total)):
                is_guess = isinstance(self.mark, Returned) and not self._is_a_loss(
                    self.mark, total, culprits[0]
                )
                if is_guess and not _is_computed(culprits[0]):
                    continue
                certainty = UNSETTLED if is_guess else SOMETIMES
                yield self._blame("term", culprits, certainty, (total.site, "added to the loss here"))

    def gathered_terms(self) -> Iterator[Blame]:
        """A term has nothing to train in a run that gathers, though it has on a single process."""
        gathers = [cut for cut in graph.boundary(self.root) if cut.cut and cut.cut.kind is CutKind.GATHER]
        for total, is_scalar in self._spine() if gathers else ():
            for term in map(_without_factors, total.inputs) if is_scalar and total.effect == "add" else ():
                for cut in (
                    each for each in gathers if each in graph.boundary(term) and self._culprits(each)
                ):
                    is_dead = not any(map(self._may_learn, graph.attached_on(cut.path, term)))
                    others = (each for each in total.inputs if cut not in graph.behind(each))
                    if is_dead and may(cut, self.mark) and any(map(self.learns, others)):
                        yield self._blame("term", [cut], SOMETIMES, (total.site, "added to the loss here"))

    def _is_straight_through(self, term: Node, live: set[Node]) -> bool:
        """Whether this term gives a value, and a live one its gradient. One call may have many results."""
        shared = _summed_in(term) & live & dict(self._spine(term.path)).keys()
        is_detached = any(each.cut and each.cut.kind is CutKind.DETACH for each in graph.values(term))
        return any(is_detached or each.is_term or not _is_a_call(each) for each in shared)

    def _has_a_live_term(self, total: Node) -> bool:
        """An unknown weight does not make one of a plain number."""
        terms = map(_without_factors, graph.addends(total))
        return not self._is_sifted(total) and any(map(self.learns, terms))

    def _only_evaluates(self, total: Node) -> bool:
        """Whether a function puts each model of the sum in eval mode, and returns the sum to no framework."""
        if not isinstance(self.mark, Returned) or self.mark.is_hook:
            return False
        behind = graph.behind(total)
        if layers := [each for each in behind if each.effect == "layer"]:
            return all(modes.runs_in_eval_mode(self.t, each) for each in layers)
        return any(modes.runs_in_eval_mode(self.t, each) for each in behind if each.effect == "unknown")

    def _is_a_report(self, total: Node) -> bool:
        """Whether a function returns a sum of losses that it has back-propagated itself."""
        if not isinstance(self.mark, Returned) or self.mark.is_hook:
            return False
        spent = graph.summands(*(each.loss for each in self.t.passes if each.time < total.time))
        return not {*filter(_is_term, spent)}.isdisjoint(graph.summands(total))

    def _kinds_of(self, term: Node) -> list[Node]:
        """The losses among which a setting chooses by name. A flag may be there to switch a gradient off."""
        found = []
        for each in term.inputs if term.effect == "join" else ():
            claims = (claim for claim, _ in each.path - self.mark.path)
            found += [each] if any(map(factors.is_a_choice, claims)) else self._kinds_of(each)
        return found

    def _is_constant(self, term: Node) -> bool:
        t, mark = self.t, self.mark
        return all(
            factors.is_setting(t, each, mark)
            or factors.is_data(t, each, mark)
            or factors.is_a_mask(each, term)
            or self._is_only_a_target(each, term)
            for each in filter(self._may_learn, t.attached(term))
        )

    def _is_only_a_target(self, node: Node, term: Node) -> bool:
        """Of the other terms' loss functions. Only a plain `detach` is a way to train one side at a time."""
        if node.effect != "given" or node.source not in self._targets:
            return False
        cuts = [cut for cut in graph.boundary(term) if self._ends_a_live_value(cut)]
        return bool(cuts) and not any(cut.name in ("detach", "data") for cut in cuts)

    @cached_property
    def _predictions(self) -> set[Obj | None]:
        """The unknowns that the sum's loss functions judge as they come, with no model in between."""
        ends = self._operands(are_targets=False)
        return {each.source for each in ends} if all(each.effect == "given" for each in ends) else set()

    @cached_property
    def _targets(self) -> set[Obj | None]:
        targets, others = ({each.source for each in self._operands(side)} for side in (True, False))
        return targets - others

    def _operands(self, are_targets: bool) -> list[Node]:
        """The sources on one side of the sum's loss functions."""
        losses = (each for each in graph.summands(self.root) if each.effect == "loss" and not each.cut)
        if are_targets:  # a distance from a constant may have been written with its sides swapped
            losses = (each for each in losses if self.t.sources(each.inputs[0]))
        side = (each for loss in losses for each in loss.inputs if (each.effect == "target") is are_targets)
        return [each for each in graph.attached(*side) if each.source]

    def _ends_a_live_value(self, cut: Node) -> bool:
        """Whether it cuts off what the other terms train: a call's result, or a given prediction."""
        if paths.contradicts(cut.path, self.training):
            return False
        live = set(self.t.attached(self.root))
        return any(
            each.source in self._predictions if each.effect == "given" else each in live and _is_a_call(each)
            for each in graph.behind(cut)
        )

    def _is_sifted(self, node: Node) -> bool:
        return any(
            isinstance(claim, paths.TermFilter) and truth for claim, truth in node.path - self.mark.path
        )

    def _ends_a_loss(self, cut: Node) -> bool:
        """Whether it detaches a scalar that may have had a graph."""
        if (
            cut.cut is None
            or cut.cut.kind is not CutKind.DETACH
            or paths.contradicts(cut.path, self.training)
        ):
            return False
        severed = self._severed(cut)
        if self.optimizers and not any(map(self._may_be_optimized, severed)):
            return False  # the loss of a reference model
        return _is_a_lost_scalar(cut) and any(self.t.may_require_grad(each, self.mark) for each in severed)

    def _is_a_loss(self, returned: Returned, total: Node, cut: Node) -> bool:
        """Whether a returned sum is meant to be back-propagated. A metric mixes no number with a graph."""
        if returned.is_hook and returned.is_loss:
            return True
        called = {each.source for each in self._severed(cut) if each.effect != "given"}
        if total.effect == "subtract" and called and called.isdisjoint(self.t.sources(total)):
            return False  # the loss of a reference model
        if cut.cut and cut.cut.kind is CutKind.NO_GRAD and self._ends_a_live_value(cut):
            return any(each.effect == "loss" and not each.cut for each in graph.summands(total))
        if not (cut.cut and cut.cut.kind is CutKind.DETACH and _is_a_lost_scalar(cut)):
            return False
        effects = {each.effect for each in graph.behind(total)}
        if cut.name == "detach" and not called:  # it may be made of a teacher's output
            return any(each.effect == "loss" for each in graph.summands(*cut.inputs))
        return (
            returned.is_hook
            or "loss" in effects
            or (_is_computed(cut) and all(map(_is_term, map(_without_factors, total.inputs))))
        )

    def _may_be_optimized(self, node: Node) -> bool:
        return node.effect == "leaf" or bool(node.source and self.t.held(node.source, self.t.optimizers))

    def _constants_in_use(self, live: set[Node], terms: set[Node]) -> set[Node]:
        """What a live term also uses, as a divergence uses the teacher whose entropy is its constant part."""
        ends = [
            node for node in live if live.isdisjoint(node.inputs) and terms.isdisjoint(graph.summands(node))
        ]
        weights = (
            each for node in live if node.effect == "scale" for each in node.inputs if each not in live
        )
        used = graph.behind(*ends, *(each for each in weights if not _is_term(each)))
        return {node for node in used if node.cut and node.name != "compare"}  # a mask is no part of a value

    def _comparison(self, term: Node, in_use: set[Node]) -> list[Node]:
        """Where a term compares such a constant with a model that no live term uses, its own last cuts."""
        spare = (cut for cut in self._cuts(term) if cut.source and cut not in in_use)
        calls = (cut for cut in spare if cut.inputs or cut.effect == "layer")
        is_with_another = any(
            not self._is_trained(each) and (each.effect == "layer" or not self._culprits(each))
            for each in calls
        )
        own = (cut for cut in graph.boundary(term) if cut not in in_use)
        return [cut for cut in own if self._culprits(cut)] if is_with_another else []


def _is_a_call(node: Node) -> bool:
    """On some data. One without arguments only fetches something."""
    has_arguments = isinstance(node.site, tree.Call) and bool(node.site.positional or node.site.keywords)
    return node.effect in ("unknown", "layer") and node.source is not None and has_arguments


def _summed_in(term: Node) -> set[Node]:
    """What its value is a weighted sum of, but for the weights, which other terms may share."""
    values = graph.values(term)
    products = (each for each in values if each.effect == "scale" and not all(map(_is_a_weight, each.inputs)))
    weights = (factor for each in products for factor in each.inputs if _is_a_weight(factor))
    return {*values}.difference(graph.behind(*weights))


def _is_a_weight(factor: Node) -> bool:
    """Whether it is made of unknown values alone, as `self.sigma ** 2` is, and is no sum over a batch."""
    ends = [each for each in graph.attached(factor) if each.source]
    return bool(ends) and all(each.effect == "given" for each in ends) and not factor.is_term


def _is_a_lost_scalar(cut: Node) -> bool:
    """To make a new tensor of a computed one is as sure a sign as to make a number of it."""
    is_rewrapped = cut.name == "tensor" and (
        _is_computed(cut)
        or any(each.effect == "unknown" and each.inputs for each in graph.attached(*cut.inputs))
    )
    return not _is_a_count(cut) and (cut.name == "item" or is_rewrapped or any(map(_is_term, cut.inputs)))


def _is_a_count(node: Node) -> bool:
    return node.cut is not None and isinstance(node.site, tree.Call) and node.site.called == "int"


def _is_computed(cut: Node) -> bool:
    """Whether what is cut is more than a count, or a sum of what was given."""
    return any(each.effect in ("compute", "layer", "loss") for each in (cut, *graph.attached(*cut.inputs)))


def _is_term(node: Node) -> bool:
    return node.is_term or (node.effect == "join" and any(map(_is_term, node.inputs)))


def _stands_as_a_term(total: Node, addend: Node) -> bool:
    """In a sum that is yet to be averaged. A statistic that is taken from each of many values does not."""
    centres = total.effect == "subtract" and not total.is_term and addend.effect == "reduce"
    is_weighted = total.effect == "add" and addend.name == "mul" and not addend.cut
    return is_weighted or (_is_term(addend) and not centres)


def _is_unknown(node: Node) -> bool:
    """A setting may be named `weight` too."""
    return node.effect == "given" or (node.effect == "weight" and not (node.source and node.source.is_module))


def _without_factors(term: Node) -> Node:
    """An unknown that multiplies a scalar is its weight."""
    known = [each for each in term.inputs if not _is_unknown(each)]
    if term.effect == "scale" and not term.cut and len(known) == 1 and _is_term(known[0]):
        return _without_factors(known[0])
    return term
