"""One file as the analysis sees it: which top-level statements a name needs, each parsed only on demand."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path as File

from gradlint.sources.documents import Chunk
from gradlint.syntax import pieces, tree
from gradlint.syntax.outline import DISCARDED, Function, Imported, Mentions, Outline, Statement
from gradlint.syntax.remembering import remembered

ROWS_AT_ONCE = 2_000  # libcst's tree takes 200 times the room of its text
OTHER_FRAMEWORKS = frozenset({"chainer", "jittor", "megengine", "mindspore", "mxnet", "paddle", "tinygrad"})


@dataclass(eq=False, repr=False)
class Piece:
    chunk: Chunk
    statement: Statement

    @property
    def block(self) -> tree.Block:
        return _parsed(self)

    @cached_property
    def words(self) -> frozenset[str]:
        every = (self.statement.mentions, *(each.mentions for each in self.statement.functions))
        return frozenset().union(*(part for each in every for part in (each.words, each.texts, _heads(each))))

    def __repr__(self) -> str:
        """Changes with its text, and not with its place."""
        first, last = self.statement.rows
        text = "\n".join(self.chunk.python_rows[first - 1 : last])
        return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


class SourceFile:
    def __init__(self, path: File, parts: Iterable[tuple[Chunk, Outline]]) -> None:
        self.path = path
        self.pieces: list[Piece] = []
        self.imports: dict[str, list[Imported]] = {}
        self.binders: dict[str, list[Piece]] = {}
        self.functions: dict[str, list[Function]] = {}
        self.classes: dict[str, list[str]] = {}  # with their bases
        self.attributes: dict[str, Mentions] = {}
        for chunk, found in parts:
            for name, targets in found.imports.items():
                self.imports[name] = list(dict.fromkeys([*self.imports.get(name, ()), *targets]))
            for statement in found.statements:
                self._add(Piece(chunk, statement))

    def _add(self, piece: Piece) -> None:
        self.pieces.append(piece)
        self.classes |= piece.statement.classes
        self.attributes |= piece.statement.attributes
        for name in {*piece.statement.binds, *piece.statement.imports}:
            self.binders.setdefault(name, []).append(piece)
        for function in piece.statement.functions:
            self.functions.setdefault(function.name, []).append(function)

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset().union(*(piece.words for piece in self.pieces))

    @property
    def is_for_another_framework(self) -> bool:
        """Those have `backward` and `step` too, with other meanings."""
        imported = (each for targets in self.imports.values() for each in targets)
        packages = {module.partition(".")[0] for module, level, _ in imported if not level}
        return "torch" not in packages and not packages.isdisjoint(OTHER_FRAMEWORKS)

    @cached_property
    def decorated(self) -> dict[str, list[str]]:
        """Those with a decorator, by their own names and the strings in their heads, in lower case."""
        found: dict[str, list[str]] = {}
        for piece in self.pieces:
            statement = piece.statement
            if statement.kind == "definition" and piece.chunk.python_rows[statement.rows[0] - 1][:1] == "@":
                for key in {each.lower() for each in (*statement.binds, *statement.mentions.texts)}:
                    found.setdefault(key, []).extend(statement.binds)
        return found

    @cached_property
    def variables(self) -> set[str]:
        """The names whose meaning depends on how far the top level has run."""

        def is_fixed(name: str, binders: list[Piece]) -> bool:
            if name in self._assigned:
                return len(binders) == 1 and binders[0].statement.kind == "definition"
            return name == "*" or len(self.imports[name]) == 1

        return {name for name, binders in self.binders.items() if not is_fixed(name, binders)}

    @cached_property
    def _assigned(self) -> set[str]:
        return {name for piece in self.pieces for name in piece.statement.binds}

    def imported(self, name: str) -> Imported | None:
        """What the name stands for, if all that the top level does with it is to import it."""
        is_plain = name in self.binders and name not in self._assigned and name not in self.variables
        return self.imports[name][0] if is_plain else None

    def can_wait(self, piece: Piece) -> bool:
        """Whether it means the same whenever it runs, so that it need not run until its name is read."""
        is_declaration = piece.statement.kind in ("import", "definition")
        return is_declaration and self.variables.isdisjoint(self._uses(piece)) and piece not in self._groups

    def needed_for(self, name: str) -> list[Piece]:
        """What an import must run for the name to have its value."""
        binders = [each for each in self.binders.get(name, ()) if each.statement.kind != "main"]
        return self.group_of(binders[0]) if binders else []

    def script(self) -> Iterator[tuple[int | None, tree.Block]]:
        """The statements that cannot wait, in batches, each with the number of its cell."""
        due = (piece for piece in self.pieces if not self.can_wait(piece))
        for _, batch in groupby(due, lambda each: (id(each.chunk), each.statement.rows[0] // ROWS_AT_ONCE)):
            first, *others = batch
            block = pieces.top_level(first.chunk, [each.statement for each in (first, *others)])
            yield None if first.chunk.writes else first.chunk.cell, block

    def _uses(self, piece: Piece) -> list[str]:
        return [*piece.statement.binds, *piece.statement.imports, *_heads(piece.statement.mentions)]

    @cached_property
    def _groups(self) -> dict[Piece, list[Piece]]:
        """Statements that share a variable, also through the functions that they call, run together."""
        links: dict[Piece | str, list[Piece | str]] = {}  # a definition's name stands for its code being run
        pending: list[Piece | str] = [each for each in self.pieces if each.statement.kind != "main"]
        for user in pending:
            if isinstance(user, str):
                functions = self.binders[user][0].statement.functions
                used = {name for each in functions for name in _heads(each.mentions) if self._has_code(name)}
            else:
                is_header = user.statement.kind == "definition"  # which runs decorators, but no base class
                mentioned = _heads(user.statement.mentions)
                used = {
                    name
                    for name in mentioned
                    if self._has_code(name) and not (is_header and name in self.classes)
                }
                used |= self.variables.intersection([*user.statement.binds, *user.statement.imports])
            for name in used:
                if name not in links and name not in self.variables:
                    pending.append(name)
                links.setdefault(name, []).append(user)
                links.setdefault(user, []).append(name)
        order = {piece: number for number, piece in enumerate(self.pieces)}
        groups: dict[Piece, list[Piece]] = {}
        seen: set[Piece | str] = set()
        for variable in self.variables & links.keys():
            reached: list[Piece | str] = [] if variable in seen else [variable]
            seen.update(reached)
            for each in reached:
                reached += (fresh := set(links[each]) - seen)
                seen |= fresh
            group = sorted((each for each in reached if isinstance(each, Piece)), key=order.__getitem__)
            groups |= dict.fromkeys(group, group)
        return groups

    def _has_code(self, name: str) -> bool:
        """Whether it is a variable or one of the file's definitions."""
        return name in self.binders and not self.imported(name)

    def group_of(self, piece: Piece) -> list[Piece]:
        return self._groups.get(piece, [piece])


@remembered(2_000)
def _parsed(piece: Piece) -> tree.Block:
    return pieces.top_level(piece.chunk, [piece.statement])


def _heads(mentions: Mentions) -> list[str]:
    return [name.removesuffix(DISCARDED).partition(".")[0] for name in mentions.names]
