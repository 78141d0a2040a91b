"""Wording that every format shares."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from gradlint.core.catalog import Rule
from gradlint.core.finding import KERNEL, Finding, Fix, Severity, Span, Verdict
from gradlint.core.observation import ModelState, OptimizerState, Status, Trace
from gradlint.core.text import counted

NO_PARAMETERS = "The model has no parameters."
CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def shown(text: str, width: int | None = None) -> str:
    """Users' text, unable to drive a terminal or reorder a line, and cut in the middle to fit `width`."""
    if width and len(text) > width:
        text = f"{text[: (width - 1) // 2]}…{text[-(width // 2) :]}"
    return CONTROL.sub("\N{REPLACEMENT CHARACTER}", text).replace("\t", " ")


def amount(number: float) -> str:
    """Such as "768" or "1.25M"."""
    for unit in ("", "K", "M", "B"):
        if number < 999.5:
            return f"{number:.3g}{unit}"
        number /= 1000
    return f"{number:.3g}T"


def left_out(parts: int) -> str:
    return f"Left out to keep this short: {counted(parts, 'row')}. The counts include every tensor."


def state_notes(state: ModelState) -> list[str]:
    """What the optimizers say of a model, and how to see what its present gradients do not show."""
    statuses = {each.status for each in state.parameters}
    trainable = sum(each.trainable for each in state.parameters)
    notes = [_held_by(optimizer, trainable) for optimizer in state.optimizers]
    if not trainable:
        notes.append("Nothing is trainable.")
    elif not notes and statuses & {Status.TRAINABLE, Status.LEARNING}:
        notes.append("There is no optimizer yet.")
    if Status.NEVER_STEPPED in statuses:
        notes.append("One that was never stepped has had no gradient, or was unfrozen or added only lately.")
    if statuses & {Status.TRAINABLE, Status.NEVER_STEPPED, Status.UNKNOWN}:
        notes.append(
            "To see which get a gradient, run `%gradcheck` alone in a cell after training, "
            "or put it at the top of the cell that trains."
        )
    return notes


def _held_by(optimizer: OptimizerState, trainable: int) -> str:
    held, stepped = optimizer.held, optimizer.stepped
    holds = f"`{optimizer.name}` holds {held} of {counted(trainable, 'trainable parameter')}"
    which = "all" if stepped == held else stepped or "none"
    return f"{holds}." if stepped is None else f"{holds}, and has stepped {which} of these."


def place(span: Span) -> str:
    if span.filename == KERNEL:
        return f"In[{span.cell}]:{span.row}:{span.column}"
    path = f"{span.filename.removeprefix(os.getcwd() + os.sep)}:"
    if path.lstrip().startswith("::"):  # GitHub Actions runs a line that starts so as a command
        path = os.path.join(os.curdir, path)
    return path + position(span)


def position(span: Span) -> str:
    """Such as "3:5" or "cell 2:3:5"."""
    cell = f"cell {span.cell}:" if span.cell else ""
    return f"{cell}{span.row}:{span.column}"


EAGER = "Compiled code ran eagerly, so that its lines could be seen."


def grade(finding: Finding) -> str:
    """Such as "error" or "error, confirmed"."""
    traced = finding.verdict is not Verdict.SUSPECTED
    return finding.severity.value + (f", {finding.verdict.value}" if traced else "")


def afterword(finding: Finding) -> list[str]:
    """The lines that close a message in CI: what was seen, and what to do."""
    help_text = "" if finding.verdict is Verdict.REFUTED else finding.help
    return [f"{title}: {text}" for title, text in (("seen", finding.evidence), ("help", help_text)) if text]


def general_help(rule: Rule) -> str:
    """A rule's help, with dots for what only a finding can fill in."""
    return rule.help.format_map(defaultdict(lambda: "..."))


def offered_fix(finding: Finding) -> Fix | None:
    """A refuted finding needs no fix."""
    return None if finding.verdict is Verdict.REFUTED else finding.fix


def has_safe_fix(finding: Finding) -> bool:
    fix = offered_fix(finding)
    return fix is not None and fix.is_safe


def applicability(fix: Fix) -> str:
    return "safe" if fix.is_safe else "unsafe"


def fix_hint(findings: Sequence[Finding], unsafe: bool) -> str:
    """What `--fix` would do, or "" if nothing. `unsafe` says that `--unsafe-fixes` was given."""
    fixes = list(filter(None, map(offered_fix, findings)))
    safe = sum(fix.is_safe for fix in fixes)
    if not fixes:
        return ""
    if safe == len(fixes):
        return f"[*] {safe} fixable with `--fix`."
    if safe and not unsafe:
        return f"[*] {safe} fixable with `--fix` ({len(fixes) - safe} more with `--unsafe-fixes`)."
    marked = f" ({safe} safely, marked [*])" if safe else ""
    return f"{len(fixes)} fixable with `--fix --unsafe-fixes`{marked}."


def summary(findings: Sequence[Finding], trace: Trace | None = None) -> str:
    standing = Counter(each.severity for each in findings if each.verdict is not Verdict.REFUTED)
    nouns = {Severity.POSSIBLE: "possible fault"}
    parts = [counted(standing[level], nouns.get(level, level.value)) for level in Severity if standing[level]]
    if refuted := len(findings) - standing.total():
        parts.append(f"{counted(refuted, 'suspicion')} that the run refuted")
    found = f"Found {', '.join(parts)}." if parts else ""
    if trace is None:
        return found or "All checks passed!"
    traced = f"{counted(trace.backward_passes, 'backward pass')} and {counted(trace.steps, 'optimizer step')}"
    doubt = (
        "" if any(each.fails and each.verdict is Verdict.CONFIRMED for each in findings) else _doubt(trace)
    )
    result = [found, doubt] if found or doubt else ["No fault found."]
    return " ".join(filter(None, [f"Traced {traced}.", EAGER if trace.ran_eagerly else "", *result]))


def _doubt(trace: Trace) -> str:
    """Why seeing no fault is no all-clear. It holds even where the notes that say so are hidden."""
    if trace.is_judged:
        return "Not all of the run was checked." if trace.gaps else ""
    return "There is no verdict on them." if trace.backward_passes else "No gradient was checked."
