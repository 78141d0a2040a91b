"""The steps of a training loop, and what comes between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import (
    Accumulates,
    BackwardPass,
    Clipped,
    Engine,
    Exposed,
    Stepped,
    Unresolved,
    Zeroed,
)
from gradlint.analysis.domain.summary import ANYTHING, TRAINS, Does
from gradlint.analysis.domain.values import Func, Mark, Obj, options
from gradlint.analysis.libraries import kinds, signs
from gradlint.checks.queries import graph
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.core import facts
from gradlint.syntax import tree

STEPS = "the optimizer steps here"


def is_periodic(claim: object, labels: tuple[str, ...] = (paths.REMAINDER, paths.PARITY)) -> bool:
    return any(isinstance(each, Obj) and each.label in labels for each in paths.subjects(claim))


def counts_batches(tests: paths.Path) -> bool:
    """A test of a setting or a phase is the same for a whole accumulation."""
    return any(is_periodic(claim) for claim, _ in tests)


def bears_on(t: Training, optimizer: Obj, clip: Clipped) -> bool:
    return not clip.modules or any(t.holds(optimizer, each) for each in clip.modules)


def by_hand(t: Training) -> Iterator[tuple[BackwardPass, Stepped]]:
    """The steps that the program makes itself, each with the backward pass before it."""
    if not t.history.every(Engine):
        for step in t.history.every(Stepped):
            backward = t.last_backward(step)
            if backward and is_plain(t, backward) and _is_an_optimizer(t, backward, step):
                yield backward, step


def turn_of(t: Training, *marks: Mark) -> Stretch | None:
    """The round of a loop that repeats them all; or else the call, if none of them is in a loop."""
    this = t.history.round_of(*(each.time for each in marks))
    if not any(t.history.round_of(each.time) for each in marks):
        this = t.history.call_of(marks[0].time)
    return this if this and this.repeats else None


def is_plain(t: Training, backward: BackwardPass) -> bool:
    """Whether it leaves stepping and clearing to the program. An engine is called or stepped itself."""
    if not (engine := backward.engine):
        return backward.by != "framework"
    is_an_accelerator = any(each.owner is engine for each in t.history.every(Accumulates))
    return is_an_accelerator or not (engine.is_module or t.steps(engine) or is_called(t, engine))


def is_called(t: Training, value: Obj) -> bool:
    """Whether it, or a part of it, takes part in a loss, as a model does."""
    return value in t.once(_in_losses)


def _in_losses(t: Training) -> Iterable[Obj]:
    nodes = graph.behind(*(each.loss for each in t.passes))
    return {each for node in nodes if node.source for each in structure.lineage(node.source)}


def _is_an_optimizer(t: Training, backward: BackwardPass, step: Stepped) -> bool:
    """What is stepped after the optimizer, and is never cleared, is a scheduler, a profiler or an average."""
    stepped = step.optimizer
    if stepped.is_module or _needs_no_gradient(t, stepped):
        return False
    if kinds.is_optimizer(stepped) or step.by_scaler or t.is_cleared(stepped):
        return True
    if any(not parameter.picked for each in t.settings(stepped) for parameter in each.parameters):
        return True  # it was made of a list of parameters
    others = [
        each for each in t.history.between(Stepped, backward.time, step.time) if each.site is not step.site
    ]
    if any(may(each, step) for each in others):
        return False
    later = t.history.between(Stepped, step.time, t.end_of_turn(step))
    return not any(kinds.is_optimizer(each.optimizer) or t.is_cleared(each.optimizer) for each in later)


def _needs_no_gradient(t: Training, optimizer: Obj) -> bool:
    """The project's own `step` reads none and passes nothing on, as a proximal one does."""
    own = next((each for each in structure.functions_of(optimizer) if each.node.name == "step"), None)
    if own is None or not optimizer.type.endswith(".Optimizer") or own.node.has(facts.words("step")):
        return False
    return Does.READ_GRAD not in _summary(t, own)


def may_be_done_unseen(
    t: Training, does: Does, optimizer: Obj, start: float, end: float, counts: Callable[[Mark], bool] = bool
) -> bool:
    """Whether code out of sight may do this to the optimizer within a stretch, by a mark that `counts`.

    Unknown code must have been given the optimizer. Else it is enough that a summary says so: that of a
    call which was not followed, or of a method with the name of one that could not be resolved.
    """
    history, holders = t.history, t.above(optimizer)
    if history.hides(does, start, end):
        return True
    for mark, target in history.targets(t.exposure):
        if (
            start < mark.time < end
            and target in holders
            and getattr(mark, "may_do", ANYTHING) & does
            and counts(mark)
        ):
            return True
    if not t.has_doubts:
        return False
    for callback in history.passed_on:
        if callback.node not in history.visits and _summary(t, callback) & does & TRAINS:
            return True
    names = {each.name for each in history.between(Unresolved, start, end)}
    stepped = (each.optimizer for each in history.between(Stepped, start, end))
    # What the program clears itself is not cleared by its `step`.
    if any(not (each.type or each.cls or (does is Does.ZERO and t.is_cleared(each))) for each in stepped):
        names.add("step")
    return any(t.code.summary_of_methods(t.file, t.script, name) & does for name in sorted(names))


def may_clear(t: Training, zero: Zeroed, optimizer: Obj) -> bool:
    """Two optimizers that both step are taken to hold different weights, unless seen to share some."""
    other = zero.subject
    if not other or other is optimizer or not t.steps(other):
        return t.may_clear(zero, optimizer)
    if other in t.above(optimizer) or optimizer in t.above(other) or other.is_module:
        return True
    is_held = any(other in options(each) for each in optimizer.attrs.values())
    if is_held or {each.site for each in t.steps(other)} & {each.site for each in t.steps(optimizer)}:
        return True  # one wraps the other
    is_any_item = "[?" in other.label + optimizer.label
    is_mutual = not t.settings(optimizer) or _holds_some_of(t, other, optimizer)
    return is_any_item or (_holds_some_of(t, optimizer, other) and is_mutual)


def _holds_some_of(t: Training, optimizer: Obj, other: Obj) -> bool:
    owners = (each.owner for setting in t.settings(other) for each in setting.parameters)
    return any(t.holds(optimizer, each) >= Holds.SOME for each in owners)


def _is_a_scheduler(t: Training, step: Stepped) -> bool:
    backward = t.last_backward(step)
    return bool(backward and not step.optimizer.is_module and not _is_an_optimizer(t, backward, step))


def after_clip(t: Training, clip: Clipped) -> list[Stepped]:
    """The steps that apply the clipped gradients."""
    steps = t.history.between(Stepped, clip.time, t.end_of_turn(clip))
    return [
        each
        for each in steps
        if may(each, clip) and bears_on(t, each.optimizer, clip) and not _is_a_scheduler(t, each)
    ]


def _summary(t: Training, function: Func) -> Does:
    later = function.node.later
    return (
        t.code.summary(function.scope.module.file, later.outline.name)
        if later
        else signs.of_words({*function.node.words} - {each.name for each in function.node.parameters})
    )


def methods_not_run(t: Training) -> Iterator[tuple[tree.FunctionDef, Does]]:
    """Those of the unit's object, each with its summary."""
    history = t.history
    if not history.instance:
        return
    for method in structure.functions_of(history.instance):
        node = method.node
        if node not in history.visits and node is not history.function and node.name != "__init__":
            yield node, _summary(t, method)


def may_be_read_unseen(t: Training, optimizer: Obj, start: float, end: float) -> bool:
    """Whether unknown code gets a model of the optimizer's within a stretch, and so its gradients."""
    exposed = (
        target
        for mark, target in t.history.targets(Exposed)
        if start < mark.time < end and type(mark) is Exposed
    )
    return t.has_doubts and any(each.is_module and t.holds(optimizer, each) for each in exposed)


def is_left_by_its_class(t: Training, optimizer: Obj, does: Does) -> bool:
    """Whether the unit is a method of the object that has the optimizer, and no method does this to it."""
    holder = t.history.instance
    if not (holder and holder.cls) or (holder.cls.is_foreign and holder.type != "torch.nn.Module"):
        return False
    return is_done_by_its_class(t, optimizer, does) is False


def is_done_by_its_class(t: Training, optimizer: Obj, does: Does, only_by_name: bool = False) -> bool | None:
    """Whether another method of the unit's object may do this to the optimizer; None if it has none."""
    holder = t.history.instance
    if not (holder and holder.cls):
        return None
    names = {
        name for name, value in (*holder.attrs.items(), *holder.parts.items()) if optimizer in options(value)
    }
    methods = structure.functions_of(holder)
    # Clearing a model clears the optimizer's gradients too.
    others = (
        each for each in methods if each.node is not t.history.function and each.node.name != "__init__"
    )
    doers = (each.node for each in others if names and _summary(t, each) & does)
    may_be_indirect = does is Does.ZERO and not only_by_name
    is_done = any(
        may_be_indirect or not names.isdisjoint(each.words) or passes_itself_on(each) for each in doers
    )
    return is_done if names else None


def passes_itself_on(method: tree.FunctionDef) -> bool:
    calls = tree.calls(method.body)
    own = [each.name for each in method.parameters[:1]]
    return any(isinstance(each, tree.Name) and each.id in own for call in calls for each in call.positional)
