"""GL707: an adapter's configuration names a module that the model does not have."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import Injection, StrayTarget
from gradlint.analysis.domain.summary import Does
from gradlint.checks.faults import ALWAYS, SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import spelling
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check

NEAR = 0.65  # `q_proj` is this near to `qkv_proj`, and `c_attn` is not


@check("GL707", Need(Does.ADAPT, Does.BUILD), Need(Does.BUILD, Does.ADAPT))
def adapter_target_unmatched(t: Training) -> Iterator[Fault]:
    injections = t.history.every(Injection)
    for injection in injections:
        rivals = [
            each for each in injections if each.site is injection.site
        ]  # for the other models that it may get
        has_sound_sibling = any(
            not each.strays and paths.contradicts(each.path, injection.path) for each in injections
        )
        for stray in injection.strays:
            if stray.is_default and has_sound_sibling:
                continue  # that branch is the default model's
            if all(stray.pattern in [other.pattern for other in each.strays] for each in rivals):
                yield from _judged(stray, injection)


def _judged(stray: StrayTarget, injection: Injection) -> Iterator[Fault]:
    """A list may be written for several architectures. So a name counts if it leaves a like layer out."""
    kinds = (".Linear", "Conv1D") if stray.role == "targets" else (".Linear", ".Embedding")
    others = spelling.last_names(each for each in stray.others if each.cls.endswith(kinds))
    taken = spelling.last_names(stray.taken)

    def nearness(name: str) -> float:
        return spelling.nearness(stray.pattern.rpartition(".")[2], name)

    near = [each for each in others if nearness(each) > max([NEAR, *map(nearness, taken)])]
    if not (near or not taken):
        return
    if stray.is_fatal:
        message = "string" if stray.pattern in others else "none"
        certainty = SOMETIMES if stray.is_default else ALWAYS
    else:
        message, certainty = (
            stray.role,
            UNSETTLED if stray.is_default or not near else SOMETIMES,
        )
    shown = spelling.enumerated([max(near, key=nearness)] if near and taken else others)
    way = injection.site, "the adapters are injected here"
    yield fault(message, stray.site, certainty, way, name=stray.pattern, others=shown)
