"""Each function's summary: what its own code mentions, joined with the summaries of all that it may call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path as File

from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.driver.source import SourceFile
from gradlint.analysis.libraries import signs
from gradlint.core import facts
from gradlint.syntax.outline import DISCARDED, Imported, Mentions

Name = tuple[
    SourceFile, str
]  # "f", "C", "C.m", a variable; "" for the top level; "C.a=" for what `self.a` holds
Target = Name | str  # or a library's qualified name
# To use what an attribute holds is not to build it, nor to start its training.
THROUGH_AN_ATTRIBUTE = ~(Does.BUILD | Does.FIT)


class Summaries:
    def __init__(
        self,
        source: Callable[[File], SourceFile],
        find: Callable[[str, int, File], File | None],
    ) -> None:
        self._source, self._find = source, find
        self._solved: dict[Name, Does] = {}
        self._read: dict[Name, tuple[Does, list[Name]]] = {}
        self._targets: dict[tuple[SourceFile, str], list[Target]] = {}

    def own(self, name: Name) -> Does:
        """Without what it calls."""
        return self._direct(name)[0]

    def of(self, name: Name) -> Does:
        if name not in self._solved:
            self._solve(name)
        return self._solved[name]

    def _solve(self, start: Name) -> None:
        """From callees to callers, until nothing changes. So recursion needs no care."""
        callers: dict[Name, list[Name]] = {start: []}
        reached = [start]
        for name in reached:
            if name not in self._solved:
                for callee in self._direct(name)[1]:
                    if callee not in callers:
                        reached.append(callee)
                    callers.setdefault(callee, []).append(name)
        found = {name: self._solved[name] if name in self._solved else self.own(name) for name in reached}
        while reached:
            name = reached.pop()
            passed = found[name] & THROUGH_AN_ATTRIBUTE if name[1].endswith("=") else found[name]
            for caller in callers[name]:
                if passed not in found[caller]:
                    found[caller] |= passed
                    reached.append(caller)
        self._solved |= found

    def _direct(self, name: Name) -> tuple[Does, list[Name]]:
        if name not in self._read:
            self._read[name] = self._scan(*name)
        return self._read[name]

    def _scan(self, source: SourceFile, name: str) -> tuple[Does, list[Name]]:
        if name:
            code = [each for each in source.binders.get(name, ()) if name in each.statement.binds]
        else:
            code = [each for each in source.pieces if not source.can_wait(each)]
        if any(each.statement.kind == "whole" for each in code):
            return ANYTHING, []
        every: list[Mentions] = [each.statement.mentions for each in code]
        every += [each.mentions for each in source.functions.get(name, ())]
        every += [source.attributes[name[:-1]]] if name.endswith("=") else []
        methods = (each.name for piece in code for each in piece.statement.functions if "." in each.name)
        callees: list[Name] = [(source, method) for method in methods] if name else []
        signs_found = [signs.of_words([name.rpartition(".")[2]]) & Does.FORWARD]
        for mentions in every:
            signs_found += (signs.of_words(mentions.words), signs.of_texts(mentions.texts))
            for dotted in mentions.names:
                for target in self._resolve(source, dotted.removesuffix(DISCARDED)):
                    if not isinstance(target, str):
                        callees.append(target)
                    else:
                        signs_found.append(signs.of_name(target, dotted.endswith(DISCARDED)))
            if mentions.members:
                lineage = self._lineage((source, name.rpartition(".")[0]))
                callees += [each for member in mentions.members for each in _members(lineage, member)]
        return signs.union(signs_found), list(dict.fromkeys(callees))

    def _lineage(self, cls: Name) -> list[Name]:
        """The class, and its ancestors in the project."""
        found = [cls]
        for source, name in found:
            for base in source.classes.get(name, ()):
                found += [
                    each
                    for each in self._resolve(source, base)
                    if not isinstance(each, str) and each not in found
                ]
        return found

    def _resolve(self, source: SourceFile, dotted: str) -> list[Target]:
        """What a name may stand for in a file."""
        if (source, dotted) not in self._targets:
            self._targets[source, dotted] = list(self._sought(source, dotted.split("."), set())) or _unbound(
                dotted
            )
        return self._targets[source, dotted]

    def _sought(self, source: SourceFile, parts: list[str], seen: set[Name]) -> Iterator[Target]:
        head, *rest = parts
        if (source, head) in seen:
            return
        seen.add((source, head))
        if head in source.binders and not source.imported(head):
            yield source, head
        for imported in source.imports.get(head, ()):
            yield from self._imported(source, imported, rest, seen)
        if head not in source.binders and head not in source.imports:
            for module, level, _ in source.imports.get("*", ()):
                yield from self._imported(source, (module, level, head), rest, seen)

    def _imported(
        self, importer: SourceFile, imported: Imported, rest: list[str], seen: set[Name]
    ) -> Iterator[Target]:
        module, level, name = imported
        parts = [name, *rest] if name else rest
        file = self._find(module, level, importer.path) if level or not facts.is_library(module) else None
        if file is None and not level:
            yield ".".join([module, *parts])
        while file and parts:
            source = self._source(file)
            if found := list(self._sought(source, parts, seen)):
                yield from found
                if parts[0] in source.binders:
                    return
            file = self._find(parts[0], 1, source.path) if source.path.name == "__init__.py" else None
            parts = parts[1:]


def _members(lineage: list[Name], member: str) -> Iterator[Name]:
    for source, cls in lineage:
        if (name := f"{cls}.{member}") in source.functions:
            yield source, name
        if name in source.attributes:
            yield source, f"{name}="


def _unbound(dotted: str) -> list[Target]:
    """A builtin, or a library's name in a fragment that leaves out its imports."""
    head, dot, rest = dotted.partition(".")
    return [(facts.unimported(head) or f"builtins.{head}") + dot + rest]
