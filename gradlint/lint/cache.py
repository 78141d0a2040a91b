"""JSON kept between runs. Whatever is missing, damaged or out of date is worked out again."""

from __future__ import annotations

import hashlib
import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from gradlint.core import data
from gradlint.core.settings import Settings
from gradlint.core.storage import write_atomically

FOLDER = ".gradlint_cache"
ENTRIES = "1"  # the format, and the name of the folder that holds it
MARKERS = {".gitignore": "*\n", "CACHEDIR.TAG": "Signature: 8a477f597d28d172789f06886806bc55\n"}
READERS = ("libcst", "IPython", "nbformat", "yaml", "hjson", "packaging")


class Cache:
    """A slot holds one entry, so edits do not make the cache grow. With no folder it holds nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._is_made = folder, False

    @property
    def is_on(self) -> bool:
        return self._folder is not None

    def get(self, slot: str, *key: str) -> list[str] | None:
        if self._folder is None:
            return None
        try:
            path = self._folder / ENTRIES / digest(slot)
            seal, _, content = (
                path.read_text(encoding="ascii").partition("\n") if path.is_file() else ("", "", "")
            )
        except (OSError, UnicodeError):
            return None
        return content.split("\n") if seal and seal == digest(edition(), *key, content) else None

    def put(self, slot: str, rows: list[str], *key: str) -> None:
        """Each row is JSON, in ASCII and on one line."""
        if self._folder is None:
            return
        content = "\n".join(rows)
        sealed = f"{digest(edition(), *key, content)}\n{content}".encode()
        with suppress(OSError):
            self._make(self._folder)
            write_atomically(self._folder / ENTRIES / digest(slot), sealed, is_precious=False)

    def _make(self, folder: Path) -> None:
        if not self._is_made:
            with suppress(FileExistsError):  # a folder that is there already may hold other things
                folder.mkdir(parents=True)
                for name, text in MARKERS.items():
                    (folder / name).write_text(text)
            (folder / ENTRIES).mkdir(exist_ok=True)
            self._is_made = True


class MemoryCache(Cache):
    """It reads the folder, and keeps what is new to itself."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder)
        self._entries: dict[str, tuple[tuple[str, ...], list[str]]] = {}

    @property
    def is_on(self) -> bool:
        return True

    def get(self, slot: str, *key: str) -> list[str] | None:
        if slot not in self._entries:
            return super().get(slot, *key)
        known, rows = self._entries[slot]
        return rows if known == key else None

    def put(self, slot: str, rows: list[str], *key: str) -> None:
        self._entries[slot] = key, rows


def folder_of(settings: Settings) -> Path | None:
    return (settings.cache_dir or settings.root / FOLDER) if settings.cache else None


def digest(*texts: str) -> str:
    found = hashlib.blake2b(digest_size=16)
    for text in texts:
        found.update(b"%d:%b" % (len(text), text.encode(errors="surrogatepass")))
    return found.hexdigest()


@cache
def edition() -> str:
    """Changes with gradlint's code and rules, with Python, and with the libraries that read files."""
    own = [*data.PACKAGE.rglob("*.py"), *data.RULES.rglob("*.toml"), *data.RULES.rglob("*.json")]
    others = [Path(spec.origin) for name in READERS if (spec := find_spec(name)) and spec.origin]
    stamps = ((str(path), os.stat(path)) for path in (*sorted(own), *others))
    return digest(sys.version, *(f"{path} {stamp.st_size} {stamp.st_mtime_ns}" for path, stamp in stamps))
