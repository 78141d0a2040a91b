"""A project that stays in memory while its files are edited, so that an edit costs only what rests on it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gradlint.analysis.driver.index import Index, Question
from gradlint.core.finding import Finding
from gradlint.core.settings import Settings
from gradlint.lint import analysis, cache, merging
from gradlint.lint.judging import Judging
from gradlint.lint.tasks import FunctionName, Outcome, Setting, Task
from gradlint.sources import documents, pins
from gradlint.sources.dependants import Dependants
from gradlint.sources.discovery import is_config, is_shell, walk
from gradlint.sources.disk import Disk
from gradlint.sources.documents import Chunk
from gradlint.sources.launch import Launches, bears_on_launches
from gradlint.sources.project import Project
from gradlint.sources.reading import Unreadable, refusal


class Checked(NamedTuple):
    findings: list[Finding] | None  # None until each file that bears on them has been judged once
    is_final: bool  # else some of those files were last judged before an edit


@dataclass
class Judged:
    outcome: Outcome
    grounds: set[Question]
    is_current: bool = True

    def points_at(self, filename: str) -> bool:
        return any(span.filename == filename for each in self.outcome.claims for span in each.finding.spans)

    def has_followed(self, function: FunctionName | None) -> bool:
        return any(name == function for visit in self.outcome.visits for name, _ in visit.functions)


class Session:
    """`overlay` and `lethal` are its owner's, who calls `changed` for each path that changes in them.

    `announce` is told each file that a parser is about to see.
    """

    def __init__(
        self,
        settings: Settings,
        overlay: Mapping[Path, bytes],
        lethal: dict[Path, str],
        announce: Callable[[Path | None], None],
    ) -> None:
        self._settings, self._overlay, self._lethal, self._announce = settings, overlay, lethal, announce
        self._cache = cache.MemoryCache(cache.folder_of(settings))
        self._judged: dict[tuple[Path, Path], Judged] = {}  # by a task's file and script
        self._chunks: dict[Path, list[Chunk] | Finding] = {}  # or why a file has none
        self._cells: dict[Path, list[Chunk]] = {}  # those that launch, write or install something
        self._stamps: dict[str, object] = {}  # as of the last `refresh`
        self._judging_file: Path | None = None
        self._start()

    def check(self, file: Path, seconds: float) -> Checked:
        """What `gradlint FILE` finds. Its own tasks are done at once, and others for about this long."""
        self._settings.teach()
        scripts, problems = self._scripts(file)
        deadline = time.monotonic() + seconds

        def judged(tasks: list[Task]) -> list[Judged]:
            every = (self._latest(task, file, time.monotonic() < deadline) for task in tasks)
            return [each for each in every if each]

        if len(found := judged(scripts)) < len(scripts):
            return Checked(None, is_final=False)
        imported = list(analysis.imported(scripts, [each.outcome for each in found], is_program=False))
        found += judged(imported)
        if len(found) < len(scripts) + len(imported):
            return Checked(None, is_final=False)
        merged = merging.findings([each.outcome for each in found])
        every = dict.fromkeys([*merged, *problems, *self._launches.notes.values()])
        return Checked(
            analysis.asked_for(every, [file], self._project), all(each.is_current for each in found)
        )

    def runs_of(self, file: Path, function: FunctionName | None) -> Iterator[tuple[Task, Index]]:
        """The file's own task, and then those of other files that have followed a call into the function."""
        self._settings.teach()
        for task in sorted(self._scripts(file)[0], key=lambda task: not self._is_own(task, file)):
            judged = self._judged.get((task.file, task.script))
            if self._is_own(task, file) or (judged and judged.has_followed(function)):
                yield task, self._judging.index_for(replace(task, lethal=self._lethal))

    def changed(self, path: Path) -> None:
        disk = self._project.disk
        if path not in self._overlay and self._cells.pop(path, []):
            self._read_launches()
        is_listed = path in self._overlay or path in self._project.file_set  # else it was only open
        if (path in self._chunks and not is_listed) or disk.has_outlived("kind", path):
            self._start()
        elif not disk.has_outlived("content", path):
            return
        elif is_shell(path) or is_config(path) or any(map(path.match, pins.FILES)):
            self._start()
        else:
            self._chunks.pop(path, None)
            self._dependants.forget(path)
            stale = self._judging.forget(path)
            for judged in self._judged.values():
                judged.is_current = judged.is_current and stale.isdisjoint(judged.grounds)

    def refresh(self) -> None:
        """Catch up with what has changed on disk. Only what has a new stamp is read again."""
        project, walked = self._project, set(map(str, self._project.walked))
        stamps = {path: _stamp(path) for path in walked.union(path for _, path in project.disk.answers)}
        touched = {path for path, _ in stamps.items() - self._stamps.items()}
        self._stamps = stamps
        is_same = Disk(self._overlay).still_gives(project.disk.answers_about(touched))
        if is_same and touched & walked:
            is_same = [*walk(project.root, self._settings, project.walked.add)] == project.files
        if project.disk.has_changed or not is_same:
            self._start()

    def _start(self) -> None:
        """From nothing but the cache."""
        self._project = Project(self._settings, self._overlay)
        self._dependants = Dependants(self._project)
        self._stamps, self._chunks, self._cells = {}, {}, {}
        self._read_launches()

    def _read_launches(self) -> None:
        self._project.forget_written()
        self._launches = Launches(self._project)
        for path, cells in sorted(self._cells.items()):
            self._launches.read_chunks(path, documents.with_appends_joined(cells))
        self._judging = Judging(Setting(self._launches, self._cache, is_program=False), self._reading)
        for judged in self._judged.values():
            judged.is_current = False

    def _scripts(self, file: Path) -> tuple[list[Task], list[Finding]]:
        """The tasks that bear on the file's findings, and a finding for each file that cannot be read."""
        files = analysis.bearing_on([file], self._launches, self._dependants)
        have_new_launches = [self._read(each) for each in files if each not in self._chunks]
        if any(have_new_launches):
            self._read_launches()
        written = self._project.written
        read = {each: self._chunks[each] for each in files}
        read |= {each: [written.chunks[each]] for each in written.scripts_of(files)}
        texts = {path: chunks for path, chunks in read.items() if isinstance(chunks, list)}
        tasks = [analysis.script_task(self._launches, path, chunks) for path, chunks in texts.items()]
        return tasks, [each for each in read.values() if isinstance(each, Finding)]

    def _read(self, path: Path) -> bool:
        """Says whether what it launches, writes or installs has changed."""
        before, chunks = self._cells.pop(path, []), []
        try:
            chunks = documents.chunks(path, self._project.disk.read(path), self._settings.cell_magics)
            self._chunks[path] = chunks
        except Unreadable as cause:
            self._chunks[path] = refusal(path, cause)
        if cells := list(filter(bears_on_launches, chunks)):
            self._cells[path] = cells
        return cells != before

    def _reading(self, path: Path | None) -> None:
        self._announce(path or self._judging_file)

    def _is_own(self, task: Task, file: Path) -> bool:
        return self._project.written.home(task.file) == file

    def _latest(self, task: Task, file: Path, has_time: bool) -> Judged | None:
        """An outdated outcome can stand in for a while, unless it has places in the file."""
        judged = self._judged.get((task.file, task.script))
        if judged and judged.is_current:
            return judged
        if has_time or self._is_own(task, file) or (judged and judged.points_at(str(file))):
            self._judging_file = task.file
            self._reading(None)
            outcome = self._judging.perform(replace(task, lethal=self._lethal))
            judged = self._judged[task.file, task.script] = Judged(outcome, self._judging.grounds)
        return judged


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
