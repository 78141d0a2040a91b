"""A worker's side of a run: from a task to its outcome."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from gradlint import checks
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.marks import BackwardPass, By, Trainable
from gradlint.analysis.domain.summary import ANYTHING
from gradlint.analysis.driver.index import Index, Unit
from gradlint.analysis.driver.units import Judge, key_of
from gradlint.analysis.libraries.semantics import LibrarySemantics
from gradlint.analysis.python.interpreter import Interpreter
from gradlint.checks.faults import UNSETTLED, Fault
from gradlint.core.catalog import rule
from gradlint.core.finding import Finding
from gradlint.lint import results
from gradlint.lint.cache import digest
from gradlint.lint.reading import Reader
from gradlint.lint.tasks import Claim, Outcome, Setting, Task


class Judging:
    def __init__(self, setting: Setting, announce: Callable[[Path | None], None]) -> None:
        self._setting = setting
        self._project = setting.launches.project
        self._project.settings.teach()
        self._has_run = False  # a unit of the last task
        self._key = results.key_of(self._project.settings)
        self._reported = len(self._project.disk.answers)
        self._reader = Reader(self._project, setting.cache, announce)
        self._index = Index(setting.launches, self._reader.source)
        self._fingerprints: dict[tuple[Any, ...], str] = {}

    def perform(self, task: Task) -> Outcome:
        self._reader.lethal = task.lethal
        self._reader.given = {} if task.chunks is None else {task.file: task.chunks}
        outcome = self._judge(task) if self._setting.is_program else self._recall_or_judge(task)
        self._index.source(task.file)
        notes = (*self._reader.problems.get(task.file, ()), *self._setting.launches.notes.values())
        outcome.claims += map(Claim, notes)
        answers = self._project.disk.answers
        outcome.disk_answers, self._reported = (
            dict(islice(answers.items(), self._reported, None)),
            len(answers),
        )
        outcome.has_failed |= self._project.disk.has_changed
        return outcome

    def _recall_or_judge(self, task: Task) -> Outcome:
        cache, slot = self._setting.cache, f"outcome {task.file} {task.script}"
        if not cache.is_on or task.file in task.lethal:
            return self._judge(task)
        key = self._key, repr(task), self._fingerprint(("content", task.file))
        if rows := cache.get(slot, *key):
            asked, followed, imports, claims = map(json.loads, rows)
            if all(self._fingerprint(tuple(map(_argument, each))) == answer for *each, answer in asked):
                kept = [
                    Claim(results.finding_of(**each), name and tuple(name), to) for each, name, to in claims
                ]
                return Outcome(
                    kept, [(tuple(name), actions) for name, actions in followed], [*map(Path, imports)]
                )
        outcome = self._judge(task)
        if self._has_run and not outcome.has_failed:  # else it is as quick to work out again
            placed = {Path(span.filename) for claim in outcome.claims for span in claim.finding.spans}
            questions = self._index.asked | {("content", file) for file in placed}
            asked = [[*each, self._fingerprint(each)] for each in questions]
            claims = [(asdict(finding), *rest) for finding, *rest in outcome.claims]
            parts = asked, outcome.followed, [*map(str, outcome.imports)], claims
            cache.put(
                slot, [json.dumps(each, default=lambda path: {"path": str(path)}) for each in parts], *key
            )
        return outcome

    def _fingerprint(self, question: tuple[Any, ...]) -> str:
        if question not in self._fingerprints:
            answer = self._index.answer(question)
            self._fingerprints[question] = answer if len(answer) < 8 else digest(answer)[:16]
        return self._fingerprints[question]

    def _judge(self, task: Task) -> Outcome:
        index, outcome, found = self._index, Outcome(), list[tuple[Fault, Unit]]()
        in_constructors: set[Fault] = set()
        index.asked, self._has_run = set(), False

        def review(history: History, unit: Unit) -> None:
            self._has_run = True
            faults = checks.review(history, index, task.file, task.script)
            if unit.name.endswith(".__init__"):
                in_constructors.update(faults)
            # Each method's history starts with the constructor's, whose faults are not the method's.
            is_a_method = history.instance and not unit.name.endswith(".__init__")
            found.extend((fault, unit) for fault in faults if not (is_a_method and fault in in_constructors))
            if self._setting.is_program:
                _note_for_the_tracer(history, faults, outcome)

        kinds = {zero and (zero.stage, zero.init, zero.via): zero for zero in reversed(task.launches)}
        for zero in kinds.values():
            if zero or task.file == task.script or self._setting.is_program:
                machine = Interpreter(index, LibrarySemantics(), task.script, zero, len(kinds) == 1)
                judge = Judge(index, machine, task.file, checks.concerns, review)
                judge.judge(as_script=task.file == task.script)
                outcome.followed += [
                    ((str(v.file), key_of(node)), v.did.value) for node, v in judge.followed.items()
                ]
                for error in judge.failures[:1]:
                    span = self._project.written.span_of(task.file)
                    message = "depth" if isinstance(error, RecursionError) else "failure"
                    outcome.claims.append(Claim(rule("GL004").finding(message, span, cause=repr(error))))
                    outcome.has_failed = True
        if task.file == task.script and (any(kinds) or self._setting.is_program):
            outcome.imports = index.all_imports(task.file, task.script)[1:]
        findings = self._with_fixes([fault for fault, _ in found])
        names = ((str(task.file), unit.name) if unit.name else None for _, unit in found)
        outcome.claims += map(Claim, findings, names, (_yields_to(fault) for fault, _ in found))
        outcome.claims = list(dict.fromkeys(outcome.claims))
        return outcome

    def _with_fixes(self, faults: list[Fault]) -> list[Finding]:
        findings = [fault.finding() for fault in faults]
        if not any(rule(fault.code).fixes for fault in faults):
            return findings
        from gradlint.fixes.code import Files  # few runs need these modules
        from gradlint.fixes.propose import fix_for

        files = Files(self._reader.chunks)
        return [
            replace(each, fix=fix_for(each, fault, files))
            for each, fault in zip(findings, faults, strict=True)
        ]


def _yields_to(fault: Fault) -> int | None:
    return None if fault.certainty is UNSETTLED or fault.unless == ANYTHING else fault.unless.value


def _note_for_the_tracer(history: History, faults: list[Fault], outcome: Outcome) -> None:
    freezes = (each for each in history.every(Trainable) if each.by in (By.USER, By.LIBRARY))
    outcome.freezes += [each.site.span() for each in freezes if each.value is False]
    outcome.training_cells += filter(
        None, (history.cell_at(each.time) for each in history.every(BackwardPass))
    )
    for fault in faults:
        if fault.mark and (cell := history.cell_at(fault.mark.time)):
            outcome.driving_cells.setdefault(fault.site.span(), cell)


def _argument(stored: Any) -> object:
    """From JSON."""
    if isinstance(stored, dict):
        return Path(stored["path"])
    return tuple(stored) if isinstance(stored, list) else stored
