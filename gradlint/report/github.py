"""Findings as GitHub Actions workflow commands, which become annotations. Each takes one line."""

from __future__ import annotations

from collections.abc import Sequence

from gradlint.core.finding import Finding, Span
from gradlint.report import words, workspace
from gradlint.sources.notebook_json import Locator

IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
IN_PROPERTY = IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def render(findings: Sequence[Finding]) -> str:
    locator = Locator()
    return "\n".join(_command(finding, locator.in_file(finding.span)) for finding in findings)


def _command(finding: Finding, in_file: Span | None) -> str:
    properties = {
        "title": f"gradlint {finding.code} ({finding.name})",
        "file": _file(finding.span),
        **_region(in_file),
    }
    listed = ",".join(f"{key}={str(value).translate(IN_PROPERTY)}" for key, value in properties.items())
    level = finding.severity.value if finding.fails else "notice"
    return f"::{level} {listed}::{_message(finding).translate(IN_MESSAGE)}"


def _file(span: Span) -> str:
    """Line ends stay, since they have an escape; other control characters have none."""
    name = workspace.path(span.filename).as_posix()
    return "".join(character if character in "\t\r\n" else words.shown(character) for character in name)


def _region(span: Span | None) -> dict[str, int]:
    if span is None:
        return {"line": 1}
    if span.end_row > span.row:  # GitHub takes columns only within one line
        return {"line": span.row, "endLine": span.end_row}
    return {
        "line": span.row,
        "endLine": span.row,
        "col": span.column,
        "endColumn": max(span.end_column, span.column),
    }


def _message(finding: Finding) -> str:
    """It opens with the place, because the job's log shows no properties."""
    lines = [
        f"{workspace.place(finding.span)}: {finding.code} {words.grade(finding)}: {finding.message}",
        *(f"--> {workspace.place(step.span)}: {step.message}" for step in finding.related),
        *words.afterword(finding),
    ]
    return "\n".join(map(words.shown, lines))
