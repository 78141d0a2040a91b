"""Findings as the protocol's diagnostics."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from lsprotocol import types

from gradlint.core import data
from gradlint.core.finding import Finding, Related, Severity, Span
from gradlint.report import words
from gradlint.server.documents import Document

SOURCE = "gradlint"
SEVERITIES = {
    Severity.ERROR: types.DiagnosticSeverity.Error,
    Severity.WARNING: types.DiagnosticSeverity.Warning,
    Severity.POSSIBLE: types.DiagnosticSeverity.Information,
    Severity.NOTE: types.DiagnosticSeverity.Hint,
}


def anchor(finding: Finding, document: Document) -> Span:
    """Where the document shows it: at its cause if it can, or else at a related place."""
    own = [span for span in finding.spans if span.filename == str(document.path)]
    return next(filter(document.can_show, own), own[0])


def place(finding: Finding, document: Document) -> types.Location:
    return document.location(anchor(finding, document))


def by_uri(
    findings: list[Finding], document: Document, opened: Mapping[Path, Document]
) -> dict[str, list[types.Diagnostic]]:
    found: dict[str, list[types.Diagnostic]] = {}
    for finding in findings:
        found.setdefault(place(finding, document).uri, []).append(diagnostic(finding, document, opened))
    return found


def diagnostic(finding: Finding, document: Document, opened: Mapping[Path, Document]) -> types.Diagnostic:
    span, message, related = anchor(finding, document), finding.message, list(finding.related)
    if span is not finding.span:
        cause = finding.span
        where = f"in {Path(cause.filename).name}:{words.position(cause)}"
        message += f" (the cause is {f'`{cause.excerpt}`' if cause.filename == span.filename else where})"
        related.insert(0, Related(cause, finding.label or "the cause"))
    lines = [message, f"help: {finding.help}"] if finding.help else [message]
    return types.Diagnostic(
        range=document.location(span).range,
        message="\n".join(map(words.shown, lines)),
        severity=SEVERITIES[finding.severity],
        code=finding.code,
        code_description=types.CodeDescription((data.RULES / f"{finding.code}-{finding.name}.toml").as_uri()),
        source=SOURCE,
        related_information=[_related(each, document, opened) for each in related if each.span is not span],
    )


def failure(cause: str, document: Document) -> types.Diagnostic:
    """An empty list would look like a clean file."""
    top = document.location(Span(str(document.path), end_column=1_000))
    message = f"this file was not checked: {words.shown(cause)}"
    return types.Diagnostic(top.range, message, types.DiagnosticSeverity.Error, source=SOURCE)


def _related(
    step: Related, document: Document, opened: Mapping[Path, Document]
) -> types.DiagnosticRelatedInformation:
    span, path, message = step.span, Path(step.span.filename), words.shown(step.message)
    if path in opened:
        return types.DiagnosticRelatedInformation(opened[path].location(span), message)
    if span.cell:  # the cells of a closed notebook have no URIs
        span, message = Span(span.filename), f"{words.position(span)}: {message}"
    before = span.line[: span.column - 1]
    start, end = (
        types.Position(span.row - 1, document.codec.client_num_units(text))
        for text in (before, before + span.excerpt)
    )
    return types.DiagnosticRelatedInformation(types.Location(path.as_uri(), types.Range(start, end)), message)
