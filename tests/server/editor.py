"""An editor: pygls's client, with `gradlint server` behind its pipes."""

import asyncio
import re
import sys
import time
from pathlib import Path

import psutil
from lsprotocol import types
from pygls.lsp.client import LanguageClient

PATIENCE = 120  # seconds, for a busy machine
ABLE = types.WorkspaceClientCapabilities(
    workspace_edit=types.WorkspaceEditClientCapabilities(document_changes=True),
    did_change_watched_files=types.DidChangeWatchedFilesClientCapabilities(dynamic_registration=True),
)


class Editor:
    def __init__(self, root, *options, encoding="utf-16", workspace=ABLE):
        self._loop, self.client = asyncio.new_event_loop(), LanguageClient("test", "1")
        self.sent, self.registered, self.texts, self.versions, self.cells = [], [], {}, {}, {}
        self.client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: self.sent.append(params))
        self.client.feature(types.CLIENT_REGISTER_CAPABILITY)(lambda params: self.registered.append(params))
        self._run(self.client.start_io(sys.executable, "-m", "gradlint", "server", *options))
        self.process = psutil.Process(self.client._server.pid)
        able = types.ClientCapabilities(
            workspace, general=types.GeneralClientCapabilities(position_encodings=[encoding])
        )
        self._run(self.client.initialize_async(types.InitializeParams(able, root_uri=root.as_uri())))
        self.client.initialized(types.InitializedParams())

    def leave(self):
        self._run(self.client.shutdown_async(None))
        self.client.exit(None)
        status = self._run(self.client._server.wait())
        self._run(self.client.stop())
        self._loop.close()
        return status

    def _run(self, work):
        return self._loop.run_until_complete(asyncio.wait_for(work, PATIENCE))

    def wait(self, seconds):
        self._run(asyncio.sleep(seconds))

    def until(self, holds):
        deadline = time.monotonic() + PATIENCE
        while not holds():
            assert time.monotonic() < deadline, self.sent[-3:]
            self.wait(0.01)

    # Texts

    def open(self, file, text=None, language="python"):
        uri = file.as_uri() if isinstance(file, Path) else file
        item = self._item(uri, file.read_bytes().decode() if text is None else text, language)
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        return uri

    def _item(self, uri, text, language):
        self.texts[uri], self.versions[uri] = text, 1
        return types.TextDocumentItem(uri, language, 1, text)

    def replace(self, uri, old, new):
        """In a text or a cell, as a change of that range alone."""
        text = self.texts[uri]
        start = text.index(old)
        changed = types.Range(_position(text, start), _position(text, start + len(old)))
        self.texts[uri], self.versions[uri] = text.replace(old, new, 1), self.versions[uri] + 1
        document = types.VersionedTextDocumentIdentifier(self.versions[uri], uri)
        changes = [types.TextDocumentContentChangePartial(changed, new)]
        if uri in self.cells:
            content = [types.NotebookDocumentCellContentChanges(document, changes)]
            self._change_notebook(self.cells[uri], text_content=content)
        else:
            self.client.text_document_did_change(types.DidChangeTextDocumentParams(document, changes))

    def save(self, uri):
        self.client.text_document_did_save(types.DidSaveTextDocumentParams(types.TextDocumentIdentifier(uri)))

    def close(self, uri):
        del self.texts[uri]
        self.client.text_document_did_close(
            types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri))
        )

    # Notebooks

    def open_notebook(self, path, *sources):
        """Gives the cells' URIs. A source that starts with "md:" is Markdown."""
        cells, items = zip(*(self._cell(path.as_uri(), each) for each in sources), strict=True)
        notebook = types.NotebookDocument(path.as_uri(), "jupyter-notebook", 1, list(cells))
        self.client.notebook_document_did_open(types.DidOpenNotebookDocumentParams(notebook, list(items)))
        return [each.uri for each in items]

    def _cell(self, notebook, source):
        uri = f"vscode-notebook-cell:{notebook.removeprefix('file://')}#W{len(self.versions)}%3D"
        self.cells[uri], is_prose = notebook, source.startswith("md:")
        kind = types.NotebookCellKind.Markup if is_prose else types.NotebookCellKind.Code
        return types.NotebookCell(kind, uri), self._item(uri, source, "markdown" if is_prose else "python")

    def splice_cells(self, path, start, removed=(), added=()):
        new = [self._cell(path.as_uri(), each) for each in added]
        for uri in removed:
            del self.cells[uri], self.texts[uri]
        array = types.NotebookCellArrayChange(start, len(removed), [cell for cell, _ in new])
        closed = [*map(types.TextDocumentIdentifier, removed)]
        structure = types.NotebookDocumentCellChangeStructure(array, [item for _, item in new], closed)
        self._change_notebook(path.as_uri(), structure=structure)
        return [item.uri for _, item in new]

    def _change_notebook(self, uri, **changes):
        event = types.NotebookDocumentChangeEvent(cells=types.NotebookDocumentCellChanges(**changes))
        notebook = types.VersionedNotebookDocumentIdentifier(sum(self.versions.values()), uri)
        self.client.notebook_document_did_change(types.DidChangeNotebookDocumentParams(notebook, event))

    def close_notebook(self, uri):
        cells = [each for each in self.cells if self.cells[each] == uri]
        for each in cells:
            del self.cells[each], self.texts[each]
        closed = types.NotebookDocumentIdentifier(uri), [*map(types.TextDocumentIdentifier, cells)]
        self.client.notebook_document_did_close(types.DidCloseNotebookDocumentParams(*closed))

    def close_all(self):
        for uri in set(self.cells.values()):
            self.close_notebook(uri)
        for uri in list(self.texts):
            self.close(uri)

    # What the server says

    def latest(self, uri):
        return next((list(each.diagnostics) for each in reversed(self.sent) if each.uri == uri), None)

    def diagnostics(self, uri):
        """Once the server has caught up with the edits, for which its code actions wait."""
        self.actions(uri, "", only=["refactor"])
        self.until(lambda: any((each.uri, each.version) == (uri, self.versions[uri]) for each in self.sent))
        return self.latest(uri)

    def codes(self, uri):
        return [each.code for each in self.diagnostics(uri)]

    def comes_to(self, uri, codes):
        self.until(lambda: (found := self.latest(uri)) is not None and [each.code for each in found] == codes)

    def _at(self, uri, text):
        """The place of a text, or of the `|` in it."""
        whole = self.texts[uri]
        return _position(whole, whole.index(text.replace("|", "")) + max(text.find("|"), 0))

    def hover(self, uri, text):
        params = types.HoverParams(types.TextDocumentIdentifier(uri), self._at(uri, text))
        found = self._run(self.client.text_document_hover_async(params))
        return found and found.contents.value

    def actions(self, uri, text, only=None):
        """By title."""
        place, context = types.Range(*[self._at(uri, text)] * 2), types.CodeActionContext([], only)
        params = types.CodeActionParams(types.TextDocumentIdentifier(uri), place, context)
        return {each.title: each for each in self._run(self.client.text_document_code_action_async(params))}

    def apply(self, action):
        for change in action.edit.document_changes:
            uri = change.text_document.uri
            assert change.text_document.version == self.versions[uri]
            text = self.texts[uri]
            for edit in sorted(change.edits, key=lambda each: each.range.start)[::-1]:
                start, end = (_offset(text, each) for each in (edit.range.start, edit.range.end))
                text = text[:start] + edit.new_text + text[end:]
            self.replace(uri, self.texts[uri], text)

    def covered(self, uri, place):
        text = self.texts[uri]
        return text[_offset(text, place.start) : _offset(text, place.end)]


def _position(text, offset):
    *above, row = re.split(r"\r\n|\r|\n", text[:offset])
    return types.Position(len(above), len(row.encode("utf-16-le")) // 2)


def _offset(text, position):
    start = [0, *(each.end() for each in re.finditer(r"\r\n|\r|\n", text))][position.line]
    return start + len(text[start:].encode("utf-16-le")[: position.character * 2].decode("utf-16-le"))
