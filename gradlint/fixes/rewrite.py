"""Applies findings' fixes to the content of their files."""

from __future__ import annotations

import difflib
import os
import re
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from gradlint.core.finding import KERNEL, Finding, Fix, in_order
from gradlint.core.storage import write_atomically
from gradlint.fixes.draft import Draft


class CannotFix(Exception):
    """A file could not be fixed, and is left as it was. The message gives the cause."""


@dataclass(frozen=True)
class Rewrite:
    path: Path
    before: bytes
    after: bytes
    fixed: list[Finding]
    cells: dict[int, tuple[str, str]] = field(default_factory=dict)  # each edited one, before and after

    def diff(self) -> str:
        """A unified diff. To get a script's own bytes back, encode it as UTF-8 with "surrogateescape"."""
        is_near = self.path.is_relative_to(Path.cwd())
        name = (self.path.relative_to(Path.cwd()) if is_near else self.path).as_posix()
        if self.cells:
            return "".join(
                _diff(f"{name}:cell {number}", *(text.removesuffix("\n") + "\n" for text in texts))
                for number, texts in sorted(self.cells.items())
            )
        texts = (content.decode(errors="surrogateescape") for content in (self.before, self.after))
        return _diff(f"{name}\t" if " " in name else name, *texts)  # the tab ends the name for `patch`

    def save(self) -> None:
        try:
            if self.path.read_bytes() != self.before:
                raise CannotFix("it has changed since it was checked")
            # Renaming over a file needs no right to write it, and root has that right to any.
            is_writable = self.path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
            if not (is_writable and os.access(self.path, os.W_OK)):
                raise CannotFix("it is read-only")
            write_atomically(self.path, self.after)
        except OSError as error:
            raise CannotFix(error.strerror or str(error)) from error


def rewrites(findings: Iterable[Finding], unsafe: bool, read: Callable[[Path], bytes]) -> list[Rewrite]:
    """One round of fixing. A fix that is stale, breaks the syntax or overlaps an earlier one is left out."""
    by_file: dict[str, list[tuple[Finding, Fix]]] = {}
    for finding in in_order(findings):
        if (fix := finding.fix) and (fix.is_safe or unsafe):
            names = {edit.span.filename for edit in fix.edits}
            if len(names) == 1 and KERNEL not in names:
                by_file.setdefault(names.pop(), []).append((finding, fix))
    found = (_rewrite(Path(name), fixes, read) for name, fixes in by_file.items())
    return [each for each in found if each]


def _rewrite(path: Path, fixes: list[tuple[Finding, Fix]], read: Callable[[Path], bytes]) -> Rewrite | None:
    try:
        before = read(path)
        draft = Draft(before, {edit.span.cell for _, fix in fixes for edit in fix.edits if edit.span.cell})
    except (OSError, ValueError, SyntaxError):
        return None
    fixed = [finding for finding, fix in fixes if draft.add(fix)]
    if not draft.parses(draft.splices):
        draft.splices.clear()
        fixed = [finding for finding, fix in fixes if draft.add(fix, must_parse=True)]
    cells = {cell: texts for cell, texts in draft.changes(draft.splices).items() if cell}
    after = draft.content()
    return Rewrite(path, before, after, fixed, cells) if after != before else None


def _diff(name: str, before: str, after: str) -> str:
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", text) for text in (before, after))
    rows = difflib.unified_diff(old, new, name, name)
    return "".join(row if row.endswith("\n") else f"{row}\n\\ No newline at end of file\n" for row in rows)
