"""GL904: a loss function is given probabilities or scores where it takes something else."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.libraries.losses import UNREDUCED
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import loss_inputs, written
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check

TAKES_LOGITS = ("crossentropy", "binarycrossentropywithlogits", "bcewithlogits")
TAKES_LOGS = ("nll", "kldiv")


@check("GL904")
def wrong_input_to_loss(t: Training) -> Iterator[Fault]:
    for loss, given in t.once(loss_inputs.losses):
        name = loss.name.removesuffix(UNREDUCED)
        kind, shown = written.operation(loss), name.rpartition(".")[2]
        if kind not in (*TAKES_LOGITS, *TAKES_LOGS) or (kind == "nll" and name != loss.name):
            continue  # without a reduction, `nll_loss` may only pick values
        maker = loss_inputs.behind(given, loss_inputs.RESHAPES)
        if maker.cut:
            continue
        if (function := written.operation(maker)) in ("softmax", "sigmoid") and maker.effect == "compute":
            message, way = "twice" if kind in TAKES_LOGITS else "no-log", (loss.site, loss_inputs.USED)
            yield fault(message, loss_inputs.place(maker), SOMETIMES, way, function=function, loss=shown)
        elif kind in TAKES_LOGS and any(
            map(written.is_linear, maker.inputs if function == "matmul" else [maker])
        ):
            yield fault("scores", loss.site, SOMETIMES, (maker.site, "the scores are made here"), loss=shown)
