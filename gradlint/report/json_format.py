"""Findings as one JSON array, with ruff's keys and three more."""

from __future__ import annotations

import json
from collections.abc import Sequence

from gradlint.core.finding import Finding, Span


def render(findings: Sequence[Finding]) -> str:
    return json.dumps([_finding(finding) for finding in findings], indent=2)


def _finding(finding: Finding) -> dict[str, object]:
    return {
        "code": finding.code,
        "name": finding.name,
        "severity": finding.severity.value,
        "message": finding.message,
        **_place(finding.span),
        "fix": None,
        "verdict": finding.verdict.value,
        "evidence": finding.evidence,
        "related": [{**_place(step.span), "message": step.message} for step in finding.related],
    }


def _place(span: Span) -> dict[str, object]:
    return {
        "filename": span.filename,
        "cell": span.cell,
        "location": {"row": span.row, "column": span.column},
        "end_location": {"row": span.end_row, "column": span.end_column},
    }
