"""Telling code that only times its passes from code that means to train."""

from __future__ import annotations

from gradlint.analysis.domain.history import Stretch
from gradlint.analysis.domain.marks import BackwardPass
from gradlint.checks.queries import graph
from gradlint.checks.queries.training import Training
from gradlint.syntax import tree

CLOCKS = ("perf_counter", "elapsed_time", "synchronize", "default_timer")  # training loops read `time.time`
SPARED = ("GL501", "GL504", "GL605", "GL804")  # a benchmark needs none of what these ask for


def is_one(t: Training) -> bool:
    """Whether the unit reads a precise clock, and its loops repeat a backward pass on the same input."""
    function = t.history.function
    is_timed = function.has(frozenset(CLOCKS)) if function else t.code.has(t.file, CLOCKS)
    rounds = [(each, this) for each in t.passes if is_timed and (this := t.history.round_of(each.time))]
    return bool(rounds) and all(_has_no_new_input(*each) for each in rounds)


def _has_no_new_input(backward: BackwardPass, this: Stretch) -> bool:
    match this.site:
        case tree.Loop(tree.Name(counter), tree.Call(called="range"), body):
            names = {each.id for each in tree.descend(body) if isinstance(each, tree.Name)}
            calls = (each for each in graph.behind(backward.loss) if each.effect == "unknown")
            return names.isdisjoint((counter, "next")) and all(
                each.inputs for each in calls if each.time in this
            )
    return False
