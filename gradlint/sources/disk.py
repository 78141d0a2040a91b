"""All that the linter asks of the file system, and a record of the answers, on which its result depends."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gradlint.sources.reading import Unreadable, read_bytes


class Disk:
    def __init__(self, overlay: Mapping[Path, bytes]) -> None:
        self.overlay = overlay  # by absolute path: bytes that stand in for a file
        self.answers: dict[tuple[str, str], str] = {}  # by question and path
        self.has_changed = False  # one file was read twice, and differed

    def read(self, path: Path) -> bytes:
        """Raises `Unreadable`."""
        name = str(path)
        try:
            content = self.overlay[path] if path in self.overlay else read_bytes(path)
        except Unreadable as cause:
            self._note("content", name, str(cause))
            raise
        self._note("content", name, hashlib.blake2b(content, digest_size=16).hexdigest())
        return content

    def digest(self, path: Path) -> str:
        """Of its content; or why it has none."""
        return self._answer("content", str(path))

    def forget(self, path: Path) -> None:
        """What stands in for it has changed."""
        self.answers.pop(("content", str(path)), None)

    def take_over(self, answers: Mapping[tuple[str, str], str]) -> None:
        """Those that another process got."""
        for (question, path), answer in answers.items():
            self._note(question, path, answer)

    def is_file(self, path: Path | str) -> bool:
        return self._answer("kind", str(path)) == "file"

    def is_folder(self, path: Path | str) -> bool:
        return self._answer("kind", str(path)) == "folder"

    def names(self, folder: Path, pattern: str) -> list[str]:
        """Those in a folder that match a glob."""
        return list(filter(None, self._answer(f"names {pattern}", str(folder)).split("/")))

    def still_gives(self, answers: Iterable[tuple[str, str, str]]) -> bool:
        return all(self._answer(question, path) == answer for question, path, answer in answers)

    def answers_about(self, paths: Iterable[str]) -> list[tuple[str, str, str]]:
        wanted = set(paths)
        return [
            (question, path, answer) for (question, path), answer in self.answers.items() if path in wanted
        ]

    def has_outlived(self, question: str, path: Path) -> bool:
        """Whether it has given an answer that it would not give now."""
        known = self.answers.get((question, str(path)))
        return known is not None and known != Disk(self.overlay)._answer(question, str(path))

    def _answer(self, question: str, path: str) -> str:
        if (question, path) not in self.answers:
            if question == "content":
                with suppress(Unreadable):
                    self.read(Path(path))
            elif question == "kind":
                is_file = os.path.isfile(path) or (
                    self.overlay and Path(os.path.abspath(path)) in self.overlay
                )
                self._note(question, path, "file" if is_file else "folder" if os.path.isdir(path) else "")
            else:
                names = glob.glob(question.removeprefix("names "), root_dir=path)
                self._note(question, path, "/".join(sorted(names)))
        return self.answers[question, path]

    def _note(self, question: str, path: str, answer: str) -> None:
        self.has_changed |= self.answers.setdefault((question, path), answer) != answer
