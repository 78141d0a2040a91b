"""A project's findings in the cache, with all that they depended on.

They are used for as long as sources/disk.py gives the same answers to what it was asked.
"""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gradlint.core.finding import Edit, Finding, Fix, Related, Severity, Span
from gradlint.core.settings import Settings
from gradlint.lint.cache import Cache, digest
from gradlint.sources.disk import Disk
from gradlint.sources.project import Project


class Results:
    def __init__(self, project: Project, named: list[Path], cache: Cache) -> None:
        self._project, self._cache = project, cache
        self._slot = f"findings {project.root} {digest(*map(str, named))[:2]}"  # 256 for all choices of files
        self._key = key_of(project.settings), digest(*map(str, named)), digest(*map(str, project.files))

    def recall(self) -> list[Finding] | None:
        rows = self._cache.get(self._slot, *self._key)
        if rows and Disk(self._project.disk.overlay).still_gives(json.loads(rows[0])):
            return [finding_of(**json.loads(row)) for row in rows[1:]]
        return None

    def keep(self, findings: list[Finding]) -> None:
        answers = [(*question, answer) for question, answer in self._project.disk.answers.items()]
        rows = [json.dumps(each) for each in (answers, *map(asdict, findings))]
        self._cache.put(self._slot, rows, *self._key)


def key_of(settings: Settings) -> str:
    """Rules are chosen, and comments and baselines applied, afterwards, so none of those is in it."""
    facts = (path.read_text(encoding="utf-8") for path in settings.facts)
    return digest(repr(replace(settings, codes=frozenset())), *facts)


def finding_of(
    severity: str, span: Any, related: Any, fix: Any, verdict: str, ranks: Any, **texts: Any
) -> Finding:
    if fix:
        edits = tuple(Edit(Span(**edit["span"]), edit["content"]) for edit in fix["edits"])
        fix = Fix(fix["message"], fix["is_safe"], edits)
    steps = tuple(Related(Span(**step["span"]), step["message"]) for step in related)
    return Finding(severity=Severity(severity), span=Span(**span), related=steps, fix=fix, **texts)
