"""Findings as one JSON array, with ruff's keys and a few more."""

from __future__ import annotations

import json
from collections.abc import Sequence

from gradlint.core.finding import Finding, Fix, Span
from gradlint.report import tally, words


def render(findings: Sequence[Finding]) -> str:
    return json.dumps([_finding(finding) for finding in findings], indent=2)


def statistics(findings: Sequence[Finding]) -> str:
    keys = ("code", "name", "count", "fixable", "fixable_count")
    rows = [{key: getattr(each, key) for key in keys} for each in tally.by_rule(findings)]
    return json.dumps(rows, indent=2)


def _finding(finding: Finding) -> dict[str, object]:
    fix = words.offered_fix(finding)
    return {
        "code": finding.code,
        "name": finding.name,
        "severity": finding.severity.value,
        "message": finding.message,
        **_place(finding.span),
        "fix": _fix(fix) if fix else None,
        "verdict": finding.verdict.value,
        "evidence": finding.evidence,
        "related": [{**_place(step.span), "message": step.message} for step in finding.related],
        **({"ranks": list(finding.ranks)} if finding.ranks else {}),
    }


def _fix(fix: Fix) -> dict[str, object]:
    return {
        "applicability": words.applicability(fix),
        "message": fix.message,
        "edits": [{"content": edit.content, **_place(edit.span)} for edit in fix.edits],
    }


def _place(span: Span) -> dict[str, object]:
    return {
        "filename": span.filename,
        "cell": span.cell,
        "location": {"row": span.row, "column": span.column},
        "end_location": {"row": span.end_row, "column": span.end_column},
    }
