"""GL702: an adapter is loaded for inference and then trained."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import By, Injected, LoadedFrozen, Trainable
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import holdings
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check(
    "GL702",
    Need(anywhere=Does.ADAPT | Does.OPTIMIZE),
    in_a_framework(Does.ADAPT),
    Need(anywhere=Does.LOAD_ADAPTER | Does.ADAPT),
)
def adapter_loaded_frozen(t: Training) -> Iterator[Fault]:
    yield from (replace(each, unless=ANYTHING) for each in holdings.frozen_by(t, By.ADAPTER_LOAD))
    if t.passes or not t.history.is_script:
        yield from _unlike_its_sibling(t)


def _unlike_its_sibling(t: Training) -> Iterator[Fault]:
    """Only whether a saved adapter is given decides between loading it and making one that trains."""
    for load, model in t.history.targets(LoadedFrozen):
        later = (each for each in t.near(Trainable, model) if each.time > load.time and may(each, load))
        if any(later) or any(each.time > load.time and may(each, load) for each in t.near(t.exposure, model)):
            continue
        for made in t.on(Injected, model):
            deciding = [claim for claim, truth in load.path if (claim, not truth) in made.path]
            is_trainable = any(each.site is made.site and not each.whole for each in t.on(Trainable, model))
            if is_trainable and deciding and all(_asks_for(claim, load) for claim in deciding):
                yield fault("sibling", load.site, SOMETIMES, (made.site, "a new adapter is trainable here"))


def _asks_for(claim: object, load: LoadedFrozen) -> bool:
    return (claim.subject if isinstance(claim, paths.Equals) else claim) is load.folder
