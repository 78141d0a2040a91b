"""What the questions about one loss share: what it trains, what it sums, and which cuts lie behind it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import (
    Differentiation,
    Returned,
)
from gradlint.analysis.domain.paths import Path
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.faults import Fault, fault
from gradlint.checks.queries import graph
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.core import facts
from gradlint.core.events import Certainty, CutKind, Site

Blame = tuple[CutKind | None, Fault]  # None where no cut is to blame, but a forced `requires_grad`


@dataclass
class LossReview:
    """One loss that is back-propagated, or returned to a caller who may do so."""

    t: Training
    mark: Differentiation
    root: Node

    @cached_property
    def optimizers(self) -> list[Obj]:
        """None if, in a function, all have already stepped: this pass is then for one out of sight."""
        t, now = self.t, self.mark.time
        consumers = t.consumers(self.mark)
        are_done = all(t.steps(each) and t.steps(each)[-1].time < now for each in consumers)
        return [] if are_done and not (t.history.is_closed or t.history.round_of(now)) else consumers

    @cached_property
    def training(self) -> Path:
        return self.mark.path | {(paths.TRAINING, True)}

    def learns(self, root: Node) -> bool:
        return any(map(self._may_learn, self.t.attached(root)))

    def _may_learn(self, node: Node) -> bool:
        if node.source is None or not self.t.may_require_grad(node, self.mark):
            return False
        held = self.t.held(node.source, self.optimizers)
        if node.effect != "leaf":
            return not self.optimizers or held > Holds.NO or _is_kept_out_of_sight(node.source)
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

    def _spine(self, path: Path = paths.ANYWHERE) -> Iterator[tuple[Node, bool]]:
        """The nodes of which the loss is a weighted sum, and whether each must be a scalar."""
        is_scalar = (
            self.mark.is_loss
            if isinstance(self.mark, Returned)
            else getattr(self.mark, "is_of_a_scalar", True) and not self._has_a_doubtful_engine()
        )
        pending, seen = [(self.root, is_scalar)], {self.root}
        for node, is_scalar in pending:
            yield node, is_scalar
            inputs = [each for each in node.inputs if not paths.contradicts(path, each.path)]
            if node is self.root and node.effect == "unknown" and not node.source:
                inputs = _scaled_by(node)
            elif node.cut or node.effect not in (*facts.LINEAR, "join", "leaf"):
                continue
            if node.effect == "scale":
                inputs = [each for each in inputs if each.effect != "given" and self.learns(each)]
                if len(inputs) > 1 or (node.name.startswith("div") and inputs != list(node.inputs[:1])):
                    continue
                if self._has_an_unknown_multiplier(node, inputs):
                    continue
            pending += [(each, is_scalar and node.effect != "reduce") for each in inputs if each not in seen]
            seen.update(inputs)

    def _has_a_doubtful_engine(self) -> bool:
        """Only a method's name makes an unknown one. It may be a tensor, and the argument its gradient."""
        engine = getattr(self.mark, "engine", None)
        return engine is not None and not (engine.type or engine.is_module or self.t.steps(engine))

    def _has_an_unknown_multiplier(self, product: Node, others: list[Node]) -> bool:
        """Whether the unknown factor may be what learns, since the others have only unknowns to learn by."""
        learning = (each for other in others for each in self.t.attached(other) if each.source)
        has_one = product.name.startswith("mul") and any(each.effect == "given" for each in product.inputs)
        return has_one and all(each.effect in ("given", "unknown") and not each.is_term for each in learning)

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


def _is_kept_out_of_sight(source: Obj) -> bool:
    """An item of a container that code out of sight has given to a project's object. It may be any result."""
    root, *inner = structure.lineage(source)
    return bool(root.cls and not root.is_module) and any(each.label.startswith("[?") for each in inner)


def _scaled_by(call: Node) -> list[Node]:
    """A function that makes the final loss of one scalar and of settings only scales or averages it."""
    computed = [each for each in call.inputs if each.effect != "given"]
    return computed if len(computed) == 1 and computed[0].is_term and not call.cut else []
