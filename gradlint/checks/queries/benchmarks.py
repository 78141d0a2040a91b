"""Telling code that only times its passes from code that means to train."""

from __future__ import annotations

from gradlint.analysis.domain.marks import BackwardPass
from gradlint.checks.queries import graph
from gradlint.checks.queries.training import Training
from gradlint.syntax import tree

CLOCKS = ("perf_counter", "elapsed_time", "synchronize", "default_timer")  # training loops read `time.time`
SPARED = ("GL501", "GL504", "GL605", "GL804")  # a benchmark needs none of what these ask for


def is_one(t: Training) -> bool:
    """Whether the unit reads a precise clock, and repeats each backward pass on the same input."""
    function = t.history.function
    is_timed = function.has(frozenset(CLOCKS)) if function else t.code.has(t.file, CLOCKS)
    return is_timed and bool(t.passes) and all(_is_only_repeated(t, each) for each in t.passes)


def _is_only_repeated(t: Training, backward: BackwardPass) -> bool:
    this = t.history.round_of(backward.time)
    if not this:
        return True  # a warm-up
    match this.site:
        case tree.Loop(tree.Name(counter), tree.Call(called="range"), body):
            is_indexed = any(
                isinstance(each, tree.Name) and each.id == counter for each in tree.descend(body)
            )
            calls = (
                each for each in graph.behind(backward.loss) if each.effect == "unknown" and each.time in this
            )
            return not is_indexed and all(each.inputs for each in calls)
    return False
