"""Gives a finding its fix, where the code leaves one right edit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradlint.core.catalog import rule
from gradlint.core.events import Event
from gradlint.core.finding import KERNEL, Finding, Fix
from gradlint.fixes import arguments, expressions, gather, guard, unscale
from gradlint.fixes.code import Files
from gradlint.fixes.proposal import Proposal
from gradlint.sources.documents import Chunk

# Each is given the kind of event that its rule's findings come from.
FIXERS: dict[str, Callable[[Files, Any], Proposal]] = {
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
}


def with_fixes(
    found: Sequence[tuple[Finding, Event]], read: Callable[[Path], Sequence[Chunk]]
) -> list[tuple[Finding, Event]]:
    files = Files(read)
    return [(_with_fix(files, finding, event), event) for finding, event in found]


def _with_fix(files: Files, finding: Finding, event: Event) -> Finding:
    if finding.code not in FIXERS or finding.span.filename == KERNEL:
        return finding
    try:
        name, edits, is_safe = FIXERS[finding.code](files, event)
        return replace(finding, fix=Fix(rule(finding.code).fixes[name], is_safe, tuple(edits)))
    except Exception:  # a Doubt as a rule; whatever it is, the finding stands
        return finding
