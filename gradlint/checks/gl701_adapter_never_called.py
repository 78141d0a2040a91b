"""GL701: LoRA targets the `out_proj` of `nn.MultiheadAttention`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain.marks import Injection
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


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
                    (injection.site, "the adapters are injected here"),
                    (target.bypassed_by, "this attention reads `out_proj.weight` and never calls `out_proj`"),
                    target=target.pattern,
                    path=target.path,
                    attention=target.path.rpartition(".")[0].rpartition(".")[2],
                )
                yield replace(found, mark=injection)
