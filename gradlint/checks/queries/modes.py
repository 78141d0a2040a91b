"""Which modules behave otherwise in eval mode, and where a mode may be set."""

from __future__ import annotations

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Mode
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Mark, Node, Obj
from gradlint.checks.queries import written
from gradlint.checks.queries.training import Training
from gradlint.syntax import tree

NORMS = "torch.nn.BatchNorm"


def layers_that_care(module: Obj) -> list[Obj]:
    """A rate of dropout that a setting gives may be zero."""

    def drops(layer: Obj) -> bool:
        rate = written.argument(layer.site, 0, "p")
        return rate is None or (isinstance(rate, tree.Literal) and bool(rate.value))

    inside = structure.below(module)
    return [e for e in inside if keeps_statistics(e) or (e.type.startswith("torch.nn.Dropout") and drops(e))]


def keeps_statistics(layer: Obj) -> bool:
    if not layer.type.startswith(NORMS) or layer.cls:
        return False
    return not (
        written.argument(layer.site, 4, "track_running_stats") or written.argument(layer.site, 2, "momentum")
    )


def settings(t: Training, module: Obj, start: float = 0, end: float = float("inf")) -> list[Mark]:
    """What may set the mode of it or a part of it, within a stretch."""
    marks: list[Mark] = [*t.near(Mode, module), *t.near(t.exposure, module)]
    return [each for each in marks if start < each.time < end]


def may_be_set_unseen(t: Training, start: float = 0, end: float = float("inf")) -> bool:
    return t.history.hides(Does.MODE, start, end)


def is_layer_of(t: Training, node: Node, module: Obj) -> bool:
    return node.effect in ("layer", "unknown") and node.source is not None and module in t.above(node.source)
