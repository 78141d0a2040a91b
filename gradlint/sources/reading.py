"""A file's bytes, or the reason why it has none that are worth reading."""

from __future__ import annotations

import stat
from pathlib import Path

from gradlint.core.catalog import rule
from gradlint.core.finding import Finding, Severity, Span
from gradlint.sources.discovery import is_config, is_shell

MB = 1_000_000
MOST_CODE = 5 * MB
MOST_NOTEBOOK = 200 * MB
MOST_LAUNCH = 1 * MB
LFS_POINTER = b"version https://git-lfs.github.com/spec/"


class Unreadable(Exception):
    """A file that cannot be read at all. The message gives the cause."""


class PlaceholderFile(Unreadable):
    """A file that only holds the place of one, which is nobody's mistake."""


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def read_bytes(path: Path) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a FIFO would wait for ever
            raise Unreadable("it is not a regular file")
        _check_size(path, status.st_size)
        return path.read_bytes()
    except OSError as error:
        is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
        cause = "it is a link to a file that does not exist" if is_dangling else error.strerror
        raise Unreadable(cause or str(error)) from error


def check(path: Path, data: bytes) -> None:
    """Refuse bytes that are too many, or that are not the file's real content."""
    _check_size(path, len(data))
    if data.startswith(LFS_POINTER):
        raise PlaceholderFile("it is a Git LFS pointer, and `git lfs pull` fetches its content")


def with_newlines(text: str) -> str:
    """Rows end at LF, CRLF or CR, and unlike with `str.splitlines` at nothing else."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _check_size(path: Path, size: int) -> None:
    if is_notebook(path):
        most, kind = MOST_NOTEBOOK, "a notebook"
    elif is_shell(path) or is_config(path):
        most, kind = MOST_LAUNCH, "a launch script or a configuration"
    else:
        most, kind = MOST_CODE, "a script"
    if size > most:
        raise Unreadable(f"it has {size:,} bytes, and the limit for {kind} is {most // MB} MB")


def refusal(path: Path, cause: Unreadable) -> Finding:
    if isinstance(cause, PlaceholderFile):
        return rule("GL001").finding("placeholder", Span(str(path)), Severity.NOTE, cause=cause)
    return rule("GL001").finding("unreadable", Span(str(path)), cause=cause)
