"""GL405: `.grad` is read from a weight that FSDP has flattened."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import GradRead, Wrapped
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL405", Need(anywhere=Does.READ_GRAD | Does.DISTRIBUTE, only_in=""), unless=ANYTHING)
def grad_under_fsdp(t: Training) -> Iterator[Fault]:
    for read, module in t.history.targets(GradRead):
        if read.is_named and not t.uses("summons"):
            for wrap in t.on(Wrapped, module):
                if (
                    wrap.kind == "fsdp"
                    and not wrap.keeps_parameters
                    and wrap.time < read.time
                    and may(wrap, read)
                ):
                    yield fault("flattened", read.site, SOMETIMES, (wrap.site, "the model is sharded here"))
