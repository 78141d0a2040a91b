"""GL808: torch's clipping sees only one rank's shard of an FSDP model."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Clipped
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import wrappers
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL808", Need(anywhere=Does.CLIP | Does.DISTRIBUTE), unless=ANYTHING)
def clip_on_shard(t: Training) -> Iterator[Fault]:
    for wrap, module in wrappers.of_kind(t, "fsdp"):
        clips = [each for each in t.history.after(Clipped, wrap.time) if not each.is_elementwise]
        for clip in clips:
            if clip.is_plain and module in clip.modules and wrap.path <= clip.path:
                is_fallback = any(not (each.is_plain or may(each, clip)) for each in clips)
                if not is_fallback:
                    yield fault("shard", clip.site, SOMETIMES, (wrap.site, "the model is sharded here"))
