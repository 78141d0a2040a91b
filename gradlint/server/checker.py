"""When the open documents are checked, and when their diagnostics are sent."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lsprotocol import types

from gradlint.core.finding import Finding
from gradlint.server import diagnostics
from gradlint.server.documents import Document
from gradlint.server.messages import SYNTAX, Failure
from gradlint.server.remote import RemoteLinter

# In seconds:
BURST = 0.15  # an edit is checked at once, but one that follows another this closely waits for the next
PAUSE = 0.5  # this long after the last, new syntax errors show, and the disk and all files are checked
SLICE = 0.05  # other files are judged for this long at a time, so that a new edit can cut in


@dataclass
class Shown:
    """What the editor has been sent for a document."""

    document: Document
    findings: list[Finding]
    by_uri: dict[str, list[types.Diagnostic]]


class Checker:
    """Each change cancels the work in hand, so a result for an older text is never sent."""

    def __init__(self, linter: RemoteLinter, send: Callable[[types.PublishDiagnosticsParams], None]) -> None:
        self._linter, self._send = linter, send
        self.opened: dict[Path, Document] = {}
        self._shown: dict[Path, Shown] = {}
        self._edited: list[Path] = []  # and not yet checked; the latest first
        self._last_edit = -BURST
        self._disk_is_due = False
        self._work: asyncio.Task[None] | None = None
        self._caught_up = asyncio.Event()  # with the edits

    def put(self, document: Document) -> None:
        path, now = document.path, time.monotonic()
        is_typing = path in self.opened and now - self._last_edit < BURST
        if path in self.opened:
            self._last_edit = now
        else:
            self._disk_is_due = True
        self.opened[path] = document
        self._edited = [path, *(each for each in self._edited if each != path)]
        self._restart(BURST if is_typing else 0)

    def close(self, path: Path) -> None:
        del self.opened[path]
        self._edited = [each for each in self._edited if each != path]
        for uri in self._shown.pop(path).by_uri if path in self._shown else ():
            self._send(types.PublishDiagnosticsParams(uri, []))
        self._restart(0)

    def look_at_disk(self) -> None:
        """Work in hand goes on, since a training run may write all the time. Its pause will see the disk."""
        if self._caught_up.is_set():
            self._disk_is_due, self._edited = True, list(self.opened)
            self._restart(BURST)

    def stop(self) -> None:
        if self._work:
            self._work.cancel()

    async def findings(self, document: Document) -> list[Finding]:
        """Those that are shown for it. There are none once it has changed, or while they are held back."""
        await self._caught_up.wait()
        shown = self._shown.get(document.path)
        return shown.findings if shown and shown.document is document is self.opened[document.path] else []

    async def ask(self, file: Path | None, method: str, *arguments: object) -> Any:
        """Raises `Failure`."""
        overlay = {path: document.content for path, document in self.opened.items()}
        return await self._linter.call(overlay, file, method, *arguments)

    def _restart(self, delay: float) -> None:
        self.stop()
        self._caught_up.clear()
        self._work = asyncio.create_task(self._catch_up(delay))

    async def _catch_up(self, delay: float) -> None:
        await asyncio.sleep(delay)
        if self._disk_is_due:
            await self._refresh()
        while self._edited:
            await self._check(self.opened[self._edited[0]], is_being_edited=True)
            del self._edited[0]
        self._caught_up.set()
        await asyncio.sleep(PAUSE)
        await self._refresh()
        for document in list(self.opened.values()):
            await self._check(document, is_being_edited=False)

    async def _refresh(self) -> None:
        with suppress(Failure):  # the next check says why
            await self.ask(None, "refresh")
        self._disk_is_due = False

    async def _check(self, document: Document, is_being_edited: bool) -> None:
        seconds, is_final = 0.0, False
        while not is_final:
            try:
                findings, is_final = await self.ask(document.path, "check", document.path, seconds)
            except Failure as cause:
                first = next(iter(document.versions))
                return self._show(Shown(document, [], {first: [diagnostics.failure(str(cause), document)]}))
            if findings is not None:
                if is_being_edited and self._is_half_typed(document, findings):
                    return
                self._show(Shown(document, findings, diagnostics.by_uri(findings, document, self.opened)))
            seconds = SLICE

    def _is_half_typed(self, document: Document, findings: list[Finding]) -> bool:
        before = self._shown.get(document.path)
        return before is not None and _syntax_errors(findings) > _syntax_errors(before.findings)

    def _show(self, shown: Shown) -> None:
        """Each URI is sent its diagnostics if they, or its text, have changed."""
        before, versions = self._shown.get(shown.document.path), shown.document.versions
        self._shown[shown.document.path] = shown
        sent, known = (before.by_uri, before.document.versions) if before else ({}, {})
        for uri in {**sent, **versions}:
            found = shown.by_uri.get(uri, [])
            if found != sent.get(uri, []) or (uri in versions and known.get(uri, -1) != versions[uri]):
                self._send(types.PublishDiagnosticsParams(uri, found, versions.get(uri)))


def _syntax_errors(findings: list[Finding]) -> int:
    return sum(each.code in SYNTAX for each in findings)
