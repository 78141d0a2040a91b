"""What a dotted name may stand for, told from the outlines alone."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path as File

from gradlint.analysis.driver.memo import Memo
from gradlint.analysis.driver.source import SourceFile
from gradlint.core import facts
from gradlint.syntax.outline import Imported

# In a file: "f", "C", "C.m" or a variable; "C.a=" for what `self.a` holds; "" for the top level; and a
# number for one of its statements.
Definition = tuple[SourceFile, str]
Meaning = Definition | str  # or a library's qualified name


class Resolver:
    def __init__(
        self, source: Callable[[File], SourceFile], find: Callable[[str, int, File], File | None]
    ) -> None:
        self._source, self._find = source, find
        self._meanings, self._lineages = Memo(self._find_meanings), Memo(self._find_lineage)
        self._users: dict[SourceFile, set[SourceFile]] = {}  # the files with a name that was sought in each

    def resolve(self, source: SourceFile, dotted: str) -> list[Meaning]:
        return self._meanings[source, dotted]

    def forget(self, source: SourceFile) -> set[SourceFile]:
        """Gives the file, and those whose names have led into it, however indirectly."""
        reached, pending = {source}, [source]
        for each in pending:
            pending += (fresh := self._users.pop(each, set()) - reached)
            reached |= fresh
        for users in self._users.values():
            users.discard(source)
        self._meanings.forget(reached)
        self._lineages.forget(reached)
        return reached

    def members(self, cls: Definition, names: Iterable[str]) -> Iterator[Definition]:
        """The methods and attributes with these names, in the class and in its ancestors."""
        for source, owner in self.lineage(cls):
            for member in names:
                name = f"{owner}.{member}"
                if name in source.functions:
                    yield source, name
                if name in source.attributes:
                    yield source, f"{name}="

    def lineage(self, cls: Definition) -> list[Definition]:
        """The class, and its ancestors in the project."""
        return self._lineages[cls]

    def _find_lineage(self, cls: Definition) -> list[Definition]:
        found = [cls]
        for source, name in found:
            bases = (each for base in source.classes.get(name, ()) for each in self.resolve(source, base))
            found += [each for each in bases if not isinstance(each, str) and each not in found]
        return found

    def _find_meanings(self, name: Definition) -> list[Meaning]:
        (source, dotted), seen = name, set[Definition]()
        found = list(self._sought(source, dotted.split("."), seen))
        for holder, _ in seen:
            self._users.setdefault(holder, set()).add(source)
        return found or [_unbound(dotted)]

    def _sought(self, source: SourceFile, parts: list[str], seen: set[Definition]) -> Iterator[Meaning]:
        head, *rest = parts
        if (source, head) in seen:
            return
        seen.add((source, head))
        if head in source.binders and not source.imported(head):
            yield source, head
        for imported in source.imports.get(head, ()):
            yield from self._imported(source, imported, rest, seen)
        if head not in source.binders and head not in source.imports and not hasattr(builtins, head):
            for module, level, _ in source.imports.get("*", ()):
                yield from self._imported(source, (module, level, head), rest, seen)

    def _imported(
        self, importer: SourceFile, imported: Imported, rest: list[str], seen: set[Definition]
    ) -> Iterator[Meaning]:
        module, level, name = imported
        parts = [name, *rest] if name else rest
        file = self._find(module, level, importer.path) if level or not facts.is_library(module) else None
        if file is None and not level:
            yield ".".join([module, *parts])
        while file and parts:
            seen.add((source := self._source(file), ""))
            file = self._find(parts[0], 1, source.path) if source.path.name == "__init__.py" else None
            if (parts[0] in source.binders or not file) and (
                found := list(self._sought(source, parts, seen))
            ):
                yield from found
                return
            parts = parts[1:]


def _unbound(dotted: str) -> str:
    """A builtin, or a library's name in a fragment that leaves out its imports."""
    head, dot, rest = dotted.partition(".")
    return (facts.unimported(head) or f"builtins.{head}") + dot + rest
