"""GL807: `loss.backward()` is called where DeepSpeed must do it."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Engine, Wrapped
from gradlint.analysis.domain.summary import ANYTHING
from gradlint.checks.faults import ALWAYS, Fault, fault
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL807", unless=ANYTHING)
def backward_bypasses_engine(t: Training) -> Iterator[Fault]:
    for engine, module in t.history.targets(Engine):
        backward = t.trained_after(engine, module)
        is_prepared = any(each.kind == "accelerate" for each in t.on(Wrapped, module))
        is_needed = engine.setup.certainty is ALWAYS and (is_prepared or engine.setup.zero.stage == 0)
        if is_needed and backward and backward.by == "tensor" and engine.path <= backward.path:
            way = engine.site, "DeepSpeed takes the model here"
            yield fault("accelerate" if is_prepared else "engine", backward.site, ALWAYS, way)
