"""The requests and notifications that the server answers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from urllib.parse import unquote

from lsprotocol import types
from pygls.lsp.server import LanguageServer

from gradlint.core import selection
from gradlint.core.catalog import rule
from gradlint.server import diagnostics, documents, hover, stdio
from gradlint.server.actions import FIX_ALL, QUICK_FIX, Actions
from gradlint.server.checker import Checker
from gradlint.server.documents import Document
from gradlint.server.messages import Failure
from gradlint.server.remote import RemoteLinter
from gradlint.sources import discovery
from gradlint.sources.configuration import Configuration

# With no choice of cells, Markdown cells are sent too, and count in the numbers as they do on disk.
NOTEBOOKS = types.NotebookDocumentSyncOptions([types.NotebookDocumentFilterWithNotebook("*")], save=True)
SUFFIXES = (*discovery.CODE_SUFFIXES, *discovery.SHELL_SUFFIXES, *discovery.CONFIG_SUFFIXES, ".toml")
WATCHED = [f"**/*{{{','.join(SUFFIXES)}}}", "**/requirements*.txt", "**/Makefile", "**/.gitignore"]


class Server(LanguageServer):
    def __init__(self, linter: RemoteLinter) -> None:
        super().__init__("gradlint", version("gradlint-torch"), notebook_document_sync=NOTEBOOKS)
        self.checker = Checker(linter, self.text_document_publish_diagnostics)
        self.has_an_editor = False
        self._paths: dict[str, Path] = {}  # by the URI of a text or a notebook

    def put(self, uri: str, document: Document | None) -> None:
        path = self._paths.pop(unquote(uri), None)
        if document:
            self._paths[unquote(uri)] = document.path
            self.checker.put(document)
        elif path in self.checker.opened:
            self.checker.close(path)

    def document(self, uri: str) -> Document | None:
        """Of a text or a cell."""
        notebook = self.workspace.get_notebook_document(cell_uri=uri)
        path = self._paths.get(unquote(notebook.uri if notebook else uri))
        return self.checker.opened.get(path) if path else None


def serve(configuration: Configuration | None = None) -> bool:
    """On standard input and output, until the editor leaves. Says whether there was one."""
    linter = RemoteLinter(configuration or Configuration())
    server = Server(linter)
    for method, handler in HANDLERS.items():
        server.feature(method, OPTIONS.get(method))(handler)
    try:
        asyncio.run(stdio.converse(server))
    finally:
        linter.close()
    return server.has_an_editor


def greet(ls: Server, _: types.InitializeParams) -> None:
    ls.has_an_editor = True


def watch_files(ls: Server, _: types.InitializedParams) -> None:
    able = ls.client_capabilities.workspace
    if able and able.did_change_watched_files and able.did_change_watched_files.dynamic_registration:
        options = types.DidChangeWatchedFilesRegistrationOptions([*map(types.FileSystemWatcher, WATCHED)])
        wanted = types.Registration("files", types.WORKSPACE_DID_CHANGE_WATCHED_FILES, options)
        ls.client_register_capability(types.RegistrationParams([wanted]))


def stop(ls: Server, _: None) -> None:
    ls.checker.stop()


def read_text(
    ls: Server, params: types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams
) -> None:
    ls.put(uri := params.text_document.uri, documents.of_text(ls.workspace, uri))


def close_text(ls: Server, params: types.DidCloseTextDocumentParams) -> None:
    ls.put(params.text_document.uri, None)


def read_notebook(
    ls: Server, params: types.DidOpenNotebookDocumentParams | types.DidChangeNotebookDocumentParams
) -> None:
    ls.put(uri := params.notebook_document.uri, documents.of_notebook(ls.workspace, uri))


def close_notebook(ls: Server, params: types.DidCloseNotebookDocumentParams) -> None:
    ls.put(params.notebook_document.uri, None)


def look_at_disk(ls: Server, _: object) -> None:
    ls.checker.look_at_disk()


async def explain(ls: Server, params: types.HoverParams) -> types.Hover | None:
    """What is known of the value, and the page of each rule that is reported or named there."""
    uri, point = params.text_document.uri, params.position
    if not (document := ls.document(uri)):
        return None
    places = ((each.code, diagnostics.place(each, document)) for each in await ls.checker.findings(document))
    reported = {
        code: at.range for code, at in places if at.uri == uri and at.range.start <= point <= at.range.end
    }
    word, texts = document.word_at(uri, point), []
    if word and ls.document(uri) is document:
        with suppress(Failure):  # a diagnostic says why
            if remarks := await ls.checker.ask(document.path, "describe", word):
                texts.append(hover.of_value(word, remarks, document))
    named = [word.excerpt] if word and word.excerpt in selection.names() else []
    texts += [hover.of_rule(rule(code)) for code in dict.fromkeys([*named, *reported])]
    if not texts:
        return None
    covered = document.location(word).range if word else next(iter(reported.values()))
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, "\n\n---\n\n".join(texts)), covered)


async def offer_actions(ls: Server, params: types.CodeActionParams) -> list[types.CodeAction]:
    if not (document := ls.document(params.text_document.uri)):
        return []
    able = ls.client_capabilities.workspace
    names_versions = bool(able and able.workspace_edit and able.workspace_edit.document_changes)
    actions = Actions(document, ls.checker.opened, names_versions)
    findings = await ls.checker.findings(document)
    here = [each for each in findings if actions.is_within(each, params.text_document.uri, params.range)]
    batches = [[each] for each in here if actions.can_fix(each)]
    safe = [each for each in findings if actions.can_fix(each) and each.fix and each.fix.is_safe]
    if batches or safe:
        safe, *batches = await ls.checker.ask(document.path, "fixable", [safe, *batches])
    offered = [
        *(actions.fix(each) for batch in batches for each in batch),
        *filter(None, map(actions.suppression, here)),
        *([actions.fix_all(safe)] if safe else []),
    ]
    kinds = tuple(f"{kind}." for kind in map(_name, params.context.only or ()))
    return [each for each in offered if not kinds or f"{_name(each.kind)}.".startswith(kinds)]


def _name(kind: object) -> object:
    return getattr(kind, "value", kind)


HANDLERS: dict[str, Callable[..., object]] = {
    types.INITIALIZE: greet,
    types.INITIALIZED: watch_files,
    types.SHUTDOWN: stop,
    types.TEXT_DOCUMENT_DID_OPEN: read_text,
    types.TEXT_DOCUMENT_DID_CHANGE: read_text,
    types.TEXT_DOCUMENT_DID_SAVE: look_at_disk,
    types.TEXT_DOCUMENT_DID_CLOSE: close_text,
    types.NOTEBOOK_DOCUMENT_DID_OPEN: read_notebook,
    types.NOTEBOOK_DOCUMENT_DID_CHANGE: read_notebook,
    types.NOTEBOOK_DOCUMENT_DID_SAVE: look_at_disk,
    types.NOTEBOOK_DOCUMENT_DID_CLOSE: close_notebook,
    types.WORKSPACE_DID_CHANGE_WATCHED_FILES: look_at_disk,
    types.TEXT_DOCUMENT_HOVER: explain,
    types.TEXT_DOCUMENT_CODE_ACTION: offer_actions,
}
OPTIONS = {types.TEXT_DOCUMENT_CODE_ACTION: types.CodeActionOptions([QUICK_FIX, FIX_ALL])}
