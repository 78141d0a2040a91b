"""GL908: a scheduler is never stepped, is stepped too often, or has another optimizer."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Exposed, Scheduled, SchedulerStepped, Stepped, Unresolved
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import updates, written
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Holds, Training
from gradlint.checks.registry import check
from gradlint.syntax import tree

MADE = "the scheduler is made here"
# The argument that says how long each of these lasts. It comes after the optimizer.
LENGTHS = {"StepLR": "step_size", "MultiStepLR": "milestones", "CosineAnnealingLR": "T_max"}


@check("GL908")
def misused_scheduler(t: Training) -> Iterator[Fault]:
    for made, scheduler in t.history.targets(Scheduled):
        own = t.on(SchedulerStepped, scheduler)
        steps = [each for each in t.steps(made.optimizer) if each.time > made.time and may(each, made)]
        if not own:
            if steps and t.history.round_of(steps[0].time) and _is_forgotten(t, made, scheduler):
                yield fault("never", made.site, SOMETIMES, (steps[0].site, updates.STEPS))
        elif heir := _heir(t, made, own[-1]):
            way = (
                (t.settings(heir)[0].site, "the optimizer with no scheduler is made here"),
                (own[0].site, "the scheduler steps here"),
            )
            yield fault("other", made.site, SOMETIMES, *way)
        elif any(_counts_epochs(t, made, scheduler, own[0], each) for each in steps):
            yield fault("by-batch", own[0].site, SOMETIMES, (made.site, MADE))


def _is_forgotten(t: Training, made: Scheduled, scheduler: Obj) -> bool:
    history = t.history
    if not t.is_whole_program or t.on(Exposed, scheduler) or scheduler.parts or history.hides(Does.STEP):
        return False
    is_lost = any(not t.settings(each.optimizer) for each in history.every(Stepped))
    is_lost = is_lost or any(each.name == "step" for each in history.every(Unresolved))
    others = [each for mark, each in history.targets(Scheduled) if mark.optimizer is made.optimizer]
    return not (is_lost or made.path or any(t.on(SchedulerStepped, e) or t.on(Exposed, e) for e in others))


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
    is_made = heir.type.startswith("torch.optim.") and not heir.cls and t.settings(heir)
    return (
        heir if is_made and not is_scheduled and any(t.holds(heir, e) is Holds.ALL for e in owners) else None
    )


def _counts_epochs(
    t: Training, made: Scheduled, scheduler: Obj, own: SchedulerStepped, step: Stepped
) -> bool:
    """Its length is made of the variable that bounds the outer loop, and it steps in the inner one."""
    keyword = LENGTHS.get(scheduler.type.rpartition(".")[2])
    length = written.argument(made.site, 1, keyword) if keyword else None
    inner = t.history.round_of(own.time)
    if (
        not (length and inner and inner.loop and step.time in inner and must(own, step))
        or own.is_told_the_epoch
    ):
        return False
    outer = t.history.round_of(inner.loop.start)
    bound = getattr(outer.site, "iterable", None) if outer else None
    if not (isinstance(bound, tree.Call) and bound.called == "range") or made.time in inner.loop:
        return False
    counted = _variables(length)
    return bool(counted) and counted <= {name for each in bound.positional[-1:] for name in _variables(each)}


def _variables(code: tree.Node) -> set[str]:
    """Such as "args.epochs". Any call but `int` or `round` counts as one too."""
    match code:
        case tree.Name():
            return {code.id}
        case tree.Attribute():
            return {f"{each}.{code.name}" for each in _variables(code.value)}
        case tree.Literal():
            return set()
        case tree.Operation() if code.name != "mul" or not any(map(_is_many, code.operands)):
            return {name for each in code.operands for name in _variables(each)}
        case tree.Sequence():
            return {name for each in code.items for name in _variables(each)}
        case tree.Call() if code.called in ("int", "round") and code.positional:
            return _variables(code.positional[0])
    return {f"?{code.serial}"}


def _is_many(factor: tree.Node) -> bool:
    return isinstance(factor, tree.Literal) and isinstance(factor.value, int | float) and factor.value > 1
