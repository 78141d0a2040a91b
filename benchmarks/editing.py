"""The time from an edit to its diagnostics, beside that of a libcst parse of the same file. Linux only.

Usage: python benchmarks/editing.py DIR [--files 40] [--edits 3]

DIR is a checkout, such as trl's, and is only read. The files are spread evenly over its Python files by size.
Each is opened in one `gradlint server`, and then gets a new statement in one function after another.
"""

import argparse
import ast
import gc
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import libcst
import psutil

from gradlint.server.checker import PAUSE

REST = PAUSE + 0.3  # seconds, as between a person's edits; the server looks at the disk in that time
TOP = {"line": 0, "character": 0}


class Cost(NamedTuple):
    wall: float
    cpu: float


class Editor:
    """A bare client, so that its own work hardly counts."""

    def __init__(self, root):
        command = [sys.executable, "-m", "gradlint", "server", "--no-cache"]
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.corrections = 0  # of first diagnostics, once all callers were judged
        self.request("initialize", rootUri=root.as_uri(), capabilities={}, processId=None)
        self.processes = [server := psutil.Process(self.server.pid), *server.children()]

    def send(self, method, *, has_answer=False, **params):
        message = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": 1} if has_answer else {})
        body = json.dumps(message).encode()
        self.server.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.server.stdin.flush()

    def receive(self):
        headers = dict(line.split(b":") for line in iter(self.server.stdout.readline, b"\r\n"))
        return json.loads(self.server.stdout.read(int(headers[b"Content-Length"])))

    def request(self, method, **params):
        self.send(method, has_answer=True, **params)
        while "id" not in (answer := self.receive()):
            self.corrections += 1
        assert "error" not in answer, answer

    def clocks(self):
        """The CPU time is that of both of the server's processes, by the clock that Linux keeps for each."""
        return time.perf_counter(), sum(time.clock_gettime(~each.pid << 3 | 2) for each in self.processes)

    def timed(self, method, document, **params):
        """Until the first diagnostics; and until code actions, which wait for all callers."""
        start = self.clocks()
        self.send(method, textDocument=document, **params)
        while (sent := self.receive()["params"]).get("version") != document["version"]:
            pass
        first = self.clocks()
        assert all(each.get("code") not in (None, "GL001", "GL002") for each in sent["diagnostics"]), sent
        place = {"textDocument": {"uri": document["uri"]}, "range": {"start": TOP, "end": TOP}}
        self.request("textDocument/codeAction", **place, context={"diagnostics": []})
        return [Cost(wall - start[0], cpu - start[1]) for wall, cpu in (first, self.clocks())]


def parse(text):
    start = time.perf_counter(), time.process_time()
    libcst.parse_module(text)
    return Cost(time.perf_counter() - start[0], time.process_time() - start[1])


def edit(text, number, edits):
    """The row and the text of a statement before the last one of a function, or else of the file."""
    module = ast.parse(text)
    holders = [each for each in ast.walk(module) if isinstance(each, ast.FunctionDef)] or [module]
    body = holders[number * len(holders) // edits].body
    row = min(each.lineno for each in (body[-1], *getattr(body[-1], "decorator_list", ()))) - 1 if body else 0
    return row, f"{' ' * body[-1].col_offset if body else ''}print(sorted(vars()), end='{number}')\n"


def measure(editor, path, edits):
    """The cost of opening it; and for each edit that of a parse, of the first and of the last diagnostics."""
    text, uri = path.read_text(), path.as_uri()
    opening, _ = editor.timed(
        "textDocument/didOpen", {"uri": uri, "version": 0, "languageId": "python", "text": text}
    )
    costs = []
    for number in range(edits):
        row, statement = edit(text, number, edits)
        rows, place = text.split("\n"), {"line": row, "character": 0}
        text = "\n".join([*rows[:row], statement + rows[row], *rows[row + 1 :]])
        change = {"range": {"start": place, "end": place}, "text": statement}
        time.sleep(REST)
        answers = editor.timed(
            "textDocument/didChange", {"uri": uri, "version": number + 1}, contentChanges=[change]
        )
        costs.append((parse(text), *answers))
        gc.collect()
    editor.send("textDocument/didClose", textDocument={"uri": uri})
    return opening, costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--files", type=int, default=40)
    parser.add_argument("--edits", type=int, default=3)
    options = parser.parse_args()
    root = options.root.resolve()
    by_size = sorted(root.rglob("[!.]*.py"), key=lambda path: (path.stat().st_size, path))
    files = [by_size[n * (len(by_size) - 1) // (options.files - 1)] for n in range(options.files)]
    gc.disable()  # which would only slow the parse
    parse(files[-1].read_text())
    editor, openings, costs = Editor(root), [], []
    for path in files:
        opening, own = measure(editor, path, options.edits)
        openings.append(opening.wall)
        costs += own
        medians = [statistics.median(each[n].wall for each in own) * 1000 for n in range(3)]
        print("parse {:6.1f}, first {:6.1f}, last {:6.1f} ms: {}".format(*medians, path.relative_to(root)))
    print(f"opening: median {statistics.median(openings):.3f} s, slowest {max(openings):.2f} s")
    for clock in Cost._fields:
        parses, *answers = ([getattr(each[n], clock) for each in costs] for n in range(3))
        print(f"{clock}: median parse {statistics.median(parses) * 1000:.1f} ms")
        for name, times in zip(("first diagnostics", "all callers judged"), answers, strict=True):
            ratio = statistics.median(each / unit for each, unit in zip(times, parses, strict=True))
            middle, high = statistics.median(times) * 1000, statistics.quantiles(times, n=10)[-1] * 1000
            print(
                f"  {name}: median {middle:.1f} ms, {ratio:.2f} times the parse; 9 in 10 within {high:.0f} ms"
            )
    print(
        f"{editor.corrections} of {len(costs)} first diagnostics were corrected once all callers were judged"
    )
    print(f"memory: {sum(each.memory_info().rss for each in editor.processes) >> 20} MB")
    editor.server.stdin.close()
    editor.server.wait()


if __name__ == "__main__":
    main()
