"""One project's findings: which files to start from, what the interpreter sees, and what is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from gradlint.core.catalog import rule
from gradlint.core.events import Backward, Freeze
from gradlint.core.finding import KERNEL, Finding
from gradlint.core.survey import Progress, Survey
from gradlint.lint.cache import Cache
from gradlint.lint.files import Files
from gradlint.lint.request import Request
from gradlint.lint.workers import workers
from gradlint.sources import documents
from gradlint.sources.dependants import dependants
from gradlint.sources.discovery import is_code, is_config, is_shell
from gradlint.sources.launch import Launches
from gradlint.sources.project import Project

if TYPE_CHECKING:
    from gradlint.analysis.driver.entries import Explorer


def analyse(
    project: Project, named: list[Path], request: Request, cache: Cache, progress: Progress
) -> Survey:
    project.settings.teach()
    launches = Launches(project)
    launches.pins.reads_installed = request.is_program
    files = Files(launches, workers(request.jobs), cache)
    entries = _entries(files, named, request)
    for number, entry in enumerate(entries):
        progress("reading", number, len(entries))
        files.open(entry)  # a notebook may launch or write scripts

    # The workers are at it while these are imported.
    from gradlint import checks
    from gradlint.analysis.driver.entries import Explorer
    from gradlint.analysis.python.machine import Program

    explorer = Explorer(Program(launches, files.load, checks.review), progress, request.is_program)
    explorer.explore([*entries, *project.written.scripts_of(entries)])
    events = explorer.program.events
    shown = {str(file) for file in named}

    def is_asked_for(finding: Finding) -> bool:
        if request.is_program or finding.span.filename in shown:
            return True
        is_related = any(span.filename in shown for span in finding.spans)
        return is_related and not project.settings.excludes(Path(finding.span.filename))

    found = [pair for pair in checks.run([event for event, _ in events]) if is_asked_for(pair[0])]
    if any(rule(finding.code).fixes for finding, _ in found):
        from gradlint.fixes.propose import with_fixes  # it imports libcst

        found = with_fixes(found, files.chunks)
    survey = Survey([finding for finding, _ in found], named)
    if request.is_program:
        cells = {id(event): cell for event, cell in events}
        survey.freezes = [event.site.span() for event, _ in events if isinstance(event, Freeze)]
        survey.training_cells = [cell for event, cell in events if cell and isinstance(event, Backward)]
        survey.driving_cells = {finding.span: cell for finding, event in found if (cell := cells[id(event)])}
    survey.findings += filter(is_asked_for, [*files.problems, *_gaps(explorer, launches)])
    survey.is_repeatable = not (files.has_lost_a_worker or project.disk.has_changed or explorer.failures)
    return survey


def _entries(files: Files, named: list[Path], request: Request) -> list[Path]:
    launches = files.launches
    if request.cells:
        kernel, magics = Path.cwd() / KERNEL, launches.project.settings.cell_magics
        files.add(kernel, [documents.cell(KERNEL, *numbered, magics) for numbered in request.cells.items()])
        return [kernel]
    if request.command is not None:
        for script in named:
            if zero := launches.of_command(request.command, Path.cwd() / script.name):
                launches.by_script[script] = [zero]
        return named
    scripts = [file for file in named if is_code(file) or not (is_shell(file) or is_config(file))]
    launched = {script for file in named for script in launches.by_file.get(file, ())}
    return sorted({*scripts, *launched, *dependants(launches.project, named)})


def _gaps(explorer: Explorer, launches: Launches) -> Iterator[Finding]:
    gap = rule("GL004")
    for file, error in explorer.failures.items():
        yield gap.finding("failure", launches.project.written.span_of(file), cause=repr(error))
    for file in explorer.unfinished:
        yield gap.finding("budget", launches.project.written.span_of(file))
    yield from launches.notes.values()
