"""From a request to findings, in this process."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from gradlint import checks
from gradlint.core.catalog import rule
from gradlint.core.events import Backward, Freeze
from gradlint.core.finding import KERNEL, Finding, in_order
from gradlint.core.survey import Progress, Survey
from gradlint.fixes.propose import with_fixes
from gradlint.flow.entries import Explorer
from gradlint.flow.machine import Program
from gradlint.lint.files import Files, unreadable
from gradlint.lint.request import Request
from gradlint.sources import documents
from gradlint.sources.discovery import is_code, is_config, is_shell
from gradlint.sources.launch import Launches
from gradlint.sources.project import Project

# Python accepts a sum of 900 terms, and each term costs several frames here and in libcst.
STACK_BYTES = 512 << 20
RECURSION_LIMIT = 30_000


def lint(request: Request, progress: Progress | None = None) -> Survey:
    """Check what the request names, on a thread whose stack is deep enough for any valid program."""
    answer: Future[Survey] = Future()

    def work() -> None:
        try:
            answer.set_result(_lint(request, progress or (lambda *_: None)))
        except BaseException as error:
            answer.set_exception(error)

    gc.set_threshold(200_000)  # parsing makes millions of objects, and little garbage
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    usual = threading.stack_size(STACK_BYTES if os.name == "posix" else STACK_BYTES // 4)
    threading.Thread(target=work, daemon=True).start()
    threading.stack_size(usual)
    return answer.result()


def _lint(request: Request, progress: Progress) -> Survey:
    survey = Survey()
    projects: dict[Path, Project] = {}
    named: dict[Path, dict[Path, None]] = {}

    def project_of(path: Path) -> Project:
        settings = request.settings(path)
        return projects.setdefault(settings.root, Project(settings, request.overlay))

    for path in request.roots:
        if request.cells:
            named[project_of(path).root] = {}
        elif not (os.path.lexists(path) or path in request.overlay):
            survey.findings.append(unreadable(path, "no such file or folder"))
        else:
            for file in [path] if request.is_program else project_of(path).files_at(path):
                project = project_of(file)  # a folder with settings of its own is a project of its own
                if project is project_of(path) or file in project.file_set:
                    named.setdefault(project.root, {})[file] = None
    for root, files in named.items():
        _lint_project(projects[root], [f for f in files if f.suffix != ".toml"], request, survey, progress)
    survey.findings = in_order(dict.fromkeys(survey.findings))
    return survey


def _lint_project(
    project: Project, named: list[Path], request: Request, survey: Survey, progress: Progress
) -> None:
    project.settings.teach()
    launches = Launches(project)
    launches.pins.reads_installed = request.is_program
    files = Files(launches)
    if request.cells:
        entries = [Path.cwd() / KERNEL]
        files.add(entries[0], [documents.cell(KERNEL, *numbered) for numbered in request.cells.items()])
    elif request.command is not None:
        entries = list(named)
        for script in entries:
            if zero := launches.of_command(request.command, Path.cwd() / script.name):
                launches.by_script[script] = [zero]
    else:
        scripts = [file for file in named if is_code(file) or not (is_shell(file) or is_config(file))]
        launched = {script for file in named for script in launches.by_file.get(file, ())}
        entries = sorted({*scripts, *launched, *project.dependants(named)})

    explorer = Explorer(Program(launches, files.load, checks.review), progress)
    explorer.explore(entries)
    events = explorer.program.events
    cells = {id(event): cell for event, cell in events}
    found = with_fixes(checks.run([event for event, _ in events]), files.chunks.__getitem__)

    shown = {str(file) for file in named}

    def is_asked_for(finding: Finding) -> bool:
        is_related = any(span.filename in shown for span in finding.spans)
        cause = finding.span.filename
        return cause in shown or (is_related and not project.settings.excludes(Path(cause)))

    findings = [*(finding for finding, _ in found), *files.problems, *_gaps(explorer, launches)]
    survey.findings += findings if request.is_program else filter(is_asked_for, findings)
    survey.files += named
    if request.is_program:
        survey.freezes += [event.site.span() for event, _ in events if isinstance(event, Freeze)]
        survey.training_cells += [cell for event, cell in events if cell and isinstance(event, Backward)]
        survey.driving_cells |= {finding.span: cell for finding, event in found if (cell := cells[id(event)])}


def _gaps(explorer: Explorer, launches: Launches) -> Iterator[Finding]:
    gap = rule("GL004")
    for file, error in explorer.failures.items():
        yield gap.finding("failure", launches.project.written.span_of(file), cause=repr(error))
    for file in explorer.unfinished:
        yield gap.finding("budget", launches.project.written.span_of(file))
    yield from launches.notes.values()
