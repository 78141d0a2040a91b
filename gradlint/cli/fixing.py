"""`--fix` and `--diff`. Fixes are made in memory, round by round, and each file is written once."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from gradlint.core.finding import Finding
from gradlint.core.text import counted
from gradlint.fixes.rewrite import CannotFix, Rewrite, rewrites
from gradlint.lint.request import Request
from gradlint.report import words

MOST_ROUNDS = 10


class FixRun:
    def __init__(self, request: Request, lint: Callable[[Request], list[Finding]]) -> None:
        self._request, self._lint = request, lint
        self._changes: dict[Path, Rewrite] = {}

    @property
    def count(self) -> int:
        return sum(len(change.fixed) for change in self._changes.values())

    def show(self, findings: list[Finding]) -> bool:
        """Print the diff, and say whether there is one."""
        left = self._plan(findings)
        for change in self._changes.values():
            diff = change.diff()
            if sys.stdout.isatty():  # a pipe gets the exact bytes, for `patch`
                diff = "\n".join(words.shown(row.rstrip("\r").expandtabs()) for row in diff.split("\n"))
            click.echo(diff.encode(errors="surrogateescape"), nl=False)
        more = sum(bool(each.fix and not each.fix.is_safe and self._is_named(each)) for each in left)
        hint = f", and {more} more with `--unsafe-fixes`" if more else ""
        click.echo(f"Would fix {counted(self.count, 'finding')}{hint}.", err=True)
        return bool(self._changes)

    def make(self, findings: list[Finding]) -> list[Finding]:
        """Write the fixed files, or standard output, and give the findings that are left."""
        left = self._plan(findings)
        for path in self._request.overlay:
            click.echo(self._read(path), nl=False)
            return left
        planned = len(self._changes)
        for path, change in list(self._changes.items()):
            try:
                change.save()
            except CannotFix as cause:
                click.echo(words.shown(f"error: {path} was not fixed, because {cause}"), err=True)
                del self._changes[path]
        return left if len(self._changes) == planned else self._lint(self._request)

    def _plan(self, findings: list[Finding]) -> list[Finding]:
        for _ in range(MOST_ROUNDS):
            made = rewrites(filter(self._may_fix, findings), unsafe=True, read=self._read)
            if not made:
                break
            for change in made:
                earlier = self._changes.get(change.path)
                self._changes[change.path] = _joined(earlier, change) if earlier else change
            edited = {path: change.after for path, change in self._changes.items()}
            findings = self._lint(replace(self._request, overlay=self._request.overlay | edited))
        return findings

    def _may_fix(self, finding: Finding) -> bool:
        allows_unsafe = self._request.settings(Path(finding.span.filename)).unsafe_fixes
        return bool(finding.fix and (finding.fix.is_safe or allows_unsafe) and self._is_named(finding))

    def _is_named(self, finding: Finding) -> bool:
        """A finding may be shown for a related place, but only a named file is ever changed."""
        edited = [Path(edit.span.filename) for edit in finding.fix.edits] if finding.fix else []
        return all(not self._request.roots.keys().isdisjoint([file, *file.parents]) for file in edited)

    def _read(self, path: Path) -> bytes:
        if path in self._changes:
            return self._changes[path].after
        return self._request.overlay[path] if path in self._request.overlay else path.read_bytes()


def _joined(first: Rewrite, second: Rewrite) -> Rewrite:
    cells = {n: (first.cells.get(n, texts)[0], texts[1]) for n, texts in second.cells.items()}
    return replace(first, after=second.after, fixed=first.fixed + second.fixed, cells=first.cells | cells)
