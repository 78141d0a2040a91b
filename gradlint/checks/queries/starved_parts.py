"""A module that reaches a healthy loss only through a cut or a draw."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import (
    Differentiation,
    GradRead,
    Mode,
    Scored,
    Trainable,
    Written,
    Zeroed,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.faults import SOMETIMES, UNSETTLED
from gradlint.checks.queries import graph
from gradlint.checks.queries.loss_review import Blame, LossReview
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.optimizers import Holds
from gradlint.core import facts
from gradlint.core.events import CutKind


class Parts(LossReview):
    def starved(self) -> Iterator[Blame]:
        t = self.t
        if not t.is_whole_program:
            yield from self._starved_optimizers()
            return
        blamed = set()
        for cut in self._cuts(self.root):
            for node in self._severed(cut):
                module = node.source
                if not (module and module.is_module and node.effect != "given" and self._is_trained(node)):
                    continue
                if (
                    cut.cut not in blamed
                    and self._is_meant_to_learn(module, cut)
                    and not self._is_ever_reached(module)
                ):
                    blamed.add(cut.cut)
                    holders = [s for o in self.optimizers if t.holds(o, module) for s in t.settings(o)]
                    way = [(each.site, "optimized here") for each in holders[:1]]
                    yield self._blame(
                        "starved", [cut], SOMETIMES, *way, what=t.name(self._whole_part(module))
                    )

    def _starved_optimizers(self) -> Iterator[Blame]:
        """One is cleared before this pass and steps after it, so no caller can give it other gradients."""
        t = self.t
        if t.history.hides(Does.BACKWARD) or t.history.every(GradRead) or not all(e.loss for e in t.passes):
            return
        reached = [source for mark in t.history.every(Differentiation) for source in t.sources(mark.loss)]
        for optimizer in filter(self._starts_afresh, self.optimizers):
            if any(t.holds(optimizer, each) for each in reached if each.is_module):
                continue
            for cut in (each for each in self._cuts(self.root) if must(each, self.mark)):
                called = (node.source for node in self._severed(cut) if node.effect == "layer")
                held = (each for each in called if each and t.holds(optimizer, each) is Holds.ALL)
                if module := next((each for each in held if not t.may_be_frozen(each)), None):
                    way = t.settings(optimizer)[0].site, "optimized here"
                    yield self._blame("starved", [cut], SOMETIMES, way, what=t.name(module))
                    break

    def _starts_afresh(self, optimizer: Obj) -> bool:
        zeroes = (each for each in self.t.history.before(Zeroed, self.mark.time) if each.subject is optimizer)
        steps = (each for each in self.t.steps(optimizer) if each.time > self.mark.time)
        return all(any(must(each, self.mark) for each in marks) for marks in (zeroes, steps))

    def _whole_part(self, layer: Obj) -> Obj:
        """The largest module around it that no gradient reaches either."""
        return [layer, *(m for m in self.t.above(layer) if m.is_module and not self._is_ever_reached(m))][-1]

    def _is_ever_reached(self, module: Obj) -> bool:
        t = self.t
        sources = (
            node.source
            for mark in t.history.every(Differentiation)
            for node in t.attached(mark.loss)
            if node.source and (node.effect != "given" or node.source.is_module)
        )
        is_reached = any(t.overlap(each, module) and not t.wraps(each, module) for each in sources)
        return is_reached or any(each.loss is None for each in t.passes)

    def _is_meant_to_learn(self, module: Obj, cut: Node) -> bool:
        """An optimizer over a whole model says little: `no_grad` is one way of freezing a part of it."""
        t = self.t
        if not all(mark.is_random for mark in t.near(Written, module)):
            return False  # an average of other weights
        if self._is_a_teacher(module):
            return False
        optimized = [p.owner for each in self.optimizers for s in t.settings(each) for p in s.parameters]
        thawed = [part for mark, part in t.history.targets(Trainable) if mark.value and mark.whole]
        if any(each in t.above(module) and not self._is_ever_reached(each) for each in optimized + thawed):
            return True
        settings = t.trainable_settings(module)
        if settings and not (settings[-1].value and settings[-1].whole):
            return False
        if cut.cut and cut.cut.kind is CutKind.GATHER:
            return True
        return t.is_fresh(module) and t.is_in_sight(module, self.mark) and not self._is_target(cut)

    def _is_a_teacher(self, module: Obj) -> bool:
        """Whether it is put in eval mode for good, apart from what trains."""
        settings = self.t.history.targets(Mode)
        own = [e for e, part in settings if part in self.t.above(module) and not self._is_ever_reached(part)]
        return bool(own) and all(each.evaluates for each in own)

    def _is_target(self, cut: Node) -> bool:
        """Whether the loss only compares with it, as with a fixed random network's output."""
        attached = self.t.attached(self.root)
        layers = (node for node in attached if node.source)
        distances = (n for n in attached if n.effect == "subtract" or facts.has_trait(n.name, "compares"))
        is_compared = cut in graph.behind(*distances) and cut not in graph.behind(*layers)
        return is_compared or cut not in graph.predictions(self.root)

    def samples(self) -> Iterator[Blame]:
        """A sample that is never scored can pass a gradient only by reparameterization."""
        for cut in graph.predictions(self.root):
            is_draw = cut.cut and cut.cut.kind is CutKind.SAMPLE and (paths.TRAINING, False) not in cut.path
            if is_draw and cut in graph.boundary(self.root):
                if total := self._sum_with_its_worth(cut):
                    yield self._blame("term", [cut], SOMETIMES, (total.site, "added to the loss here"))
                if total or self._only_makes_data(cut):
                    continue
                scores = self.t.history.between(Scored, cut.time, self.mark.time)
                # A distribution that is made of the sample scores something else, as a decoder does.
                is_scored = any(cut not in graph.behind(each.distribution) for each in scores)
                is_scored = is_scored or any(  # by a density that is written out
                    node.effect == "subtract"
                    and cut in node.inputs
                    and not set(node.inputs).isdisjoint(graph.behind(*cut.inputs))
                    for node in self.t.attached(self.root)
                )
                if not is_scored and self._cuts_off_what_trains(cut):
                    is_optional = any(_is_a_threshold(*each) for each in cut.path - self.mark.path)
                    yield self._blame("unscored", [cut], UNSETTLED if is_optional else SOMETIMES)

    def _cuts_off_what_trains(self, draw: Node) -> bool:
        """An unknown call does if the rest of the loss trains its result."""
        live = self.t.attached(self.root)
        calls = self._severed(draw)
        return any(self._is_trained(each) or (each in live and each.inputs) for each in calls)

    def _sum_with_its_worth(self, draw: Node) -> Node | None:
        """Where the loss adds what another model makes of the draw, as an actor's adds a critic's value."""
        if not self._cuts_off_what_trains(draw):
            return None
        for total in (node for node, _ in self._spine() if node.effect in facts.SUMS and not node.cut):
            for term in total.inputs:
                calls = [each for each in self.t.attached(term) if each.effect == "layer"]
                if draw in graph.boundary(*calls) and not any(map(self._is_trained, calls)):
                    return total
        return None

    def _only_makes_data(self, draw: Node) -> bool:
        """Whether the layers that predict the distribution learn apart from this draw."""
        t = self.t
        if any(each.distribution in draw.inputs for each in t.history.every(Scored)):
            return True
        calls = [node for node in self._severed(draw) if node.source and self._is_trained(node)]
        if not all(self._is_ever_reached(node.source) for node in calls if node.source):
            return False
        readers = {each.source for each in t.attached(self.root) if draw in graph.boundary(*each.inputs)}
        is_fed_back = all(each.source in readers for each in calls)
        return is_fed_back or set(calls).isdisjoint(t.attached(self.root))


def _is_a_threshold(claim: object, truth: bool) -> bool:
    """As `if samples > 1`, which as a rule only sampling and evaluation pass."""
    return truth and type(claim) is tuple and str(claim[0]).startswith("GreaterThan")
