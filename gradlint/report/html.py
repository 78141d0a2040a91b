"""Findings as HTML for a notebook. It takes the page's text colour, so it suits light and dark themes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from html import escape

from gradlint.core.finding import Finding, Severity, Span, Verdict
from gradlint.core.observation import Trace
from gradlint.report import words

COLOURS = {
    Severity.ERROR: "#e5484d",
    Severity.WARNING: "#d98a00",
    Severity.POSSIBLE: "#3e8fd6",
    Severity.NOTE: "#8b8d98",
}
REFUTED = "#30a46c"
SOURCE = "margin:.3em 0;padding:.4em .6em;background:#8881;overflow-x:auto;white-space:pre"


def render(findings: Sequence[Finding], trace: Trace | None, remarks: Sequence[str] = ()) -> str:
    closing = "".join(f"<div>{_prose(line)}</div>" for line in (words.summary(findings, trace), *remarks))
    # The two classes keep MathJax from reading a user's `$` as mathematics.
    opening = '<div class="tex2jax_ignore mathjax_ignore" style="line-height:1.5">'
    return f"{opening}{''.join(map(_card, findings))}{closing}</div>"


def _prose(text: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))


def _source(span: Span) -> str:
    before, after = span.line[: span.column - 1], span.line[span.column - 1 + len(span.excerpt) :]
    marked = f'<b style="text-decoration:underline wavy">{escape(span.excerpt)}</b>'
    return (
        f'<pre style="{SOURCE}">{escape(before.lstrip())}{marked}{escape(after)}</pre>' if span.line else ""
    )


def _card(finding: Finding) -> str:
    is_refuted = finding.verdict is Verdict.REFUTED
    rows = [
        f"<b>{finding.code} {words.grade(finding)}:</b> {_prose(finding.message)}",
        f"<code>{escape(words.place(finding.span))}</code> {_prose(finding.label)}{_source(finding.span)}",
        *(f"&rarr; <code>{escape(words.place(s.span))}</code> {_prose(s.message)}" for s in finding.related),
    ]
    if finding.evidence:
        rows.append(f"<b>Seen:</b> {_prose(finding.evidence)}")
    if finding.help and not is_refuted:
        rows.append(f"<b>Help:</b> {_prose(finding.help)}")
    border = f"border-left:4px solid {REFUTED if is_refuted else COLOURS[finding.severity]}"
    return (
        f'<div style="{border};margin:.6em 0;padding:.1em .8em"><div>{"</div><div>".join(rows)}</div></div>'
    )
