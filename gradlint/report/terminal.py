"""Findings as text. The colours are ANSI codes, which `click.echo` drops outside a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from click import style

from gradlint.core.catalog import Rule
from gradlint.core.finding import Finding, Severity, Verdict
from gradlint.core.observation import ParameterState, Trace
from gradlint.report import losses, snippet, tally, terminal_picture, words
from gradlint.report.words import shown

COLOURS = {
    Severity.ERROR: "red",
    Severity.WARNING: "yellow",
    Severity.POSSIBLE: "cyan",
    Severity.NOTE: "blue",
}
PAGE_WIDTH = 108


def full(findings: Sequence[Finding], trace: Trace | None = None) -> str:
    """The findings, the picture of what was traced, and the summary."""
    picture = terminal_picture.model(trace.parameters) if trace and trace.parameters else []
    picture += terminal_picture.terms(losses.standing(trace.terms, findings)) if trace else []
    return "\n\n".join([*map(_block, findings), "\n".join([*picture, words.summary(findings, trace)])])


def without_picture(findings: Sequence[Finding], trace: Trace | None = None) -> str:
    return "\n\n".join([*map(_block, findings), words.summary(findings, trace)])


def state(parameters: Sequence[ParameterState], notes: Sequence[str] = ()) -> str:
    """The tree alone, down to each parameter."""
    return "\n".join(terminal_picture.state(parameters, notes)) if parameters else words.NO_PARAMETERS


def concise(findings: Sequence[Finding], trace: Trace | None = None) -> str:
    lines = [f"{shown(words.place(finding.span))}: {_headline(finding)}" for finding in findings]
    return "\n".join([*lines, words.summary(findings, trace)])


def notice(finding: Finding, step: int) -> str:
    """For a fault that is confirmed while the run goes on."""
    seen = shown(finding.evidence or "")
    return f"gradlint, after step {step}: {shown(words.place(finding.span))}: {_headline(finding)} ({seen})"


def statistics(findings: Sequence[Finding]) -> str:
    """A row for each rule, and the summary."""
    tallies = tally.by_rule(findings)
    width = max((len(str(each.count)) for each in tallies), default=0)
    has_marks = any(each.fixable_count for each in tallies)
    lines = []
    for each in tallies:
        mark = "[*] " if each.fixable else "[-] " if each.fixable_count else "[ ] " if has_marks else ""
        lines.append(f"{each.count:{width}}\t{style(each.code, bold=True)}\t{mark}{each.name}")
    return "\n".join([*lines, words.summary(findings)])


def rule_list(rules: Sequence[Rule]) -> str:
    width = max(len(rule.name) for rule in rules)
    return "\n".join(f"{r.code}  {r.name:{width}}  {r.severity.value:7}  {r.summary}" for r in rules)


def rule_page(rule: Rule) -> str:
    parts = [
        style(f"{rule.code} {rule.name}: {rule.summary}", bold=True),
        f"Severity: up to {rule.severity.value}. Found by: the {' and the '.join(rule.found_by)}.",
        rule.explanation.strip(),
    ]
    sections = {
        "Flagged": _example(rule.flagged),
        "Fix": textwrap.fill(words.general_help(rule), PAGE_WIDTH, break_on_hyphens=False),
        "What `--fix` or `--unsafe-fixes` can do": "\n".join(rule.fixes.values()),
        "Accepted": _example(rule.accepted),
        "When it is deliberate": rule.deliberate.strip(),
    }
    parts += [f"{style(title, bold=True)}:\n\n{text}" for title, text in sections.items() if text]
    return "\n\n".join(parts)


def _example(programs: Sequence[str]) -> str:
    return textwrap.indent(programs[0].strip(), "    ") if programs else ""


def _headline(finding: Finding) -> str:
    colour = "green" if finding.verdict is Verdict.REFUTED else COLOURS[finding.severity]
    title = style(f"{finding.code} {words.grade(finding)}:", fg=colour, bold=True)
    mark = f" [{style('*', fg='cyan')}]" if words.has_safe_fix(finding) else ""
    return f"{title} {shown(finding.message)}{mark}"


def _block(finding: Finding) -> str:
    span = finding.span
    margin = " " * len(str(span.row))
    lines = [_headline(finding), f"{margin}--> {shown(words.place(span))}"]
    is_brief = finding.severity is Severity.POSSIBLE or finding.verdict is Verdict.REFUTED
    if span.line and not is_brief:
        source, carets = snippet.with_carets(span)
        marker = f"{carets} {shown(finding.label)}".rstrip()
        lines += [
            f"{margin} |",
            f"{span.row} | {source}",
            f"{margin} | {style(marker, fg=COLOURS[finding.severity])}",
            f"{margin} |",
        ]
    steps = finding.related[-1:] if is_brief else finding.related
    places = [shown(words.place(step.span)) for step in steps]
    width = max(map(snippet.width, places), default=0)
    for where, step in zip(places, steps, strict=True):
        padding = " " * (width - snippet.width(where))
        lines.append(f"{margin}--> {where}{padding}  {shown(step.message)}")
    if finding.evidence:
        lines.append(f"{style('seen:', bold=True)} {shown(finding.evidence)}")
    if finding.help and not is_brief:
        lines.append(f"{style('help:', bold=True)} {shown(finding.help)}")
    if fix := words.offered_fix(finding):
        lines.append(f"{style('fix:' if fix.is_safe else 'unsafe fix:', bold=True)} {shown(fix.message)}")
    return "\n".join(lines)
