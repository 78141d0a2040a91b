"""Code actions: a finding's fix, the comment that switches it off, and all safe fixes at once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from lsprotocol import types

from gradlint.core import selection
from gradlint.core.finding import Edit, Finding, Span
from gradlint.report import words
from gradlint.server import diagnostics
from gradlint.server.documents import Document
from gradlint.sources import documents, lines
from gradlint.sources.discovery import is_config, is_shell

QUICK_FIX, FIX_ALL = types.CodeActionKind.QuickFix, "source.fixAll.gradlint"


@dataclass
class Actions:
    document: Document
    opened: Mapping[Path, Document]
    names_versions: bool  # the editor can refuse an edit that was made for another text

    def is_within(self, finding: Finding, uri: str, asked: types.Range) -> bool:
        """Many editors ask only for the cursor, so the finding's whole rows count."""
        place = diagnostics.place(finding, self.document)
        return (
            place.uri == uri
            and place.range.start.line <= asked.end.line
            and asked.start.line <= place.range.end.line
        )

    def can_fix(self, finding: Finding) -> bool:
        """As on the command line, no other file is changed."""
        edits = finding.fix.edits if finding.fix else ()
        return {edit.span.filename for edit in edits} == {str(self.document.path)}

    def fix(self, finding: Finding) -> types.CodeAction:
        assert finding.fix
        title = f"{finding.code}: {words.shown(finding.fix.message)}"
        title += "" if finding.fix.is_safe else " (may change gradients)"
        return self._quick_fix(title, finding, finding.fix.edits, is_preferred=finding.fix.is_safe)

    def fix_all(self, findings: list[Finding]) -> types.CodeAction:
        edits = dict.fromkeys(edit for each in findings if each.fix for edit in each.fix.edits)
        return types.CodeAction("gradlint: make all safe fixes", FIX_ALL, edit=self._edit(edits))

    def suppression(self, finding: Finding) -> types.CodeAction | None:
        """A comment above the statement, since a row may end in a backslash or inside a string."""
        path, span = self.document.path, diagnostics.anchor(finding, self.document)
        if finding.code.startswith(selection.INPUT) or is_shell(path) or is_config(path):
            return None
        (chunk,) = (each for each in documents.chunks(path, self.document.content) if each.cell == span.cell)
        row = 1
        for statement in lines.logical(chunk.python or chunk.text):
            if (below := row + statement.count("\n") + 1) > span.row:
                break
            row = below
        line = chunk.rows[row - 1]
        comment = f"{line.removesuffix(line.lstrip())}# gradlint: ignore[{finding.code}]\n"
        edit = Edit(Span(span.filename, span.cell, row, 1, row, 1), comment)
        return self._quick_fix(f"{finding.code}: ignore for this statement", finding, [edit])

    def _quick_fix(
        self, title: str, finding: Finding, edits: Iterable[Edit], is_preferred: bool = False
    ) -> types.CodeAction:
        diagnostic = diagnostics.diagnostic(finding, self.document, self.opened)
        return types.CodeAction(title, QUICK_FIX, [diagnostic], is_preferred, edit=self._edit(edits))

    def _edit(self, edits: Iterable[Edit]) -> types.WorkspaceEdit:
        changes: dict[str, list[types.TextEdit]] = {}
        for edit in edits:
            place = self.document.location(edit.span)
            newline = "\r\n" if "\r\n" in self.document.parts[edit.span.cell].text else "\n"
            changes.setdefault(place.uri, []).append(
                types.TextEdit(place.range, edit.content.replace("\n", newline))
            )
        if not self.names_versions:
            return types.WorkspaceEdit(changes)
        versions = self.document.versions
        return types.WorkspaceEdit(
            document_changes=[
                types.TextDocumentEdit(
                    types.OptionalVersionedTextDocumentIdentifier(uri, versions[uri]), each
                )
                for uri, each in changes.items()
            ]
        )
