"""GL702: an adapter is loaded for inference and then trained."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import (
    AdapterConfigured,
    By,
    Exposed,
    HandedOver,
    Injected,
    LoadedFrozen,
    Stepped,
    Trainable,
)
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import holdings, updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework

SAVED_CONFIG = "adapter_config.json"  # by which a folder is seen to hold an adapter


@check(
    "GL702",
    Need(anywhere=Does.ADAPT | Does.OPTIMIZE),
    in_a_framework(Does.ADAPT),
    Need(anywhere=Does.LOAD_ADAPTER | Does.ADAPT),
)
def adapter_loaded_frozen(t: Training) -> Iterator[Fault]:
    yield from (replace(each, unless=ANYTHING) for each in holdings.frozen_by(t, By.ADAPTER_LOAD))
    for load, model in t.history.targets(LoadedFrozen):
        yield from _trained_all_the_same(t, load, model)
        may_train = t.passes or t.held(model, t.optimizers) or not t.history.is_script
        if may_train and _stays_frozen(t, load, model):
            yield from _unlike_its_sibling(t, load, model)
            yield from _beside_a_configuration(t, load, model)


def _trained_all_the_same(t: Training, load: LoadedFrozen, model: Obj) -> Iterator[Fault]:
    """It is loaded on one branch, and every run that takes that goes on to train the model."""
    for step in t.history.after(Stepped, load.time):
        if must(step, load) and not must(load, step) and t.holds(step.optimizer, model) >= Holds.SOME:
            freeze = t.freeze(model, step.on(load.path))
            if freeze and freeze.site is load.site and not _trains_more(t, step, model):
                yield replace(
                    fault("branch", load.site, SOMETIMES, (step.site, updates.STEPS)), unless=ANYTHING
                )
                return


def _trains_more(t: Training, step: Stepped, model: Obj) -> bool:
    """A frozen adapter may be part of a backbone, below a head that trains."""
    held = (each.owner for setting in t.settings(step.optimizer) for each in setting.parameters)
    return any(each in t.above(model)[1:] for each in held)


def _stays_frozen(t: Training, load: LoadedFrozen, model: Obj) -> bool:
    """A freeze, or unknown code, that comes on every branch is not there to make up for this one."""
    changes = [
        *(each for each in t.near(Trainable, model) if each.value is not False or load.path <= each.path),
        *(each for each in t.near(HandedOver, model) if Does.FREEZE in each.may_do),
        *(each for each in t.near(t.exposure, model) if load.path <= each.path),
    ]
    return not any(each.time > load.time and may(each, load) for each in changes)


def _unlike_its_sibling(t: Training, load: LoadedFrozen, model: Obj) -> Iterator[Fault]:
    """Only whether a saved adapter is given decides between loading it and making one that trains."""
    for made, adapted in t.history.targets(Injected):
        deciding = [claim for claim, truth in load.path if (claim, not truth) in made.path]
        if adapted is model and made.time < load.time and must(made, load):  # the saved one takes its place
            deciding = [claim for claim, _ in load.path - made.path]
        is_trainable = any(each.site is made.site and not each.whole for each in t.on(Trainable, adapted))
        if is_trainable and deciding and all(_asks_for(claim, load) for claim in deciding):
            found = fault("sibling", load.site, SOMETIMES, (made.site, "a new adapter is trainable here"))
            yield replace(found, needs_no_launch=True)  # a run is resumed by hand, with that one flag more


def _beside_a_configuration(t: Training, load: LoadedFrozen, model: Obj) -> Iterator[Fault]:
    """A builder takes a saved adapter or the settings of a new one, and leaves the rest to a framework."""
    injections = t.history.every(Injected)
    if t.passes or injections or not any(_asks_for(claim, load) for claim, _ in load.path):
        return
    for made in t.history.after(AdapterConfigured, load.time):
        is_optional = may(made, load) and not must(made, load)
        if is_optional and any(each.time > made.time for each in t.on(Exposed, model)):
            yield fault("sibling", load.site, SOMETIMES, (made.site, "a new adapter is configured here"))


def _asks_for(claim: object, load: LoadedFrozen) -> bool:
    if isinstance(claim, paths.Both):
        return all(_asks_for(each, load) for side in claim for each, _ in getattr(side, "if_true", ()))
    if isinstance(claim, paths.Exists):
        return claim.path.rpartition("/")[2] == SAVED_CONFIG
    subject = claim.subject if isinstance(claim, paths.Equals) else claim
    return any(subject is each for each in load.folder)
