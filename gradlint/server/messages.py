"""What the server's two processes say to each other."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from gradlint.core.finding import Span

SYNTAX = ("GL002", "GL003")


class Call(NamedTuple):
    """Of a method of `Linter`."""

    method: str
    arguments: tuple[object, ...]
    file: Path | None  # that it is about
    changes: dict[Path, bytes | None]  # of the open files; None for one that was closed
    lethal: dict[Path, str]  # files that an earlier process has died on, and how


class Failure(Exception):
    """A call has no answer. The message gives the cause."""


class Remark(NamedTuple):
    """One thing that is known of a value."""

    says: str  # names are in backticks
    place: Span | None = None  # follows the words, after "at"
    is_sure: bool = True  # it holds on every path
