"""Findings as a SARIF 2.1.0 log, with what GitHub code scanning asks of one."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import quote

from gradlint.core import catalog
from gradlint.core.finding import Finding, Fix, Severity, Span, Verdict
from gradlint.report import words, workspace
from gradlint.sources.notebook_json import Locator

SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
BASE = "%SRCROOT%"
LEVELS = {
    Severity.ERROR: "error",
    Severity.WARNING: "warning",
    Severity.POSSIBLE: "note",
    Severity.NOTE: "note",
}

Json = dict[str, object]


def render(findings: Sequence[Finding]) -> str:
    from importlib.metadata import version  # slow to import

    # GitHub reads no `kind`, and would open an alert for a refuted finding.
    findings = [finding for finding in findings if finding.verdict is not Verdict.REFUTED]
    codes, locator = sorted({finding.code for finding in findings}), Locator()
    rules = [_rule(catalog.rule(code)) for code in codes]
    run = {
        "tool": {"driver": {"name": "gradlint", "version": version("gradlint-torch"), "rules": rules}},
        "originalUriBaseIds": {BASE: {"uri": workspace.root().as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, codes.index(finding.code), locator) for finding in findings],
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(rule: catalog.Rule) -> Json:
    sections = {"": rule.explanation, "Fix: ": words.general_help(rule), "Deliberate use: ": rule.deliberate}
    paragraphs = [
        " ".join(paragraph.split())
        for title, text in sections.items()
        if text
        for paragraph in f"{title}{text.strip()}".split("\n\n")
    ]
    examples = [
        f"{title}:\n\n```python\n{programs[0].strip()}\n```"
        for title, programs in (("Flagged", rule.flagged), ("Accepted", rule.accepted))
        if programs
    ]
    return {
        "id": rule.code,
        "name": rule.name,
        "shortDescription": {"text": _plain(rule.summary)},
        "fullDescription": {"text": _plain(paragraphs[0])},
        "help": {
            "text": "\n\n".join(map(_plain, paragraphs)),
            "markdown": _without_placeholders("\n\n".join([*paragraphs, *examples])),
        },
        "defaultConfiguration": {"level": LEVELS[rule.severity]},
    }


def _result(finding: Finding, rule_index: int, locator: Locator) -> Json:
    result: Json = {
        "ruleId": finding.code,
        "ruleIndex": rule_index,
        "kind": "fail",
        "level": LEVELS[finding.severity],
        "message": {"text": _message(finding)},
        "locations": [_location(finding.span, locator)],
        "relatedLocations": [
            {"id": number, **_location(step.span, locator), "message": {"text": _plain(step.message)}}
            for number, step in enumerate(finding.related, 1)
        ],
        "properties": {"severity": finding.severity.value, "verdict": finding.verdict.value}
        | ({"evidence": words.shown(finding.evidence)} if finding.evidence else {}),
    }
    fix = finding.fix
    if fix and fix.edits and all(edit.span.cell is None for edit in fix.edits):
        result["fixes"] = [_fix(fix)]
    return result


def _message(finding: Finding) -> str:
    """GitHub shows a related location only if the message links to it."""
    span = finding.span
    where = "" if span.cell is None else f"{_in_cell(span)}: "
    verdict = "" if finding.verdict is Verdict.SUSPECTED else f" ({finding.verdict.value})"
    links = [
        f"[{_link_text(workspace.place(step.span))}]({number}): {_plain(step.message)}"
        for number, step in enumerate(finding.related, 1)
    ]
    return "\n".join(
        [where + _plain(finding.message) + verdict, *links, *map(_plain, words.afterword(finding))]
    )


def _location(span: Span, locator: Locator) -> Json:
    in_file = locator.in_file(span)
    region = _region(in_file) if in_file else {"startLine": 1}
    location: Json = {"physicalLocation": {"artifactLocation": _artifact(span.filename), "region": region}}
    if span.cell is not None:
        location["logicalLocations"] = [{"name": f"cell {span.cell}", "kind": "cell"}]
        location["properties"] = {"cell": span.cell, "row": span.row, "column": span.column}
    return location


def _in_cell(span: Span) -> str:
    return f"cell {span.cell}, row {span.row}"


def _artifact(filename: str) -> Json:
    path = workspace.path(filename)
    if path.is_absolute():
        return {"uri": path.as_uri()}
    return {"uri": quote(os.fsencode(path.as_posix())), "uriBaseId": BASE}


def _region(span: Span) -> Json:
    end_row, end_column = max((span.row, span.column), (span.end_row, span.end_column))
    return {"startLine": span.row, "startColumn": span.column, "endLine": end_row, "endColumn": end_column}


def _fix(fix: Fix) -> Json:
    by_file = defaultdict(list)
    for edit in fix.edits:
        replacement = {"deletedRegion": _region(edit.span), "insertedContent": {"text": edit.content}}
        by_file[edit.span.filename].append(replacement)
    return {
        "description": {"text": _plain(fix.message)},
        "artifactChanges": [
            {"artifactLocation": _artifact(filename), "replacements": replacements}
            for filename, replacements in by_file.items()
        ],
        "properties": {"applicability": words.applicability(fix)},
    }


def _plain(text: str) -> str:
    """Text outside a link, where brackets need an escape only if they could be read as one."""
    return _link_text(text) if "](" in text else _without_placeholders(words.shown(text))


def _link_text(text: str) -> str:
    return re.sub(r"[\\\[\]]", r"\\\g<0>", _without_placeholders(words.shown(text)))


def _without_placeholders(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
