"""The linting process: a session for each project that has an open file."""

from __future__ import annotations

import gc
import pickle
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gradlint.core.data import BadFile
from gradlint.core.finding import Finding, Span
from gradlint.fixes.rewrite import rewrites
from gradlint.lint import results
from gradlint.lint.policy import UNUSED, Policy
from gradlint.lint.request import Request
from gradlint.lint.session import Checked, Session
from gradlint.lint.workers import live_for
from gradlint.server import insight
from gradlint.server.messages import SYNTAX, Call, Failure, Remark
from gradlint.sources.configuration import Configuration
from gradlint.syntax import remembering

MOST_REPLACED = 4_000_000  # they take about ten times as much memory


class Linter:
    def __init__(self, configuration: Configuration, announce: Callable[[Path | None], None]) -> None:
        self._configuration, self._announce = configuration, announce
        self._overlay: dict[Path, bytes] = {}
        self._lethal: dict[Path, str] = {}
        self._sessions: dict[Path, tuple[str, Session]] = {}  # by root, with the key of its settings
        self._requests: dict[Path, tuple[Request, str]] = {}  # by open file, with that key or ""
        self._replaced = 0  # bytes of earlier versions, whose trees may still be remembered

    def take(self, call: Call) -> None:
        self._lethal.clear()
        self._lethal |= call.lethal
        for path, content in call.changes.items():
            self._replaced += len(self._overlay.get(path, b""))
            if content is None:
                del self._overlay[path]
            else:
                self._overlay[path] = content
            self._tell_all(partial(Session.changed, path=path))

    def check(self, file: Path, seconds: float) -> tuple[list[Finding] | None, bool]:
        """Raises `BadFile`."""
        session = self._session(file)
        findings, is_final = session.check(file, seconds) if session else Checked([], is_final=True)
        if not session or findings is None:
            return findings, is_final
        shown = Policy(self._requests[file][0]).sift(findings, [file])
        is_broken = any(each.code in SYNTAX for each in findings)  # then every comment looks unused
        return [each for each in shown if not (is_broken and each.code == UNUSED)], is_final

    def describe(self, word: Span) -> list[Remark]:
        session = self._session(Path(word.filename))
        return insight.remarks(session, word) if session else []

    def fixable(self, batches: list[list[Finding]]) -> list[list[Finding]]:
        """Of each batch, those whose fixes `--fix --unsafe-fixes` would make together."""
        made = (rewrites(batch, unsafe=True, read=self._read) for batch in batches)
        return [[finding for each in changes for finding in each.fixed] for changes in made]

    def refresh(self) -> None:
        """Catch up with the disk, and let go of projects that have been left for another."""
        self._configuration = self._configuration.afresh()
        self._requests.clear()
        for root in list(self._sessions):
            if self._overlay and not any(path.is_relative_to(root) for path in self._overlay):
                del self._sessions[root]
        self._tell_all(Session.refresh)
        if self._replaced > MOST_REPLACED:
            remembering.forget()
            gc.collect()
            self._replaced = 0
        gc.collect(0)  # now, and not in the middle of the next edit

    def _tell_all(self, tell: Callable[[Session], None]) -> None:
        for root, (_, session) in list(self._sessions.items()):
            try:
                tell(session)
            except BadFile:  # its facts are being rewritten; the next check says so
                del self._sessions[root]

    def _read(self, path: Path) -> bytes:
        return self._overlay[path] if path in self._overlay else path.read_bytes()

    def _session(self, file: Path) -> Session | None:
        """None for an excluded file, which an editor opens as readily as any other."""
        if file not in self._requests:
            request = Request([file], configuration=self._configuration, overlay=self._overlay)
            Policy(request).prepare()
            is_excluded = request.settings().excludes(file)
            self._requests[file] = request, "" if is_excluded else results.key_of(request.settings())
        request, key = self._requests[file]
        if not key:
            return None
        settings = request.settings()
        if settings.root not in self._sessions or self._sessions[settings.root][0] != key:
            session = Session(settings, self._overlay, self._lethal, self._announce)
            self._sessions[settings.root] = key, session
        return self._sessions[settings.root][1]


def serve() -> None:
    gc.set_threshold(100_000)
    live_for(_answer_calls)


def _answer_calls() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    suspect: Path | None = None

    def send(message: object) -> None:
        answers.write(pickle.dumps(message))
        answers.flush()

    def announce(path: Path | None) -> None:
        """Which file is to blame if this process dies. At first that is the one of the call."""
        nonlocal suspect
        if path != suspect:
            send(suspect := path)

    linter = Linter(pickle.load(sys.stdin.buffer), announce)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        call: Call = pickle.load(sys.stdin.buffer)
        suspect = call.file
        linter.take(call)
        try:
            send((getattr(linter, call.method)(*call.arguments),))
        except BadFile as mistake:
            send(Failure(str(mistake)))
        except Exception as error:
            traceback.print_exc()
            send(Failure(f"gradlint itself failed ({error!r}); this is a bug in gradlint"))
