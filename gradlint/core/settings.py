"""A project's settings. A file and the command line give them by the same keys; docs/settings.md has them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from gradlint.core import data, facts, own_facts, selection
from gradlint.core.finding import Severity, Span
from gradlint.core.text import suggestion

T = TypeVar("T")
FORMAT = 1
BASELINE = "gradlint-baseline.json"
EXCLUDED = ".*/ ._* __pycache__/ __pypackages__/ _build/ dist/ node_modules/ site-packages/ venv/"


@dataclass(frozen=True)
class Pattern:
    """A glob for a path below `base`, or for a name at any depth. A folder stands for all that it holds."""

    base: Path
    glob: str

    def matches(self, path: Path, is_folder: bool = False) -> bool:
        """Whether it names this very file or folder."""
        glob = self.glob.replace("\\", "/")
        if glob.endswith("/") and not is_folder:
            return False
        if "/" not in (glob := glob.rstrip("/")):
            return fnmatch(path.name, glob)
        whole = path.as_posix().removeprefix(f"{self.base.as_posix().rstrip('/')}/")
        glob = glob.removeprefix("./").removeprefix(f"{self.base.as_posix()}/").removeprefix("/")
        return fnmatch(whole, glob) or fnmatch(whole, glob.replace("**/", ""))

    def covers(self, path: Path) -> bool:
        folders = (each for each in path.parents if self.base in each.parents)
        return self.matches(path, os.path.isdir(path)) or any(self.matches(each, True) for each in folders)


@dataclass(frozen=True)
class Settings:
    root: Path
    codes: frozenset[str] = field(default_factory=selection.default)
    per_file_ignores: tuple[tuple[Pattern, tuple[str, ...]], ...] = ()
    exclude: tuple[Pattern, ...] | None = None
    extend_exclude: tuple[Pattern, ...] = ()
    respect_gitignore: bool = True
    force_exclude: bool = False
    min_severity: Severity = Severity.NOTE
    ignore_noqa: bool = False
    baseline: Path | bool = True  # True for the usual file, if there is one
    unsafe_fixes: bool = False
    zero_stage: tuple[tuple[Pattern, int | None], ...] = ()  # None is no DeepSpeed; the last match holds
    library_versions: tuple[tuple[str, str], ...] = ()
    facts: tuple[Path, ...] = ()
    cell_magics: tuple[str, ...] = ()
    cache: bool = True
    cache_dir: Path | None = None
    places: Mapping[str, Span] = field(default_factory=dict)  # of the keys that a file gives

    @property
    def excluded(self) -> tuple[Pattern, ...]:
        usual = tuple(Pattern(self.root, glob) for glob in EXCLUDED.split())
        return (usual if self.exclude is None else self.exclude) + self.extend_exclude

    def excludes(self, path: Path) -> bool:
        return path != self.root and any(pattern.covers(path) for pattern in self.excluded)

    def ignores(self, code: str, path: Path) -> bool:
        """A pattern that starts with `!` is for all other files."""
        return any(
            replace(pattern, glob=pattern.glob.removeprefix("!")).covers(path) != pattern.glob.startswith("!")
            for pattern, prefixes in self.per_file_ignores
            if code.startswith(prefixes)
        )

    def teach(self) -> None:
        """Make this project's own library facts the ones in force in this process."""
        facts.use([own_facts.read(path) for path in self.facts])

    def updated(self, table: Mapping[str, object], base: Path, file: Path | None = None) -> Settings:
        """With the keys of a file, or of the command line, laid over these. Paths start at `base`."""
        if file:
            data.require_format(file, table.get("format", FORMAT), FORMAT)
        readers, values = _readers(base), {}
        for key in (key for key in table if key != "format"):
            if key not in readers:
                raise data.BadFile(f"{file}: there is no setting `{key}`{suggestion(key, readers)}")
            try:
                values[key.replace("-", "_")] = readers[key](table[key])
            except ValueError as error:
                raise data.BadFile(f"{file}: `{key}`: {error}" if file else f"--{key}: {error}") from error
        codes = selection.default() & selection.codes_of([selection.INPUT])
        added = (*values.get("select", ()), *values.pop("extend_select", ()))
        codes = self.codes if values.pop("select", None) is None else codes
        codes = selection.changed(codes, added, values.pop("ignore", ()))
        for key in values.keys() & {"extend_exclude", "per_file_ignores", "library_versions", "facts"}:
            values[key] = getattr(self, key) + values[key]
        places = _places(file) if file else {key: at for key, at in self.places.items() if key not in table}
        return replace(self, codes=codes, places=places, **values)


def _places(file: Path) -> dict[str, Span]:
    return {
        key[0]: Span.of_line(str(file), None, row, line)
        for row, line in enumerate(file.read_text(encoding="utf-8-sig").split("\n"), 1)
        if (key := re.search("zero-stage|library-versions", line.partition("#")[0]))
    }


def _readers(base: Path) -> dict[str, Callable[[Any], Any]]:
    """For each key, what checks its value and gives it its form in `Settings`."""

    def pattern(glob: str) -> Pattern:
        return Pattern(base, glob)

    def path(name: str) -> Path:
        return Path(os.path.abspath(base / name.replace("\\", "/")))

    def stages(value: object) -> object:
        return _table(pattern, _stage)(value if isinstance(value, dict) else {"*": value})

    rules = _list(selection.prefix_of)
    return {
        "select": rules,
        "extend-select": rules,
        "ignore": rules,
        "per-file-ignores": _table(pattern, rules),
        "exclude": _list(pattern),
        "extend-exclude": _list(pattern),
        "respect-gitignore": _switch,
        "force-exclude": _switch,
        "min-severity": _severity,
        "ignore-noqa": _switch,
        "baseline": lambda value: value if isinstance(value, bool) else path(_text(value)),
        "unsafe-fixes": _switch,
        "zero-stage": stages,
        "library-versions": _table(_library, _version),
        "facts": _list(path),
        "cell-magics": _list(lambda name: name.lstrip("%")),
        "cache": _switch,
        "cache-dir": lambda value: path(_text(value)),
    }


def _text(value: object) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError(f"expected text in quotes, not {value!r}")
    return value


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"expected true or false, not {value!r}")
    return value


def _list(read: Callable[[str], T]) -> Callable[[object], tuple[T, ...]]:
    def each(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise ValueError(f"expected a list, such as [{value!r}]")
        return tuple(read(_text(item).strip()) for item in value)

    return each


def _table(key: Callable[[str], object], read: Callable[[Any], object]) -> Callable[[object], object]:
    def each(value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError(f"expected a table, not {value!r}")
        return tuple((key(name), read(item)) for name, item in value.items())

    return each


def _severity(value: object) -> Severity:
    known = [each.value for each in Severity]
    if value not in known:
        raise ValueError(f"{value!r} is not one of {', '.join(known)}{suggestion(str(value), known)}")
    return Severity(value)


def _stage(value: object) -> int | None:
    if str(value) not in ("0", "1", "2", "3", "none"):
        raise ValueError(f'expected 0, 1, 2, 3, or "none" for no DeepSpeed, not {value!r}')
    return None if value == "none" else int(str(value))


def _library(name: str) -> str:
    library, known = name.lower().replace("-", "_"), facts.packages()
    if library not in known:
        nearest = suggestion(library, known)
        raise ValueError(f"`{name}` is no library that gradlint knows{nearest}")
    return library


def _version(value: object) -> str:
    release = re.match(r"(?:==)?v?(\d{1,9}(?:\.\d{1,9})*)", _text(value).strip())
    if not release:
        raise ValueError(f'expected one release, such as "4.46", not {value!r}')
    return release[1]
