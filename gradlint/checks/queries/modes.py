"""Which modules behave otherwise in eval mode, and where a mode may be set."""

from __future__ import annotations

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.marks import Mode
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Mark, Node, Obj
from gradlint.analysis.libraries import kinds
from gradlint.checks.queries import graph, readers, written
from gradlint.checks.queries.training import Training
from gradlint.core import facts
from gradlint.syntax import tree


def layers_that_care(module: Obj) -> list[Obj]:
    layers = (each for each in structure.below(module) if keeps_statistics(each) or kinds.DROPS in each.attrs)
    return [each for each in layers if not readers.is_a_leftover(each)]


def keeps_statistics(layer: Obj) -> bool:
    return kinds.KEEPS_STATISTICS in layer.attrs


def settings(t: Training, module: Obj, start: float = 0, end: float = float("inf")) -> list[Mark]:
    """What may set the mode of it or a part of it, within a stretch."""
    marks: list[Mark] = [*t.near(Mode, module), *t.near(t.exposure, module)]
    return [each for each in marks if start < each.time < end]


def may_be_set_unseen(t: Training, start: float = 0, end: float = float("inf")) -> bool:
    return t.history.hides(Does.MODE, start, end)


def last_switch(t: Training, module: Obj, before: int) -> Mode | None:
    earlier = (each for each in t.on(Mode, module) if each.time < before)
    return max(earlier, key=lambda each: each.time, default=None)


def runs_in_eval_mode(t: Training, call: Node) -> bool:
    last = last_switch(t, call.source, call.time) if call.source else None
    return last is not None and last.evaluates


def is_layer_of(t: Training, node: Node, module: Obj) -> bool:
    """A function that was not followed is taken to run the model that it is given."""
    source = node.source
    is_run = node.effect in ("layer", "unknown") or (node.effect == "given" and source is module)
    return is_run and source is not None and module in t.above(source)


def drops_by_mode(node: Node) -> bool:
    """Whether dropout's function made it, and is told the mode of a module."""
    told = written.argument(node.site, 2, "training") if node.name in facts.words("drops-if-told") else None
    return isinstance(told, tree.Attribute) and facts.of_attribute(told.name) == "training"


def always_drops(node: Node) -> bool:
    """A function that is not told the mode, or a layer that no module holds, under no test of the mode."""
    if node.maker:
        is_deaf = kinds.DROPS in node.maker.attrs and not node.maker.owners
    else:
        is_function = node.source is None and node.name in facts.words("drops-if-told")
        is_deaf = is_function and not written.may_set(node.site, "training")
    return is_deaf and not any(claim == paths.TRAINING for claim, _ in node.path)


def layer_before(node: Node) -> Obj | None:
    """The nearest, which stands for the module whose `forward` made the node."""
    return next((each.source for each in graph.behind(node) if each.effect == "layer"), None)
