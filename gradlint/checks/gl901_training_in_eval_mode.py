"""GL901: an evaluation leaves the model in eval mode, and training goes on."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import BackwardPass, Called, Exposed, GradRead, HandedOver, Mode, Stepped
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Mark, Obj, Source
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import graph, modes, updates, wrappers
from gradlint.checks.queries.moments import holds_throughout, may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core.events import Site
from gradlint.syntax import tree


@check("GL901")
def training_in_eval_mode(t: Training) -> Iterator[Fault]:
    for switch, model in t.history.targets(Mode):
        backward = t.trained_after(switch, model) if switch.evaluates else None
        if not backward or backward.by == "framework":
            continue
        runs = [each for each in t.attached(backward.loss) if modes.is_layer_of(t, each, model)]
        # After an `if` with no `else`, the loss may seem to be that of the step before.
        spent = earlier.time if (earlier := t.last_backward(switch)) else 0
        first = min((each for each in runs if each.time > spent), key=lambda each: each.time, default=None)
        if not first or first.time < switch.time or modes.may_be_set_unseen(t, switch.time, backward.time):
            continue
        consumers = [each.optimizer for each in _steps_after(t, backward)] or t.consumers(backward)
        if consumers and first.source and not t.held(first.source, consumers):
            continue  # it only feeds another model that trains
        if _is_for_an_input(t, backward):
            continue
        # The layer may be shared with another model, which is the one that trains now.
        parts = [model, *filter(None, [first.source])]
        since = [each for part in parts for each in modes.settings(t, part, switch.time, backward.time)]
        if any(_may_undo(each, switch, backward) for each in since):
            continue
        if not (
            _evaluates(t, switch, model, backward, first.time) and _was_training(t, switch, model, backward)
        ):
            continue
        layers = [each.site for each in modes.layers_that_care(model)]
        dropped = filter(modes.drops_by_mode, t.attached(backward.loss))
        layers += [each.site for each in dropped if model in t.above(modes.layer_before(each) or model)]
        if layers or not _is_all_known(model):
            # A program that calls `train()` shows that the mode matters to its model.
            matters = layers or any(not each.evaluates for each in t.on(Mode, model))
            way = (
                (_call_in_the_loop(t, switch, backward), "the evaluation is called here"),
                (backward.site, backward.says),
                (layers[0] if layers else None, "this layer is affected"),
            )
            certainty = SOMETIMES if matters and _is_regular(t, switch, backward) else UNSETTLED
            found = fault("left", switch.site, certainty, *way)
            yield replace(
                found, is_clear_cut=bool(layers) and _ends_with_its_round(t, switch, model, backward)
            )


def _steps_after(t: Training, backward: BackwardPass) -> list[Stepped]:
    """A helper's line may serve another optimizer at each call."""
    return t.history.between(Stepped, backward.time, t.end_of_turn(backward))


def _is_for_an_input(t: Training, backward: BackwardPass) -> bool:
    """As in an attack or a saliency map, which are rightly made in eval mode."""
    is_read = any(each.result for each in t.history.between(GradRead, backward.time, t.end_of_turn(backward)))
    return is_read and not _steps_after(t, backward)


def _call_in_the_loop(t: Training, switch: Mode, backward: BackwardPass) -> Site | None:
    """Where a helper switches the mode, the line after which `train()` is missing."""
    loop = t.history.loop_of(switch.time, backward.time)
    own = set(tree.calls(loop.site)) if loop else set()
    return next((each for each in switch.callers if each in own), None)


def _may_undo(later: Mark, switch: Mode, backward: BackwardPass) -> bool:
    """Unknown code that runs only now and then, as a checkpoint's does, is not there to set the mode."""
    if isinstance(later, HandedOver):
        return Does.MODE in later.may_do and may(later, switch)
    return may(later, switch) if isinstance(later, Mode) else must(later, switch, backward)


def _is_all_known(model: Obj) -> bool:
    """Whether the source, or a fact about torch's own layers, tells of every part."""
    parts = (each for each in structure.below(model) if each.is_module or each is model)
    return all(each.source is Source.BUILT and (each.cls or each.type.startswith("torch.")) for each in parts)


def _is_regular(t: Training, switch: Mode, backward: BackwardPass) -> bool:
    """Only a period and the program's settings decide whether it evaluates.

    Any other test may pass only where `train()` comes next, as at the end of an epoch. Beside a period, one
    that must fail is no such sign: it skips the first step, or leaves the loop.
    """
    loop, tests = t.history.loop_of(switch.time, backward.time), switch.path - backward.path
    others = [(claim, truth) for claim, truth in tests if not updates.is_periodic(claim)]
    has_period = len(others) < len(tests)
    others = [(claim, truth) for claim, truth in others if not wrappers.tells_ranks_apart(claim)]
    return all(
        (has_period and not truth) or (loop and holds_throughout(claim, loop)) for claim, truth in others
    )


def _ends_with_its_round(t: Training, switch: Mode, model: Obj, backward: BackwardPass) -> bool:
    """And no other line puts a part in eval mode, which `train()` would undo."""
    this = t.history.round_of(switch.time)
    parts = (each for each in t.near(Mode, model) if each not in t.on(Mode, model))
    return bool(this and backward.time not in this) and not any(each.evaluates for each in parts)


def _evaluates(t: Training, switch: Mode, model: Obj, backward: BackwardPass, end: int) -> bool:
    calls = (each.node for each in t.history.between(Called, switch.time, end))
    used = set(graph.behind(backward.loss))
    is_shown = any(switch.time < each.time < end and must(each, switch) for each in t.on(Exposed, model))
    return is_shown or any(modes.is_layer_of(t, each, model) and each not in used for each in calls)


def _was_training(t: Training, switch: Mode, model: Obj, backward: BackwardPass) -> bool:
    """Whether the same line has trained it in train mode, so that eval mode is no choice for it."""
    for earlier in t.history.before(BackwardPass, backward.time + 1):
        if earlier.site is backward.site and t.reaches(earlier, model):
            before = [
                each
                for each in t.on(Mode, model)
                if each.time < earlier.time and not _is_now_and_then(each, switch, earlier)
            ]
            last = max(before, key=lambda each: each.time, default=None)
            if (not last.evaluates) if last else model.source is not Source.LOADED:
                return True
    return False


def _is_now_and_then(setting: Mode, switch: Mode, backward: BackwardPass) -> bool:
    """Whether it is this very evaluation, and the steps before its first turn go without it."""
    return setting.site is switch.site and updates.counts_batches(setting.path - backward.path)
