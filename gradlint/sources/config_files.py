"""The YAML and JSON files that a program reads its own settings from."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from gradlint.sources import configs, plain
from gradlint.sources.discovery import is_config
from gradlint.sources.launch import Launches
from gradlint.sources.reading import Unreadable

LONGEST = 100_000  # characters; a longer file is data


class Document(NamedTuple):
    content: Any
    text: str


class ConfigFiles:
    def __init__(self, launches: Launches) -> None:
        self._launches, self.disk = launches, launches.project.disk
        self._documents: dict[Path, Document | None] = {}

    def named(self, name: str, mentioned_in: Path, folder: str) -> Any:
        """The content of the file that a relative path means."""
        path = self._launches.find(name, mentioned_in, folder) if is_config(Path(name)) else None
        document = self.read(path) if path else None
        return document.content if document else plain.OPEN

    def read(self, path: Path) -> Document | None:
        """None if there is no such file. One that cannot be read settles nothing."""
        if path not in self._documents:
            is_there = path in self._launches.project.written.chunks or self.disk.is_file(path)
            self._documents[path] = self._parsed(path) if is_there else None
        return self._documents[path]

    def _parsed(self, path: Path) -> Document:
        try:
            text = self._launches.text(path)[1]
            if len(text) > LONGEST:
                return Document(plain.OPEN, "")
            parsed = configs.parse(text, path.suffix.lower() == ".json") if text.strip() else None
            return Document(plain.of(parsed, plain.allowance()), text)
        except (Unreadable, RecursionError):  # an alias may lead into itself
            return Document(plain.OPEN, "")
