"""Paths as a CI service knows them: from the root of its checkout."""

from __future__ import annotations

import os
from pathlib import Path

from gradlint.core.finding import Span
from gradlint.report import words


def root() -> Path:
    return Path(os.path.abspath(os.environ.get("GITHUB_WORKSPACE") or os.curdir))


def path(filename: str) -> Path:
    """Relative to the root if the file is under it, and otherwise absolute."""
    for spelled in (os.path.abspath, os.path.realpath):
        file, base = Path(spelled(filename)), spelled(root())
        if file.is_relative_to(base):
            return file.relative_to(base)
    return Path(os.path.abspath(filename))


def place(span: Span) -> str:
    return f"{path(span.filename).as_posix()}:{words.position(span)}"
