"""GL802: DeepSpeed undoes a change to a weight."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.marks import Engine, MasterWritten, Partitioned, Stepped, Written
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Const, Obj
from gradlint.analysis.libraries import kinds
from gradlint.checks.faults import ALWAYS, SOMETIMES, Fault, fault
from gradlint.checks.queries.moments import may
from gradlint.checks.queries.training import Training
from gradlint.checks.registry import Need, check


@check("GL802", Need(Does.WEIGHTS, Does.DEEPSPEED), unless=ANYTHING)
def write_undone(t: Training) -> Iterator[Fault]:
    if any(t.history.every(MasterWritten)):
        return
    for write, module in t.history.targets(Written):
        earlier = [each for each in t.on(Engine, module) if each.time < write.time and may(each, write)]
        if write.read_only and any(each.setup.zero.stage == 3 for each in t.on(Partitioned, module)):
            way = write.read_only, "this gather has no `modifier_rank`"
            by_first = all(_holds_on_rank_zero(*each) for each in write.path)
            yield replace(fault("gather", write.site, SOMETIMES, way), is_clear_cut=by_first)
        elif (
            earlier
            and all(each.setup.zero.stage in (1, 2) for each in earlier)
            and not (t.may_be_frozen(module) or _is_part_of_a_swap(t, write, module))
        ):
            step = next((each for each in t.history.every(Stepped) if each.time > write.time), None)
            if step and t.trained_after(write, module) and earlier[0].setup.certainty is ALWAYS:
                why = [(each.site, each.message) for each in earlier[0].setup.zero.why]
                yield fault("step", write.site, SOMETIMES, (step.site, "this step restores it"), *why)


def _is_part_of_a_swap(t: Training, write: Written, module: Obj) -> bool:
    """Other weights are copied in, as an average is for validation, and the old ones are copied back."""
    copies = {each.site for each in t.on(Written, module) if getattr(each.site, "called", "") == "copy_"}
    return write.site in copies and len(copies) > 1


def _holds_on_rank_zero(claim: object, truth: bool) -> bool:
    if not any(map(kinds.is_rank, paths.subjects(claim))):
        return True
    if isinstance(claim, paths.Equals):
        return truth == (claim.constant == Const(0))
    return truth and isinstance(claim, Obj) and claim.label.startswith("is_")  # as `is_main_process`
