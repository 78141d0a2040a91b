"""Finding a project's root, and the files below it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

CODE_SUFFIXES = (".py", ".ipynb")
SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
SKIPPED_FOLDERS = frozenset(
    {"__pycache__", "__pypackages__", "_build", "dist", "node_modules", "site-packages", "venv"}
)


def is_code(path: Path) -> bool:
    return path.suffix.lower() in CODE_SUFFIXES


def is_shell(path: Path) -> bool:
    return path.suffix.lower() in SHELL_SUFFIXES or path.name == "Makefile"


def is_config(path: Path) -> bool:
    return path.suffix.lower() in CONFIG_SUFFIXES


def root_of(path: Path) -> Path:
    """The nearest git root, else the nearest folder with a pyproject.toml, else the path's own folder."""
    folder = path if path.is_dir() else path.parent
    upwards = [folder, *folder.parents]
    marked = (
        above for marker in (".git", "pyproject.toml") for above in upwards if (above / marker).exists()
    )
    return next(marked, folder)


def walk(folder: Path, ignored: tuple[tuple[Path, GitIgnoreSpec], ...] = ()) -> Iterator[Path]:
    """The files below a folder, less hidden folders, environments and what its .gitignore files name."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        if (rules := folder / ".gitignore").is_file():
            lines = rules.read_text(encoding="utf-8-sig", errors="replace").splitlines()
            ignored = (*ignored, (folder, GitIgnoreSpec.from_lines(lines)))
    except OSError:
        return
    for entry in entries:
        path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
        if not (is_folder or is_code(path) or is_shell(path) or is_config(path)):
            continue
        ending = "/" if is_folder else ""
        if any(spec.match_file(path.relative_to(base).as_posix() + ending) for base, spec in ignored):
            continue
        if not is_folder:
            yield path
        elif not (entry.name[0] == "." or entry.name in SKIPPED_FOLDERS or (path / "pyvenv.cfg").exists()):
            yield from walk(path, ignored)
