"""What a worker is asked to do, and what it answers. Each task is a pure function of the project's text.

So neither the order of the files nor the number of workers can change a finding. A task learns of other files
only through analysis/driver/index.py, and its outcome is cached while the index gives the same answers. An
edit therefore costs only the tasks that used the edited statement, or a summary that has changed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gradlint.core.finding import Finding, Span
from gradlint.lint.cache import Cache
from gradlint.sources.documents import Chunk
from gradlint.sources.launch import Launches, Zero

FunctionName = tuple[str, str]  # its file, and its name there


@dataclass(eq=False)
class Setting:
    """What all the tasks of one run share."""

    launches: Launches
    cache: Cache
    is_program: bool  # it is about to be traced


@dataclass(frozen=True)
class Task:
    """Judge one file."""

    file: Path
    script: Path  # the file itself, or one that imports it
    launches: tuple[Zero | None, ...]  # the script's
    chunks: list[Chunk] | None = field(default=None, repr=False)  # where they are at hand
    lethal: dict[Path, str] = field(default_factory=dict)  # files that a worker has died on, and how


class Claim(NamedTuple):
    finding: Finding
    alone_in: FunctionName | None = None  # the function that gave it, with no caller in sight
    lies_in: FunctionName | None = None  # the function that has its line
    yields_to: int | None = None  # a caller that follows both decides: always, or if it sees such an action
    needs_no_launch: bool = False  # see `Fault`
    is_untaken: bool = False  # it is only `possible` because no launch leads to it


class Visit(NamedTuple):
    """A unit has followed some functions to their end."""

    unit: FunctionName | None  # None for a top level
    functions: Sequence[tuple[FunctionName, int]]  # each with the actions that count for it


@dataclass
class Outcome:
    claims: list[Claim] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    imports: list[Path] = field(default_factory=list)  # to be judged under the script's launches too
    has_failed: bool = False
    disk_answers: dict[tuple[str, str], str] = field(default_factory=dict)
    # For a program, as in `Survey`:
    freezes: list[Span] = field(default_factory=list)
    training_cells: list[int] = field(default_factory=list)
    driving_cells: dict[Span, int] = field(default_factory=dict)
