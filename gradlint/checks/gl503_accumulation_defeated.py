"""GL503: `zero_grad` throws away the gradients that are being accumulated."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import Accumulates, BackwardPass, Exposed, GradRead, Stepped, Zeroed
from gradlint.analysis.domain.values import Const, Obj
from gradlint.checks.faults import SOMETIMES, UNSETTLED, Fault, fault
from gradlint.checks.queries import updates
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.core import facts
from gradlint.syntax import tree


@check("GL503")
def accumulation_defeated(t: Training) -> Iterator[Fault]:
    for backward, step in t.once(updates.by_hand):
        yield from _accumulation(t, backward, step)
        yield from _wrong_test(t, backward, step)


def _wrong_test(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    """Every batch has its backward pass, and a test picks those that step."""
    this = t.history.round_of(backward.time, step.time) or t.history.call_of(backward.time)
    tests = step.path - backward.path
    if not (this and tests) or any(
        not may(each, step) for each in t.steps(step.optimizer) if each.time in this
    ):
        return
    way = (backward.site, backward.says), (step.site, updates.STEPS)
    zeroes = [
        each for each in t.history.between(Zeroed, this.start, this.end) if t.clears(each, step.optimizer)
    ]
    if any(must(each, backward) for each in zeroes) or t.history.between(GradRead, this.start, this.end):
        return
    is_after_its_loop = t.history.round_of(backward.time) not in (None, this)  # it applies what is left over
    if len(tests) == 1 and _is_all_but_every_nth(*tests) and not is_after_its_loop:
        yield fault("inverted", step.site, SOMETIMES, way[0])
    for zero in zeroes:
        if zero.time < backward.time and zero.path - backward.path == tests and updates.counts_batches(tests):
            yield fault("last", zero.site, SOMETIMES, *way)


def _is_all_but_every_nth(test: tuple[object, bool]) -> bool:
    """All but every second batch is still every second batch."""
    claim, truth = test
    if not updates.is_periodic(claim, (paths.REMAINDER,)):
        return False
    if isinstance(claim, paths.Equals):
        return not truth and claim.constant == Const(0)
    return truth and isinstance(claim, Obj)


def _accumulation(t: Training, backward: BackwardPass, step: Stepped) -> Iterator[Fault]:
    history = t.history
    this = history.round_of(backward.time) or history.call_of(backward.time)
    if not this:
        return
    if this.loop and this is not this.loop.rounds[-1]:
        return  # a flag that guards `zero_grad` has its first value in the first round
    blocks = history.between(Accumulates, this.start, backward.time)
    blocks = [each for each in blocks if each.owner in (None, backward.engine)]
    reads = [each for each in history.between(GradRead, this.start, this.end) if not each.is_measured]
    if any(must(each, backward) for each in reads) or (reads and t.has_doubts and not blocks):
        return  # the program may add the gradients up by hand
    shown = (each for each in t.on(Exposed, step.optimizer) if each.time in this and not may(each, step))
    if t.has_doubts and any(shown):
        return  # on the other batches, unknown code may add them up
    models = blocks[-1].models if blocks else ()
    first = history.between(BackwardPass, this.start, this.end)[0]
    for zero in history.between(Zeroed, this.start, this.end):
        if not ((t.clears(zero, step.optimizer) or zero.subject in models) and must(zero, backward)):
            continue
        if not this.loop and _is_behind_a_latch(t, zero):
            continue
        if must(first, backward) and not must(zero, first):
            continue  # this pass is an extra one, which only the batches that step have
        is_on_a_model = zero.subject and (zero.subject.is_module or zero.subject in models)
        way = (backward.site, backward.says), (step.site, updates.STEPS)
        if step.time in this and updates.counts_batches(step.path - backward.path):
            others = (each for each in t.steps(step.optimizer) if each.time in this and may(each, backward))
            if all(may(each, step) for each in others):
                is_sure = not _drops_another_loss(t, zero, step, this)
                yield fault("periodic", zero.site, SOMETIMES if is_sure else UNSETTLED, *way)
        elif step.time in this and blocks and blocks[-1].time < zero.time < backward.time:
            applied = (each for each in t.steps(step.optimizer) if blocks[-1].time < each.time < zero.time)
            if not any(applied):
                yield fault("accelerate", zero.site, SOMETIMES, *way)
        elif step.time in this and blocks and is_on_a_model:
            yield fault("model", zero.site, SOMETIMES, *way)
        elif this.loop and this.repeats and step.time > this.loop.end and zero.time < backward.time:
            is_stepped_inside = history.between(Stepped, this.loop.start, this.loop.end)
            is_one_step = history.round_of(step.time, backward.time) or history.call_of(backward.time)
            if is_one_step and not is_stepped_inside:
                yield fault("inner-loop", zero.site, SOMETIMES, *way)


def _is_behind_a_latch(t: Training, zero: Zeroed) -> bool:
    """Whether its branch sets the very flag that it tests, which has its first value in a lone call."""
    functions = (each for each in (t.history.function, *t.history.visits) if each)
    bodies = [each.body for each in functions if each.has(facts.words("zero-grad"))]
    for branch in (each for each in tree.descend(bodies) if isinstance(each, tree.If)):
        inside = list(tree.descend(branch.then))
        flags = {each.name for each in tree.descend(branch.test) if isinstance(each, tree.Attribute)}
        targets = (target for each in inside if isinstance(each, tree.Assign) for target in each.targets)
        if zero.site in inside and any(getattr(each, "name", None) in flags for each in targets):
            return True
    return False


def _drops_another_loss(t: Training, zero: Zeroed, step: Stepped, this: Stretch) -> bool:
    """It follows another optimizer's turn, and its own has a clearing too. Such a loop seldom accumulates."""
    last = next(t.history.before(Stepped, zero.time), None)
    own = t.history.between(Zeroed, step.time, this.end)
    return bool(last and last.time in this and last.optimizer is not step.optimizer) and any(
        t.clears(each, step.optimizer) and not must(each, zero) for each in own
    )
