"""GL912: a loop that evaluates a model records graphs, and nothing differentiates them."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain.marks import Called, Differentiation, Mode
from gradlint.checks.faults import UNSETTLED, Fault, fault
from gradlint.checks.queries import loss_inputs, modes
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import check
from gradlint.syntax import tree


@check("GL912")
def evaluation_builds_graphs(t: Training) -> Iterator[Fault]:
    if not (t.passes and t.is_whole_program) or t.uses("immediate"):
        return
    for switch, model in t.history.targets(Mode):
        later = t.history.after(Called, switch.time) if switch.evaluates else ()
        call = next((each for each in later if modes.is_layer_of(t, each.node, model)), None)
        if not call or call.node.cut or not switch.path <= call.path or not t.requires_grad(call.node):
            continue
        if modes.settings(t, model, switch.time, call.time) or call.node in t.once(loss_inputs.trained):
            continue
        around = (each.loop for each in reversed(t.history.rounds) if call.time in each and each.loop)
        loop = next((each for each in around if each.start > switch.time), None)
        if not (loop and isinstance(loop.site, tree.Loop) and loop.site.iterable):
            continue
        if not t.history.between(Differentiation, loop.start, loop.end):
            yield fault("graph", loop.site.iterable, UNSETTLED, (switch.site, "evaluation begins here"))
