"""GL910: labels are shifted by hand for a model that shifts them itself."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import ShiftedLabels
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import loss_inputs
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check


@check("GL910")
def labels_shifted_twice(t: Training) -> Iterator[Fault]:
    """Only if the model's own loss is used, and not one that is made of its logits."""
    calls = t.history.every(ShiftedLabels)
    nodes = t.once(loss_inputs.trained) if calls else []
    own_losses = {each.site for each in nodes if each.effect == "loss" and not each.name}
    for call in calls:
        if call.site in own_losses:
            yield fault("twice", call.site, SOMETIMES, (call.window, "the labels are shifted here"))
