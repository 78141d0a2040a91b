"""Finding the files below a folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from gradlint.core.settings import Settings

CODE_SUFFIXES = (".py", ".ipynb")
SHELL_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
CONFIG_SUFFIXES = (".json", ".yaml", ".yml")
SETTINGS_NAMES = (".gradlint.toml", "gradlint.toml", "pyproject.toml")  # the first wins
ENVIRONMENT_MARKS = frozenset({"pyvenv.cfg", "conda-meta"})
# For each .gitignore, outermost first: its folder, and whether it ignores a path from there, if it says.
GitRules = tuple[tuple[Path, Callable[[str], bool | None]], ...]


def is_code(path: Path) -> bool:
    return path.suffix.lower() in CODE_SUFFIXES


def is_shell(path: Path) -> bool:
    return path.suffix.lower() in SHELL_SUFFIXES or path.name == "Makefile"


def is_config(path: Path) -> bool:
    return path.suffix.lower() in CONFIG_SUFFIXES


def git_root(folder: Path) -> Path | None:
    return next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), None)


def walk(folder: Path, settings: Settings, note: Callable[[Path], None] = lambda _: None) -> Iterator[Path]:
    """The files below a folder that gradlint reads, less environments and what is excluded or ignored.

    `note` is told of each folder and .gitignore that it looks into.
    """
    excluded = settings.excluded

    def below(folder: Path, rules: GitRules, is_top: bool = False) -> Iterator[Path]:
        note(folder)
        try:
            entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(folder)}
        except OSError:
            return
        if not is_top and not ENVIRONMENT_MARKS.isdisjoint(entries):
            return
        if settings.respect_gitignore and ".gitignore" in entries:
            note(folder / ".gitignore")
            rules += _git_rules(folder, ".gitignore")
        for name, is_folder in sorted(entries.items()):
            path = folder / name
            if not (name != ".git" if is_folder else _is_read(path)):
                continue
            if not (_is_ignored(path, is_folder, rules) or any(p.matches(path, is_folder) for p in excluded)):
                yield from below(path, rules) if is_folder else [path]

    return below(folder, _inherited_rules(folder) if settings.respect_gitignore else (), is_top=True)


def _is_read(path: Path) -> bool:
    return is_code(path) or is_shell(path) or is_config(path) or path.name in SETTINGS_NAMES


def _inherited_rules(folder: Path) -> GitRules:
    """A folder that is itself ignored has been named on purpose, and inherits none."""
    top = git_root(folder)
    if top is None:
        return ()
    rules = _git_rules(top, ".git/info/exclude")
    for inner in [each for each in (*reversed(folder.parents), folder) if top in each.parents]:
        rules += _git_rules(inner.parent, ".gitignore")
        if _is_ignored(inner, True, rules):
            return ()
    return rules


def _git_rules(folder: Path, name: str) -> GitRules:
    if not (os.path.isfile(folder / name) and os.access(folder / name, os.R_OK)):
        return ()
    text = (folder / name).read_text(encoding="utf-8-sig", errors="replace")
    lines = [line for line in text.splitlines() if line.strip()[:1] not in ("", "#")]
    if not lines:
        return ()
    from pathspec import GitIgnoreSpec

    def is_valid(line: str) -> bool:
        try:
            return bool(GitIgnoreSpec.from_lines([line]))
        except (ValueError, re.error):  # git passes such a line by
            return False

    spec = GitIgnoreSpec.from_lines(filter(is_valid, lines))
    return ((folder, lambda path: spec.check_file(path).include),)


def _is_ignored(path: Path, is_folder: bool, rules: GitRules) -> bool:
    for base, ignores in reversed(rules):
        answer = ignores("/".join(path.parts[len(base.parts) :]) + "/" * is_folder)
        if answer is not None:
            return answer
    return False
