"""One project's findings: which files are judged, under which launches, and what of it is asked for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from gradlint.core.finding import KERNEL, Finding
from gradlint.core.survey import Progress, Survey
from gradlint.lint import merging
from gradlint.lint.cache import Cache
from gradlint.lint.request import Request
from gradlint.lint.tasks import Outcome, Setting, Task
from gradlint.lint.workers import workers
from gradlint.sources import documents
from gradlint.sources.dependants import Dependants
from gradlint.sources.discovery import is_code, is_config, is_shell
from gradlint.sources.documents import Chunk
from gradlint.sources.launch import Launches, kind_of
from gradlint.sources.project import Project
from gradlint.sources.reading import Unreadable, refusal


def analyse(
    project: Project, named: list[Path], request: Request, cache: Cache, progress: Progress
) -> Survey:
    pool = workers(request.jobs)
    pool.prepare(len(named))
    project.settings.teach()
    launches = Launches(project)
    launches.pins.reads_installed = request.is_program
    texts, problems = _read(launches, _files(launches, named, request), request, progress)
    scripts = [script_task(launches, file, chunks) for file, chunks in texts.items()]

    setting = Setting(launches, cache, request.is_program)
    outcomes = pool.perform(setting, scripts, progress)
    outcomes += pool.perform(setting, list(imported(scripts, outcomes, request.is_program)), progress)

    found = [*merging.findings(outcomes), *problems, *launches.notes.values()]
    survey = Survey(found if request.is_program else asked_for(found, named, project), named)
    for outcome in outcomes:
        project.disk.take_over(outcome.disk_answers)
        survey.freezes += outcome.freezes
        survey.training_cells += outcome.training_cells
        survey.driving_cells |= outcome.driving_cells
    survey.is_repeatable = not (project.disk.has_changed or any(each.has_failed for each in outcomes))
    return survey


def asked_for(findings: Iterable[Finding], named: list[Path], project: Project) -> list[Finding]:
    """Those whose cause, or one of whose related places, is in a named file."""
    shown = {str(file) for file in named}

    def is_asked_for(finding: Finding) -> bool:
        if finding.span.filename in shown:
            return True
        is_related = any(span.filename in shown for span in finding.spans)
        return is_related and not project.settings.excludes(Path(finding.span.filename))

    return list(filter(is_asked_for, findings))


def script_task(launches: Launches, file: Path, chunks: list[Chunk]) -> Task:
    return Task(file, file, tuple(launches.of_script(file)), chunks)


def bearing_on(named: list[Path], launches: Launches, dependants: Dependants) -> list[Path]:
    """The files to judge, for the findings of the named ones."""
    scripts = [file for file in named if is_code(file) or not (is_shell(file) or is_config(file))]
    launched = {script for file in named for script in launches.by_file.get(file, ())}
    return sorted({*scripts, *launched, *dependants.of(named)})


def _files(launches: Launches, named: list[Path], request: Request) -> list[Path]:
    if request.cells:
        return [Path.cwd() / KERNEL]
    if request.command is not None:
        for script in named:
            launches.run_as(script, request.command)
        return named
    return bearing_on(named, launches, Dependants(launches.project))


def _read(
    launches: Launches, files: list[Path], request: Request, progress: Progress
) -> tuple[dict[Path, list[Chunk]], list[Finding]]:
    """All are read before any is judged, since a notebook may launch or write scripts."""
    project, magics = launches.project, launches.project.settings.cell_magics
    texts: dict[Path, list[Chunk]] = {}
    problems = []
    for number, file in enumerate(files):
        progress("reading", number, len(files))
        try:
            if request.cells:
                texts[file] = [
                    documents.cell(KERNEL, *numbered, magics) for numbered in request.cells.items()
                ]
            else:
                texts[file] = documents.chunks(file, project.disk.read(file), magics)
            launches.read_chunks(file, documents.with_appends_joined(texts[file]))
        except Unreadable as cause:
            problems.append(refusal(file, cause))
    written = project.written
    return texts | {file: [written.chunks[file]] for file in written.scripts_of(files)}, problems


def imported(scripts: list[Task], outcomes: list[Outcome], is_program: bool) -> Iterator[Task]:
    """What a script imports runs under that script's launches. Scripts that are alike in this count once."""
    own = {task.file: task for task in scripts}
    seen = set()
    for script, outcome in zip(scripts, outcomes, strict=True):
        kinds = frozenset(map(kind_of, script.launches))
        for file in outcome.imports:
            is_due = is_program or (file in own and own[file].launches != script.launches)
            if is_due and (key := (file, kinds, script.file.parent)) not in seen:
                seen.add(key)
                yield Task(file, script.file, script.launches)
