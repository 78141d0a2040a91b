"""A worker's side of a run: from a task to its outcome, by way of the cache."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from gradlint import checks
from gradlint.analysis.domain.configured import Lessons
from gradlint.analysis.driver.index import Index, Question
from gradlint.analysis.driver.units import Judge
from gradlint.analysis.libraries.semantics import LibrarySemantics
from gradlint.analysis.python.interpreter import Interpreter
from gradlint.core.catalog import rule
from gradlint.lint import results
from gradlint.lint.cache import digest
from gradlint.lint.claims import Claims
from gradlint.lint.launched import Launched
from gradlint.lint.reading import Reader
from gradlint.lint.tasks import Claim, Outcome, Setting, Task, Visit
from gradlint.sources.launch import kind_of


class Judging:
    def __init__(self, setting: Setting, announce: Callable[[Path | None], None]) -> None:
        self._setting, self._project = setting, setting.launches.project
        self._project.settings.teach()
        self._key = results.key_of(self._project.settings)
        self._reported = len(self._project.disk.answers)
        self._reader = Reader(self._project, setting.cache, announce)
        self._index = Index(setting.launches, self._reader.source)
        self._fingerprints: dict[Question, str] = {}
        self.grounds: set[Question] = set()  # on which the latest outcome rests

    def forget(self, file: Path) -> set[Question]:
        """Its text has changed. Gives the questions that may now have another answer."""
        self._project.disk.forget(file)
        self._reported = len(self._project.disk.answers)
        stale = self._index.forget(file)
        for question in stale:
            self._fingerprints.pop(question, None)
        return stale

    def index_for(self, task: Task) -> Index:
        self._reader.lethal = task.lethal
        self._reader.given = {} if task.chunks is None else {task.file: task.chunks}
        return self._index

    def perform(self, task: Task) -> Outcome:
        index = self.index_for(task)
        outcome = self._recall(task) or self._judge(task)
        index.source(task.file)
        self.grounds.add(("content", task.file))
        notes = (*self._reader.problems.get(task.file, ()), *self._setting.launches.notes.values())
        outcome.claims += map(Claim, notes)
        disk = self._project.disk
        outcome.disk_answers = dict(
            islice(reversed(disk.answers.items()), len(disk.answers) - self._reported)
        )
        self._reported = len(disk.answers)
        outcome.has_failed |= disk.has_changed
        return outcome

    def _judge(self, task: Task) -> Outcome:
        index, is_program, is_script = self._index, self._setting.is_program, task.file == task.script
        index.asked = set()
        claims, failures = Claims(task, index, is_program), []
        kinds = {kind_of(zero): zero for zero in reversed(task.launches)}
        lessons = Lessons()
        for zero in kinds.values():
            if zero or is_script or is_program:  # else the file's own task does the same
                machine = Interpreter(index, LibrarySemantics(), task.script, zero, len(kinds) == 1)
                machine.lessons = lessons
                judge = Judge(index, machine, task.file, checks.concerns, claims.review)
                judge.judge(as_script=is_script)
                failures += judge.failures
        outcome = claims.outcome(self._reader.chunks)
        if is_script and lessons.has_settings and claims.depends_on_launches:
            launched = Launched(task, index, lessons, self._reader.chunks, failures)
            outcome = launched.weigh(outcome, claims.trains)
        if is_script and (any(kinds) or is_program):
            outcome.imports = index.all_imports(task.file, task.script)[1:]
        placed = {Path(span.filename) for claim in outcome.claims for span in claim.finding.spans}
        self.grounds, index.asked = index.asked | {("content", file) for file in placed}, set()
        if failures:
            message = "depth" if isinstance(failures[0], RecursionError) else "failure"
            span = self._project.written.span_of(task.file)
            outcome.claims.append(Claim(rule("GL004").finding(message, span, cause=repr(failures[0]))))
            outcome.has_failed = True
        elif claims.has_units:  # else it is as quick to work out again
            self._keep(task, outcome)
        return outcome

    # The cache holds an outcome with the questions that were asked for it, and a digest of each answer.

    def _entry(self, task: Task) -> tuple[str, ...] | None:
        """Its slot, and its key."""
        if self._setting.is_program or not self._setting.cache.is_on or task.lethal:
            return None
        slot = f"outcome {task.file} {task.script}"
        return slot, self._key, repr(task), self._fingerprint(("content", task.file))

    def _keep(self, task: Task, outcome: Outcome) -> None:
        if entry := self._entry(task):
            asked = [[*each, self._fingerprint(each)] for each in self.grounds]
            claims = [(asdict(finding), *rest) for finding, *rest in outcome.claims]
            parts = asked, claims, outcome.visits, outcome.imports
            rows = [json.dumps(each, default=lambda path: {"path": str(path)}) for each in parts]
            self._setting.cache.put(entry[0], rows, *entry[1:])

    def _recall(self, task: Task) -> Outcome | None:
        if not ((entry := self._entry(task)) and (rows := self._setting.cache.get(*entry))):
            return None
        asked, claims, visits, imports = map(json.loads, rows)
        answers = {_restored(question): answer for *question, answer in asked}
        if any(self._fingerprint(question) != answer for question, answer in answers.items()):
            return None
        self.grounds = set(answers)
        return Outcome(
            [Claim(results.finding_of(**finding), *_restored(rest)) for finding, *rest in claims],
            [Visit(*_restored(each)) for each in visits],
            [*map(_restored, imports)],
        )

    def _fingerprint(self, question: Question) -> str:
        if question not in self._fingerprints:
            self._fingerprints[question] = digest(self._index.answer(question))[:16]
        return self._fingerprints[question]


def _restored(stored: Any) -> Any:
    """From JSON, which has neither paths nor tuples."""
    if isinstance(stored, dict):
        return Path(stored["path"])
    return tuple(map(_restored, stored)) if isinstance(stored, list) else stored
