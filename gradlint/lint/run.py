"""From a request to findings, in this process: from the cache where nothing has changed."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from gradlint.core.catalog import rule
from gradlint.core.finding import Span, in_order
from gradlint.core.survey import Progress, Survey
from gradlint.lint import cache
from gradlint.lint.request import Request
from gradlint.lint.results import Results
from gradlint.lint.stack import on_a_deep_stack
from gradlint.sources.project import Project


def lint(request: Request, progress: Progress | None = None) -> Survey:
    """All that there is to find. `Policy` says what of it is shown."""
    return on_a_deep_stack(lambda: _lint(request, progress or (lambda *_: None)))


def _lint(request: Request, progress: Progress) -> Survey:
    survey = Survey()
    present = [path for path in request.roots if os.path.lexists(path) or path in request.overlay]
    for path in request.roots.keys() - present:
        survey.findings.append(
            rule("GL001").finding("unreadable", Span(str(path)), cause="no such file or folder")
        )
    for project, named in _by_project(request, present).items():
        part = _lint_project(project, named, request, progress)
        if request.is_program:
            return replace(part, findings=in_order(dict.fromkeys(part.findings)))
        survey.findings += part.findings
        survey.files += named
    survey.findings = in_order(dict.fromkeys(survey.findings))
    return survey


def _by_project(request: Request, paths: list[Path]) -> dict[Project, list[Path]]:
    """The named files, and those below named folders. A folder with settings is a project of its own."""
    projects: dict[Path, Project] = {}

    def project_of(path: Path) -> Project:
        settings = request.settings(path)
        if settings.root not in projects:
            projects[settings.root] = Project(settings, request.overlay)
        return projects[settings.root]

    if request.is_program:
        return {project_of(path): [] if request.cells else [path] for path in paths}
    named: dict[Project, dict[Path, None]] = {}
    for path in paths:
        outer = project_of(path)
        for file in outer.files_at(path):
            if (project := project_of(file)) is outer or file in project.file_set:
                named.setdefault(project, {})[file] = None
    return {project: [file for file in files if file.suffix != ".toml"] for project, files in named.items()}


def _lint_project(project: Project, named: list[Path], request: Request, progress: Progress) -> Survey:
    store = cache.Cache(_cache_folder(project, request))
    results = Results(project, named, store)
    if not request.is_program and (findings := results.recall()) is not None:
        return Survey(findings)
    from gradlint.lint.analysis import analyse

    survey = analyse(project, named, request, store, progress)
    if survey.is_repeatable and not (request.is_program or request.overlay):
        results.keep(survey.findings)
    return survey


def _cache_folder(project: Project, request: Request) -> Path | None:
    """A traced program uses the cache that is there, and makes none."""
    folder = cache.folder_of(project.settings)
    return None if folder and request.is_program and not os.path.isdir(folder) else folder
