"""A report as HTML. It takes the page's text colour, so it suits light and dark themes."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.core.finding import Finding, Severity, Span, Verdict
from gradlint.core.observation import ParameterState, Trace
from gradlint.report import html_model, html_terms, losses, markup, words
from gradlint.report.markup import place, prose

COLOURS = {
    Severity.ERROR: "#e5484d",
    Severity.WARNING: "#d98a00",
    Severity.POSSIBLE: "#3e8fd6",
    Severity.NOTE: "#8b8d98",
}
REFUTED = "#30a46c"
SOURCE = "margin:.3em 0;padding:.4em .6em;background:#8881;white-space:pre-wrap"
NOTICE = "margin:.6em 0;padding:.4em .8em;border:2px solid #3e8fd6;border-radius:4px"
HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>gradlint report</title>
<style>
body { font: 14px system-ui, sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em }
code, pre, tt { font: 13px ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace }
:target { background: #8882 }
</style>
<h2>gradlint report</h2>
"""


def render(
    findings: Sequence[Finding], trace: Trace | None, remarks: Sequence[str] = (), notices: Sequence[str] = ()
) -> str:
    """A fragment, for a notebook. `notices` come before all else, and `remarks` after it."""
    cards = {markup.new_id(): finding for finding in findings}
    parts = [f'<div style="{NOTICE}">{prose(notice)}</div>' for notice in notices]
    parts += [_card(finding, anchor) for anchor, finding in cards.items()]
    if trace and trace.parameters:
        parts.append(html_model.model(trace.parameters))
    if trace:
        parts.append(html_terms.terms(losses.standing(trace.terms, findings), cards))
    parts.append(markup.sentences([words.summary(findings, trace), *remarks]))
    return _framed("".join(parts))


def page(findings: Sequence[Finding], trace: Trace | None = None) -> str:
    """A whole document. It is ASCII, so that it survives any console's encoding."""
    return f"{HEAD}{render(findings, trace)}\n</html>".encode("ascii", "xmlcharrefreplace").decode()


def state(parameters: Sequence[ParameterState], notes: Sequence[str] = ()) -> str:
    """The tree alone."""
    if not parameters:
        return _framed(words.NO_PARAMETERS)
    return _framed(html_model.model(parameters, html_model.MOST_STATE_PARTS, notes))


def _framed(body: str) -> str:
    # The last two classes keep MathJax from reading a user's `$` as mathematics.
    classes = "gradlint tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}" style="line-height:1.5;max-width:70em;word-break:break-word">{body}</div>'


def _source(span: Span) -> str:
    return f'<pre style="{SOURCE}">{markup.line(span, markup.FAULTY)}</pre>' if span.line else ""


def _card(finding: Finding, anchor: str) -> str:
    is_refuted = finding.verdict is Verdict.REFUTED
    rows = [
        f"<b>{finding.code} {words.grade(finding)}:</b> {prose(finding.message)}",
        f"{place(finding.span)} {prose(finding.label)}{_source(finding.span)}",
        *(f"&rarr; {place(step.span)} {prose(step.message)}" for step in finding.related),
    ]
    if finding.evidence:
        rows.append(f"<b>Seen:</b> {prose(finding.evidence)}")
    if finding.help and not is_refuted:
        rows.append(f"<b>Help:</b> {prose(finding.help)}")
    colour = REFUTED if is_refuted else COLOURS[finding.severity]
    style = f"border-left:4px solid {colour};margin:.6em 0;padding:.1em .8em"
    return f'<div id="{anchor}" style="{style}"><div>{"</div><div>".join(rows)}</div></div>'
