"""What one task's units have found, gathered into its outcome."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from gradlint import checks
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.marks import BackwardPass, By, Trainable
from gradlint.analysis.domain.summary import ANYTHING, Does, may_train
from gradlint.analysis.driver.index import Index, Unit
from gradlint.analysis.driver.units import key_of
from gradlint.analysis.libraries import signs
from gradlint.checks.faults import UNSETTLED, Fault
from gradlint.core.catalog import rule
from gradlint.core.finding import Finding
from gradlint.lint.tasks import Claim, FunctionName, Outcome, Task, Visit
from gradlint.sources.documents import Chunk
from gradlint.syntax.places import Places


class Claims:
    def __init__(self, task: Task, index: Index, is_program: bool) -> None:
        self._task, self._index, self._is_program = task, index, is_program
        self._outcome = Outcome()
        self._found: list[tuple[Fault, FunctionName | None]] = []
        self._in_constructors: set[Fault] = set()
        self.has_units = False
        self.depends_on_launches = False  # the top level may train, or has a fault
        self.trains = False  # the top level comes to a backward pass

    def review(self, history: History, unit: Unit) -> None:
        self.has_units = True
        name = (str(self._task.file), unit.name) if unit.name else None
        faults = checks.review(history, self._index, self._task.file, self._task.script)
        if not unit.name:
            self.depends_on_launches, self.trains = bool(faults) or may_train(unit.does), history.passes > 0
        if unit.name.endswith(".__init__"):
            self._in_constructors.update(faults)
        elif history.instance:  # a method's history starts with the constructor's
            faults = [each for each in faults if each not in self._in_constructors]
        self._found += [(each, name) for each in faults]
        # A loop is cleared and stepped from within. The rest may happen anywhere in the unit.
        around = signs.union(kind.does for kind in history.kinds(0)) & ~(Does.ZERO | Does.STEP)
        visited = [(node, each) for node, each in history.visits.items() if not each.is_cut_short]
        if faults and self._index.has_tests(self._task.file):
            visited = []  # what a test finds is only `possible`, so each function's own claims must stand
        if functions := [((str(each.file), key_of(node)), int(each.did | around)) for node, each in visited]:
            self._outcome.visits.append(Visit(name, functions))
        if self._is_program:
            self._note_for_the_tracer(history, faults)

    def outcome(self, read: Callable[[Path], list[Chunk]]) -> Outcome:
        findings = _with_fixes([fault for fault, _ in self._found], read)
        claims = (
            Claim(finding, name, _function_of(fault), _yields_to(fault), fault.needs_no_launch)
            for finding, (fault, name) in zip(findings, self._found, strict=True)
        )
        return replace(self._outcome, claims=list(dict.fromkeys(claims)))

    def _note_for_the_tracer(self, history: History, faults: list[Fault]) -> None:
        outcome = self._outcome
        freezes = (each for each in history.every(Trainable) if each.by in (By.USER, By.LIBRARY))
        outcome.freezes += [each.site.span() for each in freezes if each.value is False]
        cells = (history.cell_at(each.time) for each in history.every(BackwardPass))
        outcome.training_cells += filter(None, cells)
        for fault in faults:
            if fault.mark and (cell := history.cell_at(fault.mark.time)):
                outcome.driving_cells.setdefault(fault.site.span(), cell)


def _with_fixes(faults: list[Fault], read: Callable[[Path], list[Chunk]]) -> list[Finding]:
    findings = [fault.finding() for fault in faults]
    if not any(rule(fault.code).fixes for fault in faults):
        return findings
    from gradlint.fixes.code import Files  # few runs need these modules
    from gradlint.fixes.propose import fix_for

    files = Files(read)
    pairs = zip(findings, faults, strict=True)
    return [replace(finding, fix=fix_for(finding, fault, files)) for finding, fault in pairs]


def _function_of(fault: Fault) -> FunctionName | None:
    piece = getattr(fault.site, "origin", None)
    is_in_a_script = isinstance(piece, Places) and piece.function and not piece.chunk.cell
    return (piece.chunk.filename, piece.function) if isinstance(piece, Places) and is_in_a_script else None


def _yields_to(fault: Fault) -> int | None:
    return None if fault.certainty is UNSETTLED or fault.unless == ANYTHING else int(fault.unless)
