"""GL902: a model that trains is validated, with dropout on or while BatchNorm learns."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Assessed, Mode
from gradlint.analysis.domain.values import Node, Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import graph, modes
from gradlint.checks.queries.moments import must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import CutKind


@check("GL902")
def validation_in_train_mode(t: Training) -> Iterator[Fault]:
    yield from _never_in_eval_mode(t)
    yield from _deaf_to_eval_mode(t)


def _deaf_to_eval_mode(t: Training) -> Iterator[Fault]:
    """Dropout's function drops by default, and so does a new layer."""
    scored = (side for score in t.history.every(Assessed) for side in score.sides)
    for node in filter(modes.always_drops, graph.behind(*scored)):
        layer = modes.layer_before(node)
        if not layer or (node.maker and modes.settings(t, node.maker)):
            continue
        if (last := modes.last_switch(t, layer, node.time)) and last.evaluates:
            yield fault(
                "loose" if node.maker else "always",
                node.site,
                SOMETIMES,
                (last.site, "eval mode begins here"),
            )


def _never_in_eval_mode(t: Training) -> Iterator[Fault]:
    scores = t.history.every(Assessed)
    if not (scores and t.passes and t.is_whole_program) or modes.may_be_set_unseen(t):
        return
    used = set(graph.behind(*(each.loss for each in t.passes)))
    for score in scores:
        sides = [runs for side in score.sides if (runs := _runs_without_gradients(side))]
        backward = t.last_backward(score)
        if len(sides) != 1 or not backward or backward.by == "framework" or not used.isdisjoint(sides[0]):
            continue
        run = sides[0][0]
        model = _model(t, run)
        ran = {each.maker or each.source for each in graph.behind(*score.sides) if each.effect != "given"}
        layers = [each for each in modes.layers_that_care(model) if not ran.isdisjoint(t.above(each))]
        if _prepares_a_step(t, score):
            continue
        if not (layers and run.cut and t.reaches(backward, model) and t.is_in_sight(model)):
            continue
        chosen = modes.settings(t, model)
        if not any(
            not isinstance(e, Mode) or e.evaluates or backward.time < e.time < run.time for e in chosen
        ):
            way = (
                (run.cut.site, "gradients are switched off here"),
                (layers[0].site, "this layer is affected"),
            )
            yield fault(
                "training", score.site, SOMETIMES, *way, model=model.variable[1] if model.variable else ""
            )


def _prepares_a_step(t: Training, score: Assessed) -> bool:
    """Each batch is scored before it trains, as when its hardest samples are picked."""
    this, backward = t.history.round_of(score.time), t.next_backward(score)
    return bool(this and backward and t.history.round_of(backward.time) is this and must(score, backward))


def _runs_without_gradients(side: Node) -> list[Node]:
    layers = (each for each in graph.behind(side) if each.effect == "layer" and each.source)
    return [each for each in layers if each.cut and each.cut.kind is CutKind.NO_GRAD]


def _model(t: Training, run: Node) -> Obj:
    assert run.source
    return [each for each in t.above(run.source) if each.is_module][-1]
