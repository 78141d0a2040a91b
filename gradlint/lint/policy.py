"""Which findings a user sees: those that are selected, not switched off, and not in the baseline.

It is applied last, also after a traced run, so that a hidden static finding still claims its own symptom.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from gradlint.core import selection
from gradlint.core.catalog import rule
from gradlint.core.finding import KERNEL, Finding, Span, in_order
from gradlint.core.settings import BASELINE, Settings
from gradlint.core.survey import Survey
from gradlint.lint import suppression
from gradlint.lint.baseline import Baseline, Entry
from gradlint.lint.request import Request
from gradlint.lint.suppression import Suppression
from gradlint.sources import documents, reading
from gradlint.sources.discovery import is_config, is_shell
from gradlint.sources.documents import Chunk

UNUSED, INVALID = "GL006", "GL007"
# Most files have no such comment, and are not decoded again.
FOR_ANY_TOOL = re.compile(rb"#(?i:\s*(?:noqa|gradlint))")
FOR_US = re.compile(rb"#(?i:\s*(?:noqa[\w:, \t]{0,200}gl|gradlint))")


class Policy:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.known = 0  # how many findings the baseline hid in the latest `sift`
        self._chunks = cache(self._read_chunks)
        self._comments = cache(self._read_comments)
        self._baseline = cache(Baseline.read)

    def sift(self, findings: Iterable[Finding], linted: Sequence[Path] = ()) -> list[Finding]:
        """The comments of the `linted` files are checked too. Raises `BadFile`."""
        standing = self._standing(findings, linted)
        known: set[Finding] = set()
        for path, members in self._by_baseline(standing).items():
            if os.path.exists(path):
                baseline = self._baseline(path)
                known |= {members[n] for n in baseline.match(self._entries(baseline, members))}
        shown = [
            each for each in standing if each.severity.rank <= self._settings(each.span).min_severity.rank
        ]
        self.known = sum(each in known for each in shown)
        return [each for each in shown if each not in known]

    def prepare(self) -> None:
        """Read the settings, facts and baselines now, so that a mistake in them shows before a long run."""
        for settings in map(self.request.settings, reversed(self.request.roots)):
            settings.teach()
            if (file := _baseline_file(settings)) and (settings.baseline is not True or os.path.exists(file)):
                self._baseline(file)

    def record(self, findings: Iterable[Finding], linted: Sequence[Path]) -> dict[Path, int]:
        """Write the baselines, and say how many entries each has. What this run could not see is kept."""
        groups = self._by_baseline(self._standing(findings, linted))
        every = {_baseline_file(self.request.settings(path)) for path in (*self.request.roots, *linted)}
        seen, counts = set(linted), {}
        for path in sorted({*groups, *filter(None, every)}):
            baseline = Baseline.read(path) if os.path.exists(path) else Baseline(path)
            found = self._entries(baseline, groups.get(path, []))
            replaced = set(baseline.match(found).values())
            baseline.entries = found + [
                entry
                for position, entry in enumerate(baseline.entries)
                if position not in replaced and self._is_out_of_sight(entry, baseline.file_of(entry), seen)
            ]
            baseline.write()
            counts[path] = len(baseline.entries)
        return counts

    def _is_out_of_sight(self, entry: Entry, file: Path, seen: set[Path]) -> bool:
        was_sought = file in seen and entry.code in self.request.settings(file).codes
        return os.path.lexists(file) and not was_sought

    def _standing(self, findings: Iterable[Finding], linted: Sequence[Path]) -> list[Finding]:
        standing = [each for each in findings if not self._is_off(each)]
        remarks = (remark for file in linted for remark in self._about_comments(file))
        return in_order([*standing, *(each for each in remarks if self._is_selected(each.code, each.span))])

    def _is_off(self, finding: Finding) -> bool:
        if not self._is_selected(finding.code, finding.span):
            return True
        covering = [  # all are asked, since each notes that it was of use
            comment.covers(finding.code, span, is_cause=span is finding.span)
            for span in finding.spans
            for comment in self._comments(span.filename)
        ]
        return any(covering)

    def _is_selected(self, code: str, span: Span) -> bool:
        settings = self._settings(span)
        return code in settings.codes and not settings.ignores(code, Path(span.filename))

    def _about_comments(self, file: Path) -> Iterator[Finding]:
        if not self._has(file, FOR_US):
            return
        is_sought = UNUSED in self.request.settings(file).codes
        for comment in self._comments(str(file)):
            for mistake in comment.mistakes:
                yield rule(INVALID).finding("invalid", comment.span, cause=mistake)
            if is_sought and (unused := self._unused(comment)):
                yield rule(UNUSED).finding("unused", comment.span, what=unused)

    def _unused(self, comment: Suppression) -> str:
        def could_be_found(prefix: str) -> bool:
            codes = selection.codes_of([prefix])
            return any(self._is_selected(c, comment.span) and "linter" in rule(c).found_by for c in codes)

        if not comment.is_for_us or UNUSED in comment.prefixes.values():
            return ""
        idle = [name for name, prefix in comment.prefixes.items() if could_be_found(prefix)]
        return " or ".join(
            f"`{name}`" if name else "this comment" for name in idle if name not in comment.used
        )

    def _by_baseline(self, findings: Iterable[Finding]) -> dict[Path, list[Finding]]:
        groups: dict[Path, list[Finding]] = {}
        for finding in findings:
            if finding.span.filename != KERNEL and (path := _baseline_file(self._settings(finding.span))):
                groups.setdefault(path, []).append(finding)
        return groups

    def _entries(self, baseline: Baseline, findings: Sequence[Finding]) -> list[Entry]:
        def lines(span: Span) -> list[str]:
            return next((c.text for c in self._chunks(span.filename) if c.cell == span.cell), "").split("\n")

        return [baseline.entry(finding, lines(finding.span)) for finding in findings]

    def _settings(self, span: Span) -> Settings:
        return self.request.settings(Path(span.filename))

    # The text of files

    def _read_comments(self, filename: str) -> list[Suppression]:
        path = Path(filename)
        if self.request.settings(path).ignore_noqa or not (
            filename == KERNEL or self._has(path, FOR_ANY_TOOL)
        ):
            return []
        return [comment for chunk in self._chunks(filename) for comment in suppression.read(chunk)]

    def _read_chunks(self, filename: str) -> list[Chunk]:
        path = Path(filename)
        magics = self.request.settings(path).cell_magics
        if filename == KERNEL:
            return [documents.cell(KERNEL, *numbered) for numbered in self.request.cells.items()]
        try:
            found = documents.chunks(path, self._content(path), magics)
        except reading.Unreadable:
            return []
        return (
            [Chunk(filename, None, c.text, "") for c in found] if is_shell(path) or is_config(path) else found
        )

    def _has(self, path: Path, mention: re.Pattern[bytes]) -> bool:
        return bool(mention.search(self._content(path)))

    def _content(self, path: Path) -> bytes:
        overlay = self.request.overlay
        try:
            return overlay[path] if path in overlay else reading.read_bytes(path)
        except reading.Unreadable:
            return b""


def nothing_checked(request: Request, survey: Survey) -> list[Finding]:
    """A note if there were no files. No setting hides it, since the report would then be a clean one."""
    is_whole = all(path == root for path, root in request.roots.items())  # or launch files lead to other code
    if survey.findings or any(not (is_whole and (is_config(f) or is_shell(f))) for f in survey.files):
        return []
    return [rule("GL004").finding("no-files", Span(str(next(iter(request.roots)))))]


def _baseline_file(settings: Settings) -> Path | None:
    return settings.root / BASELINE if settings.baseline is True else settings.baseline or None
