"""What the interpreter and the checks may ask about the project's code. driver/index.py answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path as File
from typing import Protocol

from gradlint.analysis.domain.summary import Does
from gradlint.core.finding import Span
from gradlint.sources.launch import Config
from gradlint.syntax import tree
from gradlint.syntax.outline import Imported


class TopLevel(Protocol):
    """One statement of a file."""

    @property
    def block(self) -> tree.Block: ...


class Code(Protocol):
    def module(self, name: str, level: int, importer: File, script: File | None) -> File | None: ...

    def imported(self, file: File, name: str) -> Imported | None: ...

    def starred(self, file: File, name: str, script: File | None) -> list[File | str]: ...

    def needed_for(self, file: File, name: str, is_running: bool) -> Sequence[TopLevel]: ...

    def all_imports(self, file: File, script: File | None) -> list[File]: ...

    def has(self, file: File, words: tuple[str, ...]) -> bool: ...

    def matching(self, file: File, pattern: str) -> list[str]: ...

    def code_with(self, file: File, word: str) -> Sequence[TopLevel]: ...

    def summary(self, file: File, name: str) -> Does: ...

    def summary_of_methods(self, file: File, script: File | None, name: str) -> Does: ...

    def near_summary(self, file: File, name: str, calls: int) -> Does: ...

    def own_summary(self, file: File, name: str) -> Does: ...

    def is_small(self, file: File, name: str) -> bool: ...

    def config(self, name: str, mentioned_in: File, is_meant: bool) -> Config | None: ...

    def lies_beside_zero3(self, file: File) -> bool: ...

    def pins(self, library: str, versions: str, script: File | None) -> tuple[Span, ...] | None: ...


def nodes_with(code: Code, file: File, word: str) -> Iterator[tree.Node]:
    """All the nodes of the file's statements that have this word."""
    return tree.descend([each.block for each in code.code_with(file, word)])
