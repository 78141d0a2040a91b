"""Telling code that only times its passes from code that means to train."""

from __future__ import annotations

from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import BackwardPass
from gradlint.checks.queries import graph
from gradlint.checks.queries.training import Training
from gradlint.syntax import tree

PRECISE_CLOCKS = ("perf_counter", "elapsed_time", "synchronize", "default_timer")
CLOCKS = ("time",)  # training loops read this too
SPARED = ("GL501", "GL504", "GL605", "GL804")  # a benchmark needs none of what these ask for


def is_one(t: Training) -> bool:
    """Whether the unit reads a clock, and its loops repeat a backward pass on the same input.

    With an ordinary clock, they must also take no interest in the loss.
    """
    is_precise = _mentions(t, PRECISE_CLOCKS)
    if not (is_precise or _mentions(t, CLOCKS)):
        return False
    rounds = [(each, this) for each in t.passes if (this := t.history.round_of(each.time))]
    return bool(rounds) and all(
        _has_no_new_input(*each) and (is_precise or _ignores_its_loss(*each)) for each in rounds
    )


def _mentions(t: Training, words: tuple[str, ...]) -> bool:
    function = t.history.function
    return function.has(frozenset(words)) if function else t.code.has(t.file, words)


def _ignores_its_loss(backward: BackwardPass, this: Stretch) -> bool:
    """Its variable is only set and back-propagated."""
    match backward.site, this.site:
        case tree.Call(tree.Attribute(tree.Name(loss))), tree.Loop(body=body):
            return sum(getattr(each, "id", None) == loss for each in tree.descend(body)) == 2
    return False


def _has_no_new_input(backward: BackwardPass, this: Stretch) -> bool:
    match this.site:
        case tree.Loop(tree.Name(counter), tree.Call(called="range"), body):
            names = {each.id for each in tree.descend(body) if isinstance(each, tree.Name)}
            calls = (each for each in graph.behind(backward.loss) if each.effect == "unknown")
            return names.isdisjoint((counter, "next")) and all(
                each.inputs for each in calls if each.time in this
            )
    return False
