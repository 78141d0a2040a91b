"""Whether a cut leaves the loss, one term of it, or a module without a gradient.

Cuts are everywhere in correct code. One counts only if something that is being trained lies behind it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import (
    Altered,
    BackwardPass,
    Differentiation,
    Returned,
    Scored,
    SumReturned,
    Trainable,
    Written,
)
from gradlint.analysis.domain.paths import Path
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node, Obj, Source
from gradlint.checks.faults import ALWAYS, SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import constants, factors, forwards, graph
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Holds, Training
from gradlint.checks.registry import Need, in_a_framework
from gradlint.core import facts
from gradlint.core.events import Certainty, CutKind, Site
from gradlint.syntax import tree

Blame = tuple[CutKind | None, Fault]  # None where no cut is to blame, but a forced `requires_grad`
NEEDS = (
    in_a_framework(Does.CUT | Does.FORWARD),
    Need(Does.SUM | Does.CUT, Does.REDUCE),
    Need(Does.SUM | Does.REDUCE, Does.CUT),
    *forwards.NEEDS,
)


def blamed_on(t: Training, kind: CutKind | None) -> Iterator[Fault]:
    return (found for cause, found in t.once(_review) if cause is kind)


def _review(t: Training) -> Iterator[Blame]:
    for mark in t.history.every(Differentiation):
        if mark.loss and isinstance(mark, BackwardPass | Returned):
            yield from LossReview(t, mark, mark.loss).faults()
    sums = {each.site: each for each in t.history.every(SumReturned)}.values()
    judged = set(graph.behind(*(each.loss for each in t.passes))) if sums else set()
    for each in sums:
        if each.node not in judged and any(
            node.cut and node.cut.kind is CutKind.DETACH for node in graph.summands(each.node)
        ):
            says = f"returned from `{each.function}`"
            returned = Returned(each.site, each.path, each.node, says, is_hook=each.function == "forward")
            found = LossReview(t, returned, each.node).faults()
            yield from (blame for blame in found if blame[1].certainty is not UNSETTLED)
    yield from forwards.review(t)


@dataclass
class LossReview:
    """One loss that is back-propagated, or returned to a caller who may do so."""

    t: Training
    mark: Differentiation
    root: Node

    def faults(self) -> Iterator[Blame]:
        is_backward = isinstance(self.mark, BackwardPass)
        if not graph.boundary(self.root):
            if is_backward:
                yield from self._forced()
        elif self._learns(self.root):
            yield from self._dead_terms()
            if is_backward:
                yield from self._dead_on_a_branch()
                yield from self._starved()
                yield from self._samples()
                yield from self._forced()
        elif is_backward and any(may(each, self.mark) for each in graph.boundary(self.root)):
            yield from self._dead_loss()

    # What learns

    @cached_property
    def optimizers(self) -> list[Obj]:
        return self.t.consumers(self.mark)

    @cached_property
    def training(self) -> Path:
        return self.mark.path | {(paths.TRAINING, True)}

    def _learns(self, root: Node) -> bool:
        return any(map(self._may_learn, self.t.attached(root)))

    def _may_learn(self, node: Node) -> bool:
        if node.source is None or not self.t.may_require_grad(node, self.mark):
            return False
        held = self.t.held(node.source, self.optimizers)
        if node.effect != "leaf":
            return not self.optimizers or held > Holds.NO
        if node.is_term and node.inputs and node in graph.summands(self.root):
            return held > Holds.MAYBE
        return held > Holds.NO or not self.optimizers or self.t.reads_tensor_gradients

    def _is_trained(self, node: Node) -> bool:
        """Whether this very backward is meant to train the node's source."""
        source = node.source
        if source is None or (node.effect == "given" and not source.is_module) or self.t.freeze(source, node):
            return False
        is_engine = source is getattr(self.mark, "engine", None) and source in self.optimizers
        is_penalized = node.effect == "weight" and any(
            source in self.t.above(each) for each in self.t.sources(self.root)
        )
        return (
            is_engine
            or self.t.held(source, self.optimizers) >= Holds.SOME
            or (
                (is_penalized or source in self.t.sources(self.root))
                and not (node.effect == "unknown" and not source.is_module)
                and self._may_learn(node)
            )
        )

    def _severed(self, cut: Node) -> list[Node]:
        """The sources that the cut alone keeps a gradient from."""
        return [node for node in (cut, *graph.attached(*cut.inputs)) if node.source]

    def _cuts(self, root: Node) -> list[Node]:
        """The cuts behind a value on a path of training; those behind a target come last."""
        nodes = dict.fromkeys([*graph.predictions(root), *graph.behind(root)])
        return [node for node in nodes if node.cut and not paths.contradicts(node.path, self.training)]

    def _culprits(self, root: Node) -> list[Node]:
        return [cut for cut in self._cuts(root) if any(map(self._is_trained, self._severed(cut)))]

    # The whole loss

    def _dead_loss(self) -> Iterator[Blame]:
        sources = [node for node in self.t.attached(self.root) if self.t.may_require_grad(node, self.mark)]
        revived = {mark.node for mark in self.t.history.every(Altered) if mark.how == "leaf"}
        revived -= {each for node in sources for each in node.inputs}
        if not revived.isdisjoint(graph.boundary(self.root)):
            return  # it was made to require grad under another name
        if any(node.source and self._is_left_out(node.source) for node in sources):
            return  # the optimizer is to blame
        culprits = self._culprits(self.root)
        if not culprits and all(node.effect == "leaf" for node in sources):
            models_cut = (c for c in self._cuts(self.root) if any(map(self._is_model, self._severed(c))))
            culprits = list(models_cut)
        if not (culprits or sources):  # whatever lies behind it, the backward pass raises
            culprits = [
                cut for cut in self._cuts(self.root) if cut in graph.summands(self.root) and cut.inputs
            ]
        if culprits:
            forced = [
                (node.site, "this hides the error, and trains nothing")
                for node in sources
                if node.effect == "leaf"
            ]
            is_sure = must(culprits[0], self.mark) and len(forced) == len(sources)
            certainty = ALWAYS if is_sure else SOMETIMES
            if self.mark.off and not self.mark.path <= culprits[0].path:
                certainty = UNSETTLED  # a step that also evaluates may skip its backward pass then
            if self._is_a_bootstrapped_target(culprits[0]):
                certainty = UNSETTLED  # then it is the prediction whose graph is out of sight
            if is_sure or may(culprits[0], self.mark):
                yield self._blame("whole", culprits, certainty, *forced[:1])

    def _is_a_bootstrapped_target(self, cut: Node) -> bool:
        is_switched_off = cut.cut is not None and cut.cut.kind is CutKind.NO_GRAD
        return is_switched_off and cut not in graph.predictions(self.root)

    def _dead_on_a_branch(self) -> Iterator[Blame]:
        """A branch cuts the whole loss, and the backward follows whichever branch is taken."""
        branches = {cut.path: cut for cut in graph.boundary(self.root) if not must(cut, self.mark)}
        for path, cut in branches.items():
            is_taken = may(cut, self.mark) and must(self.mark, cut) and (paths.TRAINING, False) not in path
            is_chosen = all(_is_setting(claim) for claim, _ in path - self.mark.path)
            is_gather = cut.cut and cut.cut.kind is CutKind.GATHER
            if not (is_taken and (is_chosen or is_gather)):
                continue
            reached = graph.attached_on(path, self.root)
            if is_chosen and not any(map(self._may_learn, reached)):
                yield self._blame("whole", [cut], SOMETIMES)
            elif is_gather:
                yield from self._starved_by_gather(cut, [node.source for node in reached if node.source])

    def _starved_by_gather(self, cut: Node, reached: list[Obj]) -> Iterator[Blame]:
        """A gather is often skipped on one process, where all then trains."""
        t = self.t
        if t.is_whole_program and all(each.site is self.mark.site for each in t.passes):
            modules = [node.source for node in self._severed(cut) if node.source and self._is_trained(node)]
            if modules and not any(t.overlap(one, other) for one in modules for other in reached):
                above = (m for m in t.above(modules[0]) if not any(t.overlap(m, other) for other in reached))
                whole = [modules[0], *(m for m in above if m.is_module)][-1]
                yield self._blame("starved", [cut], SOMETIMES, what=t.name(whole))

    def _is_left_out(self, module: Obj) -> bool:
        t = self.t
        stepping = [each for each in t.optimizers if t.steps(each)] or t.optimizers
        return t.is_fresh(module) and not (t.may_be_frozen(module) or t.held(module, stepping))

    def _is_model(self, node: Node) -> bool:
        is_called = node.effect in ("layer", "weight", "leaf") or (
            node.effect == "unknown" and bool(node.inputs)
        )
        return is_called and node.source is not None and not self.t.freeze(node.source, node)

    def _forced(self) -> Iterator[Blame]:
        """On a loss with a graph the assignment raises, and on one without it only hides the error."""
        for node, _ in self._spine():
            is_the_loss = node.is_term or node is self.root
            if node.effect == "leaf" and node.inputs and is_the_loss and not self.t.reads_tensor_gradients:
                sources = graph.attached(*node.inputs)
                if any(self.t.may_require_grad(each, self.mark) for each in sources if each.effect != "leaf"):
                    if isinstance(node.site, tree.Attribute) and must(node, self.mark):
                        yield None, fault("forced", node.site, SOMETIMES, (self.mark.site, self.mark.says))
                    elif not any(map(self.t.requires_grad, sources)):
                        yield None, fault("forced", node.site, UNSETTLED, (self.mark.site, self.mark.says))

    # One term

    def _spine(self, path: Path = paths.ANYWHERE) -> Iterator[tuple[Node, bool]]:
        """The nodes of which the loss is a weighted sum, and whether each must be a scalar."""
        is_scalar = (
            self.mark.is_loss
            if isinstance(self.mark, Returned)
            else getattr(self.mark, "is_of_a_scalar", True)
        )
        pending, seen = [(self.root, is_scalar)], {self.root}
        for node, is_scalar in pending:
            yield node, is_scalar
            if node.cut or node.effect not in (*facts.LINEAR, "join", "leaf"):
                continue
            inputs = [each for each in node.inputs if not paths.contradicts(path, each.path)]
            if node.effect == "scale":
                inputs = [each for each in inputs if each.effect != "given" and self._learns(each)]
                if len(inputs) > 1 or (node.name.startswith("div") and inputs != list(node.inputs[:1])):
                    continue
                if self._has_an_unknown_multiplier(node, inputs):
                    continue
            pending += [(each, is_scalar and node.effect != "reduce") for each in inputs if each not in seen]
            seen.update(inputs)

    def _has_an_unknown_multiplier(self, product: Node, others: list[Node]) -> bool:
        """Whether the unknown factor may be what learns, since the others have only unknowns to learn by."""
        learning = [each for other in others for each in self.t.attached(other) if each.source]
        has_one = product.name.startswith("mul") and any(each.effect == "given" for each in product.inputs)
        return has_one and all(each.effect in ("given", "unknown") and not each.is_term for each in learning)

    def _dead_terms(self) -> Iterator[Blame]:
        spine = list(self._spine())
        terms = {
            term: node
            for node, is_scalar in spine
            if node.effect in facts.SUMS and not node.cut and self._learns(node) and not self._is_sifted(node)
            for term in (_without_factors(each) for each in node.inputs if not self._is_sifted(each))
            if (is_scalar or (_is_term(term) and not _centres(node, term))) and self._is_constant(term)
        }
        live = {node for node, _ in spine if not (node.cut or self._is_constant(node))} if terms else set()
        if any(set(graph.values(term)) & live & dict(self._spine(term.path)).keys() for term in terms):
            return  # a straight-through estimate: one term gives the value, and another the gradient
        in_use = self._constants_in_use(live, set(terms)) if terms else set()
        for term, total in terms.items():
            culprits = [cut for cut in graph.summands(term) if self._ends_a_loss(cut)] or self._culprits(term)
            culprits = culprits or [cut for cut in self._cuts(term) if self._ends_a_loss(cut)]
            culprits = culprits or [cut for cut in graph.boundary(term) if self._ends_a_live_call(cut)]
            culprits = [
                cut for cut in culprits if not constants.is_meant(self.t, self.mark, total, term, cut)
            ]
            if not in_use.isdisjoint(culprits):
                culprits = self._comparison(term, in_use)
            if culprits:
                is_guess = isinstance(self.mark, Returned) and not self._is_a_loss(
                    self.mark, total, culprits[0]
                )
                if is_guess and not _is_computed(culprits[0]):
                    continue
                certainty = UNSETTLED if is_guess else SOMETIMES
                yield self._blame("term", culprits, certainty, (total.site, "added to the loss here"))

    def _is_constant(self, term: Node) -> bool:
        learning = filter(self._may_learn, self.t.attached(term))
        t, mark = self.t, self.mark
        return all(factors.is_setting(t, each, mark) or factors.is_data(t, each, mark) for each in learning)

    def _ends_a_live_call(self, cut: Node) -> bool:
        """Whether it cuts off a result of the very call that the other terms train."""
        if not isinstance(self.mark, BackwardPass) or paths.contradicts(cut.path, self.training):
            return False
        calls = (
            each for each in graph.behind(cut) if each.effect == "unknown" and each.source and each.inputs
        )
        is_switched_off = cut.cut and cut.cut.kind is CutKind.NO_GRAD
        return bool(is_switched_off) and not set(self.t.attached(self.root)).isdisjoint(calls)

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
        ends = [node for node in live if live.isdisjoint(node.inputs) and terms.isdisjoint(node.inputs)]
        weights = (
            each for node in live if node.effect == "scale" for each in node.inputs if each not in live
        )
        return {
            node
            for node in graph.behind(*ends, *(each for each in weights if not _is_term(each)))
            if node.cut
        }

    def _comparison(self, term: Node, in_use: set[Node]) -> list[Node]:
        """Where a term compares such a constant with a model that no live term uses, its own last cuts."""
        calls = (cut for cut in self._cuts(term) if cut.source and cut.inputs and cut not in in_use)
        is_with_another = any(
            not self._is_trained(each) and (each.effect == "layer" or not self._culprits(each))
            for each in calls
        )
        own = (cut for cut in graph.boundary(term) if cut not in in_use)
        return [cut for cut in own if self._culprits(cut)] if is_with_another else []

    # One module

    def _starved(self) -> Iterator[Blame]:
        t = self.t
        if not t.is_whole_program:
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
        optimized = [p.owner for each in self.optimizers for s in t.settings(each) for p in s.parameters]
        thawed = [part for mark, part in t.history.targets(Trainable) if mark.value and mark.whole]
        if any(each in t.above(module) and not self._is_ever_reached(each) for each in optimized + thawed):
            return True
        settings = sorted(t.on(Trainable, module), key=lambda mark: mark.time)
        if settings and not (settings[-1].value and settings[-1].whole):
            return False
        if cut.cut and cut.cut.kind is CutKind.GATHER:
            return True
        return t.is_fresh(module) and t.is_in_sight(module, self.mark) and not self._is_target(cut)

    def _is_target(self, cut: Node) -> bool:
        """Whether the loss only compares with it, as with a fixed random network's output."""
        attached = self.t.attached(self.root)
        layers = (node for node in attached if node.source)
        distances = (n for n in attached if n.effect == "subtract" or facts.has_trait(n.name, "compares"))
        is_compared = cut in graph.behind(*distances) and cut not in graph.behind(*layers)
        return is_compared or cut not in graph.predictions(self.root)

    def _samples(self) -> Iterator[Blame]:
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
                if not is_scored and any(map(self._is_trained, self._severed(cut))):
                    is_optional = any(_is_a_threshold(*each) for each in cut.path - self.mark.path)
                    yield self._blame("unscored", [cut], UNSETTLED if is_optional else SOMETIMES)

    def _sum_with_its_worth(self, draw: Node) -> Node | None:
        """Where the loss adds what another model makes of the draw, as an actor's adds a critic's value."""
        if not any(map(self._is_trained, self._severed(draw))):
            return None
        for total in (node for node, _ in self._spine() if node.effect in facts.SUMS and not node.cut):
            for term in (each for each in total.inputs if not self._learns(each)):
                calls = (each for each in self.t.attached(term) if each.effect == "layer")
                if draw in graph.boundary(*calls):
                    return total
        return None

    def _only_makes_data(self, draw: Node) -> bool:
        """Whether the layers that predict the distribution learn apart from this draw."""
        t = self.t
        if any(each.distribution in draw.inputs for each in t.history.every(Scored)):
            return True
        calls = [node for node in self._severed(draw) if node.source and self._is_trained(node)]
        learns_elsewhere = all(self._is_ever_reached(node.source) for node in calls if node.source)
        readers = {each.source for each in t.attached(self.root) if draw in graph.boundary(*each.inputs)}
        is_fed_back = all(each.source in readers for each in calls)
        return learns_elsewhere and (is_fed_back or set(calls).isdisjoint(t.attached(self.root)))

    def _blame(
        self,
        message: str,
        culprits: list[Node],
        certainty: Certainty,
        *way: tuple[Site | None, str],
        **words: str,
    ) -> Blame:
        first, cut = culprits[0], culprits[0].cut
        assert cut
        switch = [(cut.site, cut.says)] if cut.kind is CutKind.NO_GRAD else []
        others = [
            (each.site, "the graph is also cut here")
            for each in culprits[1:]
            if each.site is not first.site and each.cut != cut
        ]
        steps = [*switch, *others[: 2 - len(switch)], *way, (self.mark.site, self.mark.says)]
        found = fault(message, first.site, paths.weakest(certainty, cut.certainty), *steps, **words)
        return cut.kind, replace(found, unless=Does.BACKWARD) if isinstance(self.mark, Returned) else found


def _is_a_lost_scalar(cut: Node) -> bool:
    """To make a new tensor of a computed one is as sure a sign as to make a number of it."""
    is_rewrapped = cut.name == "tensor" and (
        _is_computed(cut)
        or any(each.effect == "unknown" and each.inputs for each in graph.attached(*cut.inputs))
    )
    if isinstance(cut.site, tree.Call) and cut.site.called == "int":
        return False  # a count
    return cut.name == "item" or is_rewrapped or any(map(_is_term, cut.inputs))


def _is_computed(cut: Node) -> bool:
    """Whether what is cut is more than a count, or a sum of what was given."""
    return any(each.effect in ("compute", "layer", "loss") for each in (cut, *graph.attached(*cut.inputs)))


def _is_a_threshold(claim: object, truth: bool) -> bool:
    """As `if samples > 1`, which as a rule only sampling and evaluation pass."""
    return truth and type(claim) is tuple and str(claim[0]).startswith("GreaterThan")


def _is_setting(claim: object) -> bool:
    """Whether a test is of something that comes from outside, and so holds for a whole run."""
    subject = claim.subject if isinstance(claim, paths.Equals) else claim
    return isinstance(subject, Obj) and subject.source is Source.GIVEN and subject.parent is not None


def _is_term(node: Node) -> bool:
    return node.is_term or (node.effect == "join" and any(each.is_term for each in node.inputs))


def _centres(total: Node, term: Node) -> bool:
    """Whether a statistic is taken from each of many values."""
    return total.effect == "subtract" and not total.is_term and term.effect == "reduce"


def _without_factors(term: Node) -> Node:
    """An unknown that multiplies a scalar is its weight."""
    known = [each for each in term.inputs if each.effect != "given"]
    if term.effect == "scale" and not term.cut and len(known) == 1 and _is_term(known[0]):
        return _without_factors(known[0])
    return term
