"""GL701: LoRA targets a layer whose weight is read, and which is never called."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Called, Injection, Target
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Node
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.syntax import tree

INJECTED = "the adapters are injected here"


@check("GL701", Need(Does.ADAPT, Does.BUILD), Need(Does.BUILD, Does.ADAPT))
def adapter_never_called(t: Training) -> Iterator[Fault]:
    for injection in t.history.every(Injection):
        certainty = ALWAYS if all(each.bypassed_by for each in injection.targets) else SOMETIMES
        for target in injection.targets:
            if target.bypassed_by:
                found = fault(
                    "target",
                    target.site,
                    certainty,
                    (injection.site, INJECTED),
                    (target.bypassed_by, "this attention reads `out_proj.weight` and never calls `out_proj`"),
                    target=target.pattern,
                    path=target.path,
                    attention=target.path.rpartition(".")[0].rpartition(".")[2],
                )
                yield replace(found, mark=injection)
            elif read := _read_instead(t, target, injection):
                way = (target.site, "this selects the layer"), (injection.site, INJECTED)
                yield replace(fault("read", read.site, SOMETIMES, *way, path=target.path), unless=ANYTHING)


def _read_instead(t: Training, target: Target, injection: Injection) -> Node | None:
    """Where a loss gets the weight of one of the project's layers, which no code calls."""
    layer = target.layer
    if not (layer and t.is_whole_program) or t.history.hides(Does.LAYERS, injection.time):
        return None
    names = {name for owner in layer.owners for name, each in structure.children(owner) if each is layer}
    methods = (each for owner in layer.owners for each in structure.methods(owner))
    if t.near(Called, layer) or any(
        call.method in names for each in methods for call in tree.calls(each.body)
    ):
        return None
    nodes = (node for each in t.passes for node in t.attached(each.loss) if node.time > injection.time)
    return next((each for each in nodes if each.effect == "weight" and each.source is layer), None)
