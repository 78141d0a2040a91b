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
from gradlint.core.finding import KERNEL, Finding, Span, in_order
from gradlint.core.survey import Survey
from gradlint.flow.entries import Explorer
from gradlint.flow.machine import Program
from gradlint.lint.files import Files, unreadable
from gradlint.lint.request import Request
from gradlint.sources import documents
from gradlint.sources.discovery import is_code, is_config, is_shell, root_of
from gradlint.sources.launch import Launches
from gradlint.sources.project import Project

# Python accepts a sum of 900 terms, and each term costs several frames here and in libcst.
STACK_BYTES = 512 << 20
RECURSION_LIMIT = 30_000


def lint(request: Request) -> Survey:
    """Check what the request names, on a thread whose stack is deep enough for any valid program."""
    answer: Future[Survey] = Future()

    def work() -> None:
        try:
            answer.set_result(_lint(request))
        except BaseException as error:
            answer.set_exception(error)

    gc.set_threshold(200_000)  # parsing makes millions of objects, and little garbage
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    usual = threading.stack_size(STACK_BYTES if os.name == "posix" else STACK_BYTES // 4)
    threading.Thread(target=work, daemon=True).start()
    threading.stack_size(usual)
    return answer.result()


def _lint(request: Request) -> Survey:
    survey = Survey()
    by_root: dict[Path, list[Path]] = {root_of(Path.cwd()): []} if request.cells else {}
    for path in (Path(os.path.abspath(path)) for path in request.paths):
        if os.path.exists(path):
            by_root.setdefault(root_of(path), []).append(path)
        else:
            survey.findings.append(unreadable(path, "no such file or folder"))
    for root, paths in by_root.items():
        _lint_project(Project(root), paths, request, survey)
    survey.findings = in_order(dict.fromkeys(survey.findings))
    return survey


def _lint_project(project: Project, paths: list[Path], request: Request, survey: Survey) -> None:
    launches = Launches(project)
    files = Files(launches)
    named = dict.fromkeys(file for path in paths for file in project.files_at(path))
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

    explorer = Explorer(Program(launches, files.load, checks.review))
    explorer.explore(entries)
    events = explorer.program.events
    cells = {id(event): cell for event, cell in events}
    found = checks.run([event for event, _ in events])

    is_program = bool(request.cells) or request.command is not None
    shown = {str(file) for file in named}
    findings = [*(finding for finding, _ in found), *files.problems, *_gaps(explorer, launches)]
    survey.findings += [f for f in findings if is_program or any(span.filename in shown for span in f.spans)]
    survey.files += len(named)
    if is_program:
        survey.freezes += [event.site.span() for event, _ in events if isinstance(event, Freeze)]
        survey.training_cells += [cell for event, cell in events if cell and isinstance(event, Backward)]
        survey.driving_cells |= {finding.span: cell for finding, event in found if (cell := cells[id(event)])}


def _gaps(explorer: Explorer, launches: Launches) -> Iterator[Finding]:
    gap = rule("GL004")
    for file, error in explorer.failures.items():
        yield gap.finding("failure", Span(str(file)), cause=repr(error))
    for file in explorer.unfinished:
        yield gap.finding("budget", Span(str(file)))
    for file, cause in launches.unreadable.items():
        yield gap.finding("launch", Span(str(file)), cause=cause)
