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
BINDING = re.compile(r"(?:def|class)[ \t]+(\w+)|^[ \t]*([\w, ]+)(?::.*)?=(?!=)", re.MULTILINE)
BUILDS_BY_NAME = re.compile("hydra|LightningCLI")  # such code reaches classes and files that it never names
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

    @property
    def module(self) -> Module:
        return self.path.parent.parts if self.is_package else self.path.with_suffix("").parts

    def imports(self) -> Iterator[ImportEdge]:
        for dots, source, listed in IMPORT_FROM.findall(self.text):
            if dots or not facts.is_library(source):
                module = (*(self.path.parts[: -len(dots)] if dots else ()), *filter(None, source.split(".")))
                names = frozenset(re.findall(r"\w+|\*", listed)) - {"as"}
                yield ImportEdge(self, module, names)
                yield from (ImportEdge(self, (*module, name)) for name in names)  # it may be a submodule
        for name in re.findall(r"[\w.]+", " ".join(IMPORT.findall(IMPORT_FROM.sub("", self.text)))):
            parts = () if facts.is_library(name) else tuple(name.split("."))
            yield from (ImportEdge(self, parts[: n + 1]) for n in range(len(parts)))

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


def dependants(project: Project, files: Iterable[Path]) -> set[Path]:
    """Code that may import these files, however indirectly, or that may read or build them by a setting.

    The answer errs on the side of too many. But a package may import everything, so it passes on only the
    names that it has from these files and their dependants, or may have made of those.
    """
    found = set(files)
    others = [path for path in project.files if is_code(path) and path not in found]
    if not others:
        return set(filter(is_code, found))
    texts: list[FileText] = []
    for path in [*filter(is_code, found), *others]:
        with suppress(Unreadable):
            texts.append(FileText(path, project.disk.read(path).decode(errors="replace")))
    configs = [path.name for path in found if is_config(path)]
    found |= {each.path for each in texts if any(name in each.text for name in configs)}
    has_settings = any(path.suffix in YAML for path in found)
    imports: dict[Module, list[ImportEdge]] = {}
    for each in (each for text in texts for each in text.imports()):
        imports.setdefault(each.module, []).append(each)

    passed = {each: {each.module[-1]} for each in texts if each.path in found}
    pending = dict.fromkeys(passed)
    while pending:
        del pending[source := next(iter(pending))]
        is_whole = source.path in found or not source.is_package
        module = source.module if source.path.suffix == ".py" else ()
        for each in (each for start in range(len(module)) for each in imports.get(module[start:], ())):
            importer, taken = each.importer, each.taken(source, passed[source], is_whole)
            if taken and importer.is_package and not importer.uses.isdisjoint(taken - importer.bindings):
                taken = taken | importer.bindings
            if not taken <= passed.get(importer, set()):
                passed[importer] = passed.get(importer, set()) | taken
                pending[importer] = None
    builders = {each.path for each in texts if BUILDS_BY_NAME.search(each.text)} - found
    if builders and (has_settings or _is_named_in_settings(project, {each.module[-1] for each in passed})):
        found |= builders
    return set(filter(is_code, found | {each.path for each in passed}))


def _is_named_in_settings(project: Project, modules: set[str]) -> bool:
    """As in `_target_: nets.Plain`, in a configuration or on a launch's command line."""
    for path in project.files:
        if path.suffix in YAML or is_shell(path):
            with suppress(Unreadable):
                text = project.disk.read(path).decode(errors="replace")
                if not modules.isdisjoint(re.findall(r"(\w+)\.(?=\w)", text)):
                    return True
    return False
