"""Gives a finding its fix, where the code leaves one right edit."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.checks.faults import Fault
from gradlint.core.catalog import rule
from gradlint.core.finding import KERNEL, Finding, Fix
from gradlint.fixes import arguments, expressions, gather, guard, modes, operands, turns, unscale
from gradlint.fixes.code import Files
from gradlint.fixes.proposal import Proposal

FIXERS: dict[str, Callable[[Files, Fault], Proposal]] = {
    "GL103": expressions.reparameterize,
    "GL109": arguments.create_graph,
    "GL304": expressions.module_list,
    "GL307": expressions.freeze,
    "GL401": guard.guard,
    "GL506": unscale.unscale,
    "GL507": expressions.keep_in_a_list,
    "GL605": expressions.detach_from_total,
    "GL702": arguments.load_trainable,
    "GL706": arguments.not_reentrant,
    "GL801": gather.gather,
    "GL802": arguments.modifier_rank,
    "GL901": modes.back_to_training,
    "GL902": modes.into_eval_mode,
    "GL904": operands.right_kind,
    "GL906": operands.squeeze,
    "GL907": turns.stop_the_leak,
    "GL908": turns.step_by_epoch,
    "GL912": modes.without_gradients,
}


def fix_for(finding: Finding, fault: Fault, files: Files) -> Fix | None:
    if finding.code not in FIXERS or finding.span.filename == KERNEL:
        return None
    try:
        name, edits, is_safe = FIXERS[finding.code](files, fault)
        return Fix(rule(finding.code).fixes[name], is_safe, tuple(edits))
    except Exception:  # a NoSureFix as a rule; whatever it is, the finding stands
        return None
