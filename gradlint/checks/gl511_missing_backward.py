"""GL511: a loop or a function steps its optimizer, and nothing back-propagates."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import (
    BadHook,
    Called,
    Differentiation,
    Evaluated,
    GradRead,
    Returned,
    Stepped,
    Zeroed,
)
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Obj
from gradlint.analysis.libraries import kinds
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries import lopsided, updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check
from gradlint.core.events import Site
from gradlint.syntax import tree

FILLS_GRADIENTS = Does.BACKWARD | Does.READ_GRAD | Does.TRAINER


@check("GL511", Need(anywhere=Does.STEP | Does.ZERO), Need(Does.STEP, Does.OPTIMIZE), unless=Does.BACKWARD)
def missing_backward(t: Training) -> Iterator[Fault]:
    history = t.history
    if any(map(history.every, (Evaluated, BadHook))) or _may_be_filled_by_hand(t):
        return
    if any(not isinstance(each, Returned) for each in history.every(Differentiation)):
        yield from _under_a_setting(t)
        return
    for step in history.every(Stepped):
        this = history.round_of(step.time) or _call_that_clears_first(t, step)
        if this and this.repeats and _is_for_gradients(t, step.optimizer) and not _may_be_filled(t, this):
            signs = [*_left_uncalled(this), *_forward_passes(t, this, step)]
            if signs and not _may_hide_one(t, this, step):
                yield fault("missing", step.site, SOMETIMES, signs[0])


def _under_a_setting(t: Training) -> Iterator[Fault]:
    for step in t.history.every(Stepped):
        this = updates.turn_of(t, step)
        if not (this and this.loop and _is_for_gradients(t, step.optimizer)) or _may_be_filled(t, this):
            continue
        passes = t.history.between(Differentiation, this.loop.start, this.loop.end)
        if updates.may_be_done_unseen(t, FILLS_GRADIENTS, step.optimizer, this.start, this.end):
            continue
        if passes and lopsided.is_skipped(t, passes, t.steps(step.optimizer), step, this.loop):
            yield fault("branch", step.site, SOMETIMES, (passes[0].site, "the only backward pass is here"))


def _call_that_clears_first(t: Training, step: Stepped) -> Stretch | None:
    """Then no caller's backward pass can serve the step."""
    call = t.history.call_of(step.time)
    zeroes = t.history.between(Zeroed, call.start, step.time) if call else []
    return call if any(t.clears(each, step.optimizer) and must(each, step) for each in zeroes) else None


def _may_be_filled_by_hand(t: Training) -> bool:
    is_written = any(each.is_by_hand for each in t.history.every(Zeroed))
    return is_written or any(not each.is_shown for each in t.history.every(GradRead))


def _may_be_filled(t: Training, this: Stretch) -> bool:
    """By a call in the loop that is not followed."""
    whole = this.loop or this
    return t.history.hides(FILLS_GRADIENTS, whole.start, whole.end)


def _left_uncalled(this: Stretch) -> Iterator[tuple[Site, str]]:
    for statement in getattr(this.site, "body", ()):
        if isinstance(statement, tree.Attribute) and statement.name == "backward":
            yield statement, "without `()` this does nothing"


def _is_for_gradients(t: Training, stepped: Obj) -> bool:
    """One of the project's own may work without them."""
    return not stepped.cls and (kinds.is_optimizer(stepped) or t.is_cleared(stepped))


def _forward_passes(t: Training, this: Stretch, step: Stepped) -> Iterator[tuple[Site, str]]:
    """The calls in this round, with gradients on, of a model that the optimizer may hold."""
    for mark, module in t.history.targets(Called):
        if mark.time in this and not mark.node.cut and may(mark, step) and t.holds(step.optimizer, module):
            yield mark.site, "the model runs here"


def _may_hide_one(t: Training, this: Stretch, step: Stepped) -> bool:
    """Whether an unknown call may run the backward pass: by its name, or since it gets the optimizer."""
    followed = (each for each in t.history.visits if any("backward" in word for word in each.words))
    is_named = any("backward" in each.called for each in tree.calls(this.site, *followed))
    return is_named or updates.may_be_done_unseen(t, FILLS_GRADIENTS, step.optimizer, this.start, this.end)
