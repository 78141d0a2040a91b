"""What an optimizer holds that is frozen, or that the model no longer has."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import (
    Adopted,
    BackwardPass,
    By,
    Called,
    Copied,
    Optimizes,
    Replaced,
    Reshaped,
    Trainable,
    Unresolved,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import NONE, Mark, Obj, Param, Source, options
from gradlint.analysis.libraries import building
from gradlint.checks.faults import ALWAYS, SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.optimizers import is_filtered
from gradlint.checks.queries.training import Training
from gradlint.syntax import outline

MADE = "the optimizer takes its parameters here"


def frozen_by(t: Training, by: By) -> Iterator[Fault]:
    return (found for optimizer in t.optimizers for cause, found in _frozen(t, optimizer) if cause is by)


def outdated(t: Training) -> Iterator[Fault]:
    return (found for setting in t.history.every(Optimizes) for found in _outdated(t, setting))


def _frozen(t: Training, optimizer: Obj) -> Iterator[tuple[By, Fault]]:
    """Frozen parameters in an optimizer are harmless, unless they are all it has or a library froze them."""
    settings = t.settings(optimizer)
    held = [each for setting in settings for each in setting.parameters]
    moments: list[Mark] = [*t.steps(optimizer)] or [*settings[:1]] * all(map(is_filtered, held))
    if not (held and moments):
        return
    # A freeze after the backward pass keeps the gradients.
    moments += filter(None, map(t.last_backward, t.steps(optimizer)))
    later = t.history.after(BackwardPass, settings[0].time) if t.steps(optimizer) else ()
    moments += (each for each in later if optimizer in t.consumers(each))
    freezes = [[_lasting_freeze(t, each.owner, now) for now in moments] for each in held]
    is_closed = not any(each.tensors or (each.is_open and optimizer.type) for each in settings)
    is_closed = is_closed and not any(t.near(Reshaped, each.owner) for each in held)
    is_all = is_closed and all(map(all, freezes)) and (optimizer.type or optimizer.source is Source.BUILT)
    for parameter, (freeze, *others) in zip(held, freezes, strict=True):
        if freeze and all(others) and (is_all or (freeze.by is not By.USER and not is_filtered(parameter))):
            way = (settings[0].site, "nothing is left to train here" if is_all else MADE)
            certainty = ALWAYS if is_all and not freeze.cause else SOMETIMES
            yield (
                freeze.by,
                fault(
                    "all" if is_all else "part",
                    freeze.site,
                    certainty,
                    (freeze.cause, "the setting comes from here"),
                    way,
                    what=t.name(parameter.owner),
                ),
            )


def _lasting_freeze(t: Training, module: Obj, now: Mark) -> Trainable | None:
    """Where the program thaws it at other times, a call that was not followed may have done so again."""
    freeze = t.freeze(module, now)
    is_switched = any(each.value for each in t.near(Trainable, module))
    return None if freeze and is_switched and t.history.hides(Does.FREEZE, freeze.time, now.time) else freeze


def _outdated(t: Training, setting: Optimizes) -> Iterator[Fault]:
    """What happens to a model between the making of its optimizer and a step."""
    if setting.is_open or not t.steps(setting.optimizer):
        return
    for parameter in {(each.owner, is_filtered(each)): each for each in setting.parameters}.values():
        for mark, module, message in _changes(t, setting, parameter):
            steps = [each for each in t.steps(setting.optimizer) if each.time > mark.time and may(each, mark)]
            since = module.born if message == "added" else mark.time  # it may get a group before its place
            later = [each.optimizer for each in t.history.after(Optimizes, since)]
            if steps and _may_make_an_optimizer(t, mark.time, steps[0].time):
                continue
            if steps and may(mark, setting) and not t.held(module, later) and t.trained_after(mark, module):
                certainty = (mark.certainty if isinstance(mark, Replaced) else None) or SOMETIMES
                is_for_another_kind = any(map(_asks_for_a_class, mark.path - setting.path))
                if is_for_another_kind or _may_be_made_anew(t, setting, mark):
                    certainty = UNSETTLED
                yield fault(
                    message, mark.site, certainty, (setting.site, MADE), (steps[0].site, "and steps here")
                )
                if message == "added":
                    return  # one new optimizer would take all the other layers too


def _may_make_an_optimizer(t: Training, start: int, end: int) -> bool:
    """By a call that is not followed, or an unknown method such as Lightning's `setup_optimizers`."""
    names = (each.name for each in t.history.between(Unresolved, start, end))
    return t.history.hides(Does.OPTIMIZE, start, end) or any(each.endswith("_optimizers") for each in names)


def _may_be_made_anew(t: Training, setting: Optimizes, change: Mark) -> bool:
    """Between a constructor and the method that is judged, any other method may run."""
    holder = t.history.instance
    if not holder or t.history.call_of(change.time):
        return False
    names = (name for name, value in holder.attrs.items() if setting.optimizer in options(value))
    assignments = frozenset(f"{name}{outline.SET}" for name in names)
    return any(method.has(assignments) for method, _ in updates.methods_not_run(t))


def _asks_for_a_class(test: tuple[object, bool]) -> bool:
    """A shared helper has branches for kinds of object that this program may never make."""
    claim, truth = test
    return truth and type(claim) is tuple and claim[0] == "isinstance"


def _may_be_built_once(t: Training, adopted: Adopted, module: Obj, setting: Optimizes) -> bool:
    """And before the optimizer: by the same line, or by a call of the model that was not followed."""
    if adopted.is_lazy and any(each.time < setting.time for each in t.on(Called, module)):
        return True
    is_repeated = any(each.site is adopted.site for each in t.history.before(Adopted, setting.time))
    return is_repeated and not adopted.path <= setting.path


def _is_meant_to_train(t: Training, adopted: Adopted, layer: Obj) -> bool:
    """It has random weights, or takes the place of a part that trains."""
    if t.is_fresh(layer):
        return True
    is_new = layer.source is Source.BUILT and (
        building.has_weights(layer) or layer.type == structure.PARAMETER
    )
    olds = [each for each in structure.modules_in(adopted.replaces or NONE) if each.is_module]
    return is_new and not t.on(Copied, layer) and bool(olds) and not any(map(t.may_be_frozen, olds))


def _changes(t: Training, setting: Optimizes, held: Param) -> Iterator[tuple[Mark, Obj, str]]:
    def since(mark: Mark, module: Obj) -> bool:
        return mark.time > setting.time and (held.owner in t.above(module) or module in t.above(held.owner))

    def is_mended(replaced: Replaced, module: Obj) -> bool:
        """Whether a weight that the optimizer has is tied to it, or put back."""
        donors = (each.donor for each in t.on(Replaced, module) if each.time >= replaced.time)
        return any(each and each.born < setting.time and t.holds(setting.optimizer, each) for each in donors)

    for replaced, module in t.history.targets(Replaced):
        if (
            replaced.certainty
            and since(replaced, module)
            and not (
                replaced.by == "assignment" and (is_mended(replaced, module) or t.freeze(module, replaced))
            )
        ):
            yield replaced, module, replaced.by
    for adopted, module in t.history.targets_after(Adopted, setting.time):
        is_new = adopted.child.born > setting.time and held.owner in t.above(module)
        is_new = is_new and not _may_be_built_once(t, adopted, module, setting)
        parts = (each for each in structure.below(adopted.child) if is_new and each.born > setting.time)
        layers = (each for each in parts if _is_meant_to_train(t, adopted, each))
        if any(is_filtered(held) or not t.on(Trainable, each) for each in layers):
            yield adopted, adopted.child, "added"
    for thaw, module in t.history.targets_after(Trainable, setting.time):
        is_passed_over = is_filtered(held) and since(thaw, module)
        if thaw.value and (is_passed_over or _is_beside(t, held, thaw, module)) and t.freeze(module, setting):
            yield thaw, module, "unfrozen"


def _is_beside(t: Training, held: Param, thaw: Trainable, module: Obj) -> bool:
    """Another part of the same model is thawed, which no optimizer was ever given."""
    is_of_the_same_model = t.above(module)[-1] is t.above(held.owner)[
        -1
    ] and held.owner not in structure.below(module)
    return is_of_the_same_model and thaw.whole and t.is_whole_program and not t.held(module, t.optimizers)
