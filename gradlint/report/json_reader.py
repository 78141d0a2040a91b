"""Findings from a JSON report. It holds no source, so a line is shown only where its file is at hand."""

from __future__ import annotations

import json
import linecache
from typing import Any

from gradlint.core.catalog import rule
from gradlint.core.finding import Edit, Finding, Fix, Related, Severity, Span, Verdict
from gradlint.report.words import general_help


def read(report: bytes) -> list[Finding]:
    """Raises ValueError for what is no report."""
    try:
        if not isinstance(rows := json.loads(report), list):
            raise ValueError("it holds no array")
        return list(map(_finding, rows))
    except KeyError as error:
        raise ValueError(f"{error} is missing from a finding, or is not known") from error
    except (TypeError, RecursionError) as error:
        raise ValueError("it holds something other than findings") from error


def _finding(row: Any) -> Finding:
    known, fix = rule(row["code"]), row["fix"]
    return Finding(
        known.code,
        known.name,
        Severity(row["severity"]),
        str(row["message"]),
        _span(row),
        known.label,
        general_help(known),
        tuple(Related(_span(each), str(each["message"])) for each in row["related"]),
        Verdict(row["verdict"]),
        row["evidence"] and str(row["evidence"]),
        fix and _fix(fix),
        tuple(map(int, row.get("ranks", ()))),
    )


def _fix(fix: Any) -> Fix:
    edits = tuple(Edit(_span(each), str(each["content"])) for each in fix["edits"])
    return Fix(str(fix["message"]), fix["applicability"] == "safe", edits)


def _span(place: Any) -> Span:
    filename, cell = str(place["filename"]), place["cell"] and int(place["cell"])
    row, column, end_row, end_column = (
        int(place[end][axis]) for end in ("location", "end_location") for axis in ("row", "column")
    )
    line = linecache.getline(filename, row).rstrip("\n") if filename.endswith(".py") else ""
    return Span(filename, cell, row, column, end_row, end_column, line)
