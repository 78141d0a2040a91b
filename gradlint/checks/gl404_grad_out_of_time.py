"""GL404: `.grad` is read before backward, or after it was cleared."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Asserted, Differentiation, GradRead, Stepped, Zeroed
from gradlint.analysis.domain.summary import ANYTHING, TRAINS, Does
from gradlint.analysis.domain.values import Obj
from gradlint.analysis.libraries import gradients
from gradlint.checks.faults import SOMETIMES, Fault, fault
from gradlint.checks.queries.moments import may, must
from gradlint.checks.queries.optimizers import Holds
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check, in_a_framework


@check("GL404", Need(Does.READ_GRAD), in_a_framework(Does.READ_GRAD), unless=ANYTHING)
def grad_out_of_time(t: Training) -> Iterator[Fault]:
    for read, module in t.history.targets(GradRead):
        if not (read.is_shown or t.history.hides(Does.BACKWARD | Does.TRAINER, end=read.time)):
            yield from _out_of_time(t, read, module)
    for read in t.history.every(GradRead):
        yield from _of_a_new_leaf(t, read)


def _of_a_new_leaf(t: Training, read: GradRead) -> Iterator[Fault]:
    """An attribute of None is read, so this raises."""
    leaf, result = read.node, read.result
    if not (leaf and leaf.effect == "leaf" and result and result.parts) or gradients.TESTED in result.attrs:
        return
    history, first = t.history, t.next_backward(read)
    is_filled = history.between(Differentiation, leaf.time, read.time) or history.hides(
        TRAINS, leaf.time, read.time
    )
    is_set = any(each.is_by_hand for each in history.between(Zeroed, leaf.time, read.time))
    is_new = leaf.time > max(history.repeated_calls, default=0)
    if (
        first
        and is_new
        and not (is_filled or is_set)
        and must(read, first)
        and leaf in t.attached(first.loss)
    ):
        yield fault("early", read.site, SOMETIMES, (first.site, "the first backward is here"))


def _out_of_time(t: Training, read: GradRead, module: Obj) -> Iterator[Fault]:
    last = t.last_backward(read)
    zeroes = t.history.between(Zeroed, last.time if last else 0, read.time)
    if any(each.is_by_hand for each in zeroes) or _is_part_of_clearing(t, read):
        return
    for zero in zeroes:
        subject = zero.subject
        assert subject
        is_trainers = not subject.type and t.holds(subject, module) is Holds.SOME
        is_the_only_one = (
            t.stepping == [subject] and not t.settings(subject) and t.trained_after(read, module)
        )
        covers = subject in t.above(module) or t.holds(subject, module) is Holds.ALL
        covers = covers or is_trainers or bool(is_the_only_one)
        is_hidden = any(zero.time < each.time < read.time for each in t.near(t.exposure, module))
        is_computed = t.history.between(Differentiation, zero.time, read.time)
        is_kept = read.taken is not None and read.taken < zero.time
        if (last and _expects_zeros(t, read)) if zero.keeps_tensors else is_kept:
            return
        if covers and must(zero, read) and not (is_hidden or is_computed) and t.passes:
            yield fault("cleared", read.site, SOMETIMES, (zero.site, zero.says))
            return
    first = t.trained_after(read, module)
    if first and not last and t.is_whole_program and t.is_in_sight(module) and must(read, first):
        yield fault("early", read.site, SOMETIMES, (first.site, "the first backward is here"))


def _is_part_of_clearing(t: Training, read: GradRead) -> bool:
    """As in an optimizer's own `zero_grad`, whose loop looks at each gradient and then clears it."""
    this = t.history.round_of(read.time)
    if not this or t.history.between(Differentiation, this.start, this.end):
        return False
    return any(each.is_by_hand for each in t.history.between(Zeroed, read.time, this.end))


def _expects_zeros(t: Training, read: GradRead) -> bool:
    """Whether the zeros are checked, or filled by hand for a step, before the next backward pass."""
    until = next((each.time for each in t.passes if each.time > read.time), float("inf"))
    uses = (each for kind in (Asserted, Stepped) for each in t.history.between(kind, read.time, until))
    return any(may(each, read) for each in uses)
