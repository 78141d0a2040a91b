"""The files through which a finding in some other file may come about, told from their text alone."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gradlint.core import facts
from gradlint.sources.discovery import is_code, is_config, is_shell
from gradlint.sources.project import Project
from gradlint.sources.reading import Unreadable

# Each pattern begins with plain text, which is quick to search for.
NAMES = r"import(\s*\((?:[^)#]|#.*)*\)|[ \t]*\*|[ \t](?:[\w., \t]|\\\r?\n)+)"
IMPORT = re.compile(NAMES)
IMPORT_FROM = re.compile(r"from[ \t]*(\.*)[ \t]*([\w.]*)[\s\\]+" + NAMES)
IMPORT_BY_NAME = re.compile(r"""import_module\(\s*f?["']([\w.]+)\.[\w{%]*[{%"']""")  # the package alone
BINDING = re.compile(r"(?:def|class)[ \t]+(\w+)|^[ \t]*([\w, ]+)(?::.*)?=(?!=)", re.MULTILINE)
BUILDS_BY_NAME = ("hydra", "LightningCLI", "import_module")  # these reach files that they never name
ANY_MODULE = "*"
YAML = (".yaml", ".yml")
DEFINITIONS = ("def ", "async def ", "class ")
Module = tuple[str, ...]  # the parts of its path, or the last ones


@dataclass(eq=False)
class FileText:
    path: Path
    text: str

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @cached_property
    def module(self) -> Module:
        return self.path.parent.parts if self.is_package else self.path.with_suffix("").parts

    @cached_property
    def imports(self) -> list[ImportEdge]:
        return list(self._edges())

    def _edges(self) -> Iterator[ImportEdge]:
        for dots, source, listed in IMPORT_FROM.findall(self.text):
            if dots or not facts.is_library(source):
                module = (*(self.path.parts[: -len(dots)] if dots else ()), *filter(None, source.split(".")))
                names = frozenset(re.findall(r"\w+|\*", listed)) - {"as"}
                yield ImportEdge(self, module, names)
                yield from (ImportEdge(self, (*module, name)) for name in names)  # it may be a submodule
        for name in re.findall(r"[\w.]+", " ".join(IMPORT.findall(IMPORT_FROM.sub("", self.text)))):
            parts = () if facts.is_library(name) else tuple(name.split("."))
            yield from (ImportEdge(self, parts[: n + 1]) for n in range(len(parts)))
        for package in IMPORT_BY_NAME.findall(self.text):
            yield ImportEdge(self, (*package.split("."), ANY_MODULE))

    @cached_property
    def bindings(self) -> set[str]:
        """The names that are defined or assigned outside functions and classes."""
        rows, is_inside = [], False
        for row in self.text.splitlines():
            if not (is_inside and row[:1] in " \t#)"):
                rows.append(row)
                is_inside = row.startswith(DEFINITIONS)
        return set(re.findall(r"\w+", " ".join(map("".join, BINDING.findall("\n".join(rows))))))

    @cached_property
    def uses(self) -> set[str]:
        """The names with which it does more than to import or list them."""
        return set(re.findall(r"\w+", re.sub(r"""#.*|["']\w+["']""", "", IMPORT_FROM.sub("", self.text))))


class ImportEdge(NamedTuple):
    importer: FileText
    module: Module
    names: frozenset[str] = frozenset()  # what it takes and what it calls that; none for the module itself

    def taken(self, source: FileText, passed: set[str], is_whole: bool) -> set[str]:
        """The importer's names for what it may take of the passed ones, or of all that the source has."""
        if "*" in self.names:
            return passed | source.bindings if is_whole else passed
        is_wanted = is_whole or not passed.isdisjoint(self.names or self.importer.uses)
        return set(self.names or self.module[-1:]) if is_wanted else set()


class Dependants:
    """Code that may import some files, however indirectly, or that may read or build them by a setting.

    The answer errs on the side of too many. But a package may import everything, so it passes on only the
    names that it has from these files and their dependants, or may have made of those.
    """

    def __init__(self, project: Project) -> None:
        self._project = project
        self._code = set(filter(is_code, project.files))
        self._unread = set(self._code)
        self._texts: dict[Path, FileText] = {}
        self._imports: dict[Module, dict[FileText, list[ImportEdge]]] = {}
        self._builders: set[Path] = set()

    def forget(self, path: Path) -> None:
        """Its text has changed."""
        if text := self._texts.pop(path, None):
            for each in text.imports:
                self._imports[each.module].pop(text, None)
            self._builders.discard(path)
        self._unread |= self._code & {path}

    def of(self, files: Iterable[Path]) -> set[Path]:
        found = set(files)
        self._unread |= (outside := set(filter(is_code, found - self._code)))
        self._code |= outside
        if self._code <= found:
            return set(filter(is_code, found))
        while self._unread:
            self._read(self._unread.pop())
        has_settings = any(path.suffix in YAML for path in found)
        for name in [path.name for path in found if is_config(path)]:
            found |= {path for path, each in self._texts.items() if name in each.text}

        passed = {each: {each.module[-1]} for each in map(self._texts.get, found) if each}
        pending = dict.fromkeys(passed)
        while pending:
            del pending[source := next(iter(pending))]
            is_whole = source.path in found or not source.is_package
            for each in self._edges_to(source):
                importer, taken = each.importer, each.taken(source, passed[source], is_whole)
                if taken and importer.is_package and not importer.uses.isdisjoint(taken - importer.bindings):
                    taken = taken | importer.bindings
                if not taken <= passed.get(importer, set()):
                    passed[importer] = passed.get(importer, set()) | taken
                    pending[importer] = None
        builders, modules = self._builders - found, {each.module[-1] for each in passed}
        if builders and (has_settings or not modules.isdisjoint(self._named_in_settings)):
            found |= builders
        return set(filter(is_code, found | {each.path for each in passed}))

    def _read(self, path: Path) -> None:
        with suppress(Unreadable):
            text = self._texts[path] = FileText(path, self._project.disk.read(path).decode(errors="replace"))
            for each in text.imports:
                self._imports.setdefault(each.module, {}).setdefault(text, []).append(each)
            if any(word in text.text for word in BUILDS_BY_NAME):
                self._builders.add(path)

    def _edges_to(self, source: FileText) -> Iterator[ImportEdge]:
        module = source.module if source.path.suffix == ".py" else ()
        for start in range(len(module)):
            for name in (module[start:], (*module[start:-1], ANY_MODULE)):
                for edges in self._imports.get(name, {}).values():
                    yield from edges

    @cached_property
    def _named_in_settings(self) -> set[str]:
        """As in `_target_: nets.Plain`, in a configuration or on a launch's command line."""
        found: set[str] = set()
        for path in self._project.files:
            if path.suffix in YAML or is_shell(path):
                with suppress(Unreadable):
                    text = self._project.disk.read(path).decode(errors="replace")
                    found.update(re.findall(r"(\w+)\.(?=\w)", text))
        return found
