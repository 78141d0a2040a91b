"""A loss that trains nothing at all, always or on one branch."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import (
    Altered,
    Called,
    Differentiation,
    GradCall,
    InputsAttached,
)
from gradlint.analysis.domain.values import Const, Either, Node, Obj, Source
from gradlint.checks.faults import ALWAYS, SOMETIMES, UNSETTLED, fault
from gradlint.checks.queries import graph, loss_inputs
from gradlint.checks.queries.loss_review import Blame, LossReview
from gradlint.checks.queries.moments import is_after_a_test_for_a_graph, is_on_a_guess, may, must
from gradlint.core.events import CutKind
from gradlint.syntax import tree


class WholeLoss(LossReview):
    def dead_loss(self) -> Iterator[Blame]:
        if self.mark.off and is_after_a_test_for_a_graph(self.mark):
            return  # code that also evaluates has tested for that
        sources = [node for node in self.t.attached(self.root) if self.t.may_require_grad(node, self.mark)]
        revived = {mark.node for mark in self.t.history.every(Altered) if mark.how == "leaf"}
        revived -= {each for node in sources for each in node.inputs}
        if not revived.isdisjoint(graph.boundary(self.root)):
            return  # it was made to require grad under another name
        if any(node.source and self._is_left_out(node.source) for node in sources):
            return  # the optimizer is to blame
        if self._stands_in_for_spent_losses(sources):
            return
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
            if self._may_be_misread(culprits, has_a_graph=len(forced) < len(sources)) or self._is_hooked():
                certainty = UNSETTLED
            if is_sure or may(culprits[0], self.mark):
                yield self._blame("whole", culprits, certainty, *forced[:1])

    def _is_hooked(self) -> bool:
        """A forward hook may put layers that train into a frozen model."""
        is_of_a_model = any(each.effect == "layer" for each in self.t.attached(self.root))
        return is_of_a_model and bool(self.t.history.every(InputsAttached))

    def _stands_in_for_spent_losses(self, sources: list[Node]) -> bool:
        """Their own backward passes are done, and a leaf keeps a shared loop's from raising."""
        spent = {each.loss for each in self.t.passes if each.time < self.mark.time}
        cuts = graph.boundary(self.root)
        is_a_leaf = bool(sources) and all(each.effect == "leaf" for each in sources)
        return is_a_leaf and any(not spent.isdisjoint(cut.inputs) for cut in cuts)

    def _may_be_misread(self, culprits: list[Node], has_a_graph: bool) -> bool:
        """Such a loss stops most programs at once, so a guess on the way to it is likely wrong."""
        trained = (node for cut in culprits for node in self._severed(cut) if self._is_trained(node))
        is_of_a_model = any(node.effect != "unknown" or _is_of_a_module(node) for node in trained)
        return (
            (has_a_graph and not is_of_a_model)
            or (self.mark.off is not None and is_on_a_guess(self.mark))
            or self._may_be_no_loss()
            or self._may_have_lost_a_graph()
        )

    def _may_be_no_loss(self) -> bool:
        """A doubtful engine is not seen to be given a scalar."""
        given = (each for each in graph.behind(self.root) if each.site is not self.mark.site)
        return self._has_a_doubtful_engine() and not any(each.is_term for each in given)

    def _may_have_lost_a_graph(self) -> bool:
        """A leaf or a trained layer's result is made, and no loss is seen to use it.

        This one may, by another name or by way of another library's object.
        """
        history, now = self.t.history, self.mark.time
        made = {each.result for each in history.before(Altered, now) if each.how == "leaf"}
        this = history.round_of(now) if self.t.sources(self.root) else None  # it has an unknown input
        calls = (each.node for each in history.between(Called, this.start, now)) if this else ()
        made.update(each for each in calls if not each.cut and self._is_trained(each))
        return bool(made.difference(graph.behind(*(each.loss for each in history.every(Differentiation)))))

    def dead_on_a_branch(self) -> Iterator[Blame]:
        """A branch cuts the whole loss, and the backward follows whichever branch is taken."""
        branches = {cut.path: cut for cut in graph.boundary(self.root) if not must(cut, self.mark)}
        for path, cut in branches.items():
            is_taken = may(cut, self.mark) and must(self.mark, cut) and (paths.TRAINING, False) not in path
            is_chosen = all(_is_setting(c) or self._is_a_flag(c) for c, _ in path - self.mark.path)
            is_gather = cut.cut and cut.cut.kind is CutKind.GATHER
            if not (is_taken and (is_chosen or is_gather)):
                continue
            reached = graph.attached_on(path, self.root)
            if is_chosen and not any(map(self._may_learn, reached)):
                yield self._blame("whole", [cut], SOMETIMES)
            elif is_gather:
                yield from self._starved_by_gather(cut, [node.source for node in reached if node.source])

    def _is_a_flag(self, claim: object) -> bool:
        """Whether it tests a constant that the unit's object has chosen when it was made."""
        holder = self.t.history.instance
        is_a_choice = isinstance(claim, Either) and all(isinstance(each, Const) for each in claim.options)
        return is_a_choice and holder is not None and any(each is claim for each in holder.attrs.values())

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
        stepping = t.stepping or t.optimizers
        return t.is_fresh(module) and not (t.may_be_frozen(module) or t.held(module, stepping))

    def _is_model(self, node: Node) -> bool:
        is_called = node.effect in ("layer", "weight", "leaf") or (
            node.effect == "unknown" and bool(node.inputs)
        )
        return is_called and node.source is not None and not self.t.freeze(node.source, node)

    def forced_prediction(self) -> Iterator[Blame]:
        """A model's output is cut off, made to require grad, and handed straight to the loss function."""
        t = self.t
        if t.reads_tensor_gradients or t.uses("hooks-gradients") or t.history.every(GradCall):
            return
        for term in graph.summands(self.root):
            is_a_criterion = term.effect == "loss" or (term.effect == "unknown" and len(term.inputs) > 1)
            leaf = loss_inputs.behind(term.inputs[0], loss_inputs.RESHAPES) if is_a_criterion else None
            if not (leaf and leaf.effect == "leaf" and leaf.source) or t.held(leaf.source, t.optimizers):
                continue
            for cut in graph.boundary(leaf):
                models = [each.source for each in self._severed(cut) if self._is_model(each)]
                if models and set(models).isdisjoint(t.sources(self.root)) and must(cut, self.mark):
                    way = leaf.site, "this hides the error, and trains nothing"
                    yield self._blame("whole" if term is self.root else "term", [cut], SOMETIMES, way)

    def forced(self) -> Iterator[Blame]:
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


def _is_of_a_module(call: Node) -> bool:
    """Whatever else a model keeps, such as a logger, has methods too."""
    callee = call.source
    return callee is not None and (callee.is_module or bool(callee.owners))


def _is_setting(claim: object) -> bool:
    """Whether a test is of something that comes from outside, and so holds for a whole run."""
    subject = claim.subject if isinstance(claim, paths.Equals) else claim
    return isinstance(subject, Obj) and subject.source is Source.GIVEN and subject.parent is not None
