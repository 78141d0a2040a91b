"""GL908: the rate is zero; or a scheduler is not stepped, has the wrong pace, or has another optimizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import amounts, structure
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import (
    BadHook,
    Exposed,
    Loaded,
    Scheduled,
    SchedulerStepped,
    Stepped,
    Unresolved,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Const, Obj
from gradlint.analysis.libraries import kinds
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core import facts

MADE = "the scheduler is made here"


@check("GL908")
def misused_scheduler(t: Training) -> Iterator[Fault]:
    yield from _zero_rates(t)
    for mark, scheduler in t.history.targets(BadHook):
        if mark.how == "idle-scheduler" and not (t.on(SchedulerStepped, scheduler) or _steps_an_unknown(t)):
            yield replace(fault("manual", mark.site, SOMETIMES), unless=Does.STEP)
    for made, scheduler in t.history.targets(Scheduled):
        own = t.on(SchedulerStepped, scheduler)
        steps = [each for each in t.steps(made.optimizer) if each.time > made.time and may(each, made)]
        if not own:
            is_looped = steps and t.history.round_of(steps[0].time) and _is_by_hand(t, steps[0])
            is_idle = is_looped and _is_forgotten(t, made, scheduler) and not _is_an_alternative(t, made)
            if is_idle and not _may_be_wrapped(t, made, steps[0]):
                yield fault("never", made.site, SOMETIMES, (steps[0].site, updates.STEPS))
        elif heir := _heir(t, made, own[-1]):
            way = (
                (t.settings(heir)[0].site, "the optimizer with no scheduler is made here"),
                (own[0].site, "the scheduler steps here"),
            )
            yield fault("other", made.site, SOMETIMES, *way)
        elif not own[0].is_told_the_epoch and (this := t.history.round_of(own[0].time)):
            if any(_counts_epochs(t, made, own[0], this, each) for each in steps):
                yield fault("by-batch", own[0].site, SOMETIMES, (made.site, MADE))
            elif _counts_batches(t, made, own, this, steps):
                yield fault("by-epoch", own[0].site, SOMETIMES, (made.site, MADE))


def _zero_rates(t: Training) -> Iterator[Fault]:
    """It is made with a rate of zero, and all that may change the rate only multiplies it."""
    if t.passes and not any(each.is_of_a_scalar for each in t.passes):
        return  # without a loss there is nothing to learn
    for optimizer in t.optimizers:
        settings, steps = t.settings(optimizer), t.steps(optimizer)
        if not (steps and len(settings) == 1 and settings[0].has_no_rate and t.is_whole_program):
            continue
        if any(type(claim) is tuple and claim[1] == Const(0) for claim, _ in steps[0].path):
            continue  # as under `if rate > 0`, where zero switches it off
        schedules = [pair for pair in t.history.targets(Scheduled) if pair[0].optimizer is optimizer]
        if not all(facts.property_of(each.type, "scales-rate") for _, each in schedules):
            continue
        holders = [optimizer, *(each for _, each in schedules)]
        if t.history.round_of(steps[0].time) and not any(_may_be_set(t, each) for each in holders):
            way = [(made.site, "this only multiplies the rate") for made, _ in schedules[:1]]
            yield fault("zero", settings[0].site, SOMETIMES, *way, (steps[0].site, updates.STEPS))


def _may_be_set(t: Training, holder: Obj) -> bool:
    """The program looks inside it, shows it to unknown code, or loads its state."""
    return any([holder.parts, t.on(Exposed, holder), t.on(Loaded, holder)])


def _is_by_hand(t: Training, step: Stepped) -> bool:
    """A framework that steps the optimizer steps its scheduler too."""
    return any(each is step for _, each in t.once(updates.by_hand))


def _is_forgotten(t: Training, made: Scheduled, scheduler: Obj) -> bool:
    history = t.history
    if not t.is_whole_program or t.on(Exposed, scheduler) or scheduler.parts or history.hides(Does.STEP):
        return False
    if any("[lr]" in each.attrs for each in structure.below(made.optimizer)):
        return False  # the program sets the rate itself
    others = [each for mark, each in history.targets(Scheduled) if mark.optimizer is made.optimizer]
    return not (_steps_an_unknown(t) or any(t.on(SchedulerStepped, e) or t.on(Exposed, e) for e in others))


def _is_an_alternative(t: Training, made: Scheduled) -> bool:
    """Of those that a setting chooses among, the first stands for all."""
    earlier = t.history.before(Scheduled, made.time)
    return any(each.optimizer is made.optimizer and not may(each, made) for each in earlier)


def _may_be_wrapped(t: Training, made: Scheduled, first: Stepped) -> bool:
    """By the project's own subclass of a scheduler, such as a warm-up, which gives torch the optimizer."""
    shown = (each.site for each in t.on(Exposed, made.optimizer) if made.time < each.time < first.time)
    return any(getattr(each, "called", "") == "__init__" for each in shown)


def _steps_an_unknown(t: Training) -> bool:
    """That may be the scheduler, by a way that was not followed."""
    is_lost = any(not t.settings(each.optimizer) for each in t.history.every(Stepped))
    return is_lost or any(each.name == "step" for each in t.history.every(Unresolved))


def _heir(t: Training, made: Scheduled, last: SchedulerStepped) -> Obj | None:
    """The optimizer that steps the same weights in the scheduler's round, in place of its own."""
    this = t.history.round_of(last.time)
    steps = t.history.between(Stepped, this.start, this.end) if this else []
    owners = [each.owner for setting in t.settings(made.optimizer) for each in setting.parameters]
    stepping = {each.optimizer for each in steps}
    if len(stepping) != 1 or made.optimizer in stepping or not must(made, last):
        return None
    [heir] = stepping
    is_scheduled = any(each.optimizer is heir for each in t.history.every(Scheduled))
    is_made = kinds.is_optimizer(heir) and not heir.cls and t.settings(heir)
    return (
        heir if is_made and not is_scheduled and any(t.holds(heir, e) is Holds.ALL for e in owners) else None
    )


def _counts_epochs(t: Training, made: Scheduled, own: SchedulerStepped, this: Stretch, step: Stepped) -> bool:
    """Its length is made of the number that bounds the outer loop, and it steps in the inner one."""
    if not (made.lengths and this.loop and step.time in this and must(own, step)) or made.time in this.loop:
        return False
    outer = t.history.round_of(this.loop.start)
    if not outer or made.time in outer or any(map(updates.is_periodic, own.path)):
        return False
    epochs = amounts.stop_of(outer.item)
    return bool(epochs) and all(each == epochs for each in made.lengths)


def _counts_batches(
    t: Training, made: Scheduled, own: list[SchedulerStepped], this: Stretch, steps: list[Stepped]
) -> bool:
    """Its length is this loop's bound times a `len`, and only the optimizer steps in a loop inside."""
    rounds = [t.history.round_of(each.time) for each in steps if each.time in this and may(each, own[0])]
    if not rounds or this in rounds or made.time in this or any(e.site is not own[0].site for e in own):
        return False
    epochs = Counter(amounts.stop_of(this.item))
    return made.counts_batches or any(
        epochs and epochs < each and any(getattr(e, "label", "") == amounts.LENGTH for e in each - epochs)
        for each in map(Counter, made.lengths)
    )
