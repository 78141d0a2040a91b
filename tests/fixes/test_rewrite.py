"""Fixes change their own bytes and no others, and a write that fails loses nothing."""

import codecs
import json
import resource
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from fixes.fixing import PRELUDES, fix
from support import lint, notebook

from gradlint.core.catalog import rule
from gradlint.core.finding import Edit, Fix, Span
from gradlint.fixes.rewrite import CannotFix, rewrites

SETUP = PRELUDES["frozen"] + "\n"
LOOP = "for p in model.parameters():  # é \n{}    p.grad.mul_(2)\n"
SUM = 'print("é\\"", sum(p.grad.norm() for p in model.parameters(){}))'
BROKEN = LOOP.format("") + SUM.format("")
FIXED = LOOP.format("    if p.grad is None:\n        continue\n") + SUM.format(" if p.grad is not None")
SCRIPTS = {
    "no final newline": str.encode,
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: f"{text}\n".replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2).encode(),
    "Latin-1": lambda text: f"# coding: latin-1\n{text}\n".encode("latin-1"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "other separators": lambda text: f"# \x0c \u2028 \x85\n{text}".replace("é", "😀").encode(),
    "cells with magics": lambda text: f"# %%\n!ls\n# %%\n%%time\n{text}".encode(),
    "newer syntax": lambda text: f"type Rows[T = int] = list[T]\n{text}".encode(),
}


def saved(text, lines=lambda text: text.splitlines(keepends=True), is_old=False, **layout):
    key = "input" if is_old else "source"
    outputs = [{"output_type": "stream", "name": "stdout", "stream": "stdout", "text": BROKEN}]
    code = {"cell_type": "code", "metadata": {"rate": 1e-05}, "outputs": outputs, "execution_count": 1}
    code |= {"language": "python"} if is_old else {}
    cells = [{"cell_type": "markdown", "source": BROKEN, "metadata": {}}]
    cells += [{key: lines(each), **code} for each in (SETUP, text, "pass")]
    body = {"worksheets": [{"cells": cells[:1]}, {"cells": cells[1:]}]} if is_old else {"cells": cells}
    whole = {"nbformat": 3 if is_old else 4, "nbformat_minor": 0, **body, "metadata": {"cells": "/"}}
    return json.dumps(whole, **layout).replace('"/"', r'"\/"').replace("1e-05", "1.0E-5").encode()


NOTEBOOKS = {
    "Jupyter": lambda text: saved(text, indent=1, ensure_ascii=False) + b"\n",
    "escapes": lambda text: saved(text.replace("é", "😀"), indent="\t"),
    "one row of JSON": lambda text: saved(text, separators=(",", ":")),
    "strings": lambda text: saved(text, lines=str),
    "Windows": lambda text: codecs.BOM_UTF8 + saved(text, indent=2).replace(b"\n", b"\r\n"),
    "CRLF in a cell": lambda text: saved(text.replace("\n", "\r\n"), lines=str),
    "nbformat 3": lambda text: saved(text, is_old=True, indent=1),
    "nbformat 3, no line ends": lambda text: saved(text, str.splitlines, is_old=True, indent=1),
    "magics": lambda text: saved(f"%%time\n!ls \\\n  -l\n%matplotlib inline\n{text}"),
    "a timed statement": lambda text: saved(text.replace("print", "%time print")),
    "a timed value": lambda text: saved(text.replace("print", "shown = %time print")),
    "an indented cell": lambda text: saved("  " + text.replace("\n", "\n  ")),
    "a written file": lambda text: saved(f"%%writefile train.py\n{SETUP}{text}"),
}


def once(folder):
    (found,) = rewrites(lint(folder), True, Path.read_bytes)
    return found


@pytest.mark.parametrize("way", SCRIPTS)
def test_a_script_keeps_its_bytes(way, tmp_path):
    (tmp_path / "a.py").write_bytes(SCRIPTS[way](SETUP + BROKEN))
    assert once(tmp_path).after == SCRIPTS[way](SETUP + FIXED)


@pytest.mark.parametrize("way", NOTEBOOKS)
def test_a_notebook_keeps_its_bytes(way, tmp_path):
    (tmp_path / "a.ipynb").write_bytes(NOTEBOOKS[way](BROKEN))
    assert once(tmp_path).after == NOTEBOOKS[way](FIXED)


@pytest.mark.parametrize("way", ["no final newline", "BOM", "CRLF", "Latin-1", "other separators"])
@pytest.mark.parametrize(
    "command", [["git", "apply", "-p0"], ["patch", "--binary", "-p0"]], ids=["git", "patch"]
)
def test_a_diff_applies(way, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "my code" / "a.py").parent.mkdir()
    script.write_bytes(SCRIPTS[way](SETUP + BROKEN))
    found = once(tmp_path)
    subprocess.run(command, input=found.diff().encode(errors="surrogateescape"), check=True, timeout=30)
    assert script.read_bytes() == found.after


def test_a_notebook_has_a_diff_for_each_cell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.ipynb").write_text(notebook("md:#", SETUP, SUM.format("")))
    assert once(tmp_path).diff() == (
        f"--- a.ipynb:cell 3\n+++ a.ipynb:cell 3\n@@ -1 +1 @@\n-{SUM.format('')}\n+{FIXED.splitlines()[-1]}\n"
    )


def test_an_import_in_an_earlier_cell_serves(tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook(PRELUDES["sharded"], "rows = len(table.weight)"))
    gathered = "with deepspeed.zero.GatheredParameters(table.weight):\n    rows = len(table.weight)"
    assert once(tmp_path).after.decode() == notebook(PRELUDES["sharded"], gathered)


def test_a_cell_of_one_row_becomes_a_list_of_rows(tmp_path):
    (tmp_path / "a.ipynb").write_bytes(
        saved(PRELUDES["sharded"], indent=1).replace(b'"pass"', b'"len(table.weight)"')
    )
    rows = json.loads(once(tmp_path).after)["cells"][-1]["source"]
    assert rows == ["with deepspeed.zero.GatheredParameters(table.weight):\n", "    len(table.weight)"]


def test_unsafe_fixes_wait_to_be_asked_for(tmp_path):
    (tmp_path / "a.py").write_text(rule("GL109").flagged[0])
    (tmp_path / "b.py").write_text(rule("GL605").flagged[0])
    assert [finding.code for finding in fix(tmp_path, unsafe=False)[-1]] == ["GL109"]


def edited(text, *fixes):
    """Each fix is a list of (row, column, end column, content). Gives the new text, and the fixes made."""

    def edit(row, column, end, content):
        return Edit(Span("a.py", None, row, column, row, end, "x = 1" if row == 1 else "y = 2"), content)

    base = rule("GL401").finding("frozen", Span("a.py"))
    findings = [
        replace(base, fix=Fix(str(n), True, tuple(edit(*e) for e in each))) for n, each in enumerate(fixes)
    ]
    found = rewrites(findings, False, lambda _: text.encode())
    return [(each.after.decode(), [int(f.fix.message) for f in each.fixed]) for each in found]


def test_an_overlapping_fix_is_left_whole():
    fixes = [(1, 5, 6, "3")], [(2, 5, 6, "4"), (1, 1, 6, "pass")]
    assert edited("x = 1\ny = 2\n", *fixes) == [("x = 3\ny = 2\n", [0])]


def test_a_shared_edit_is_made_once():
    shared = 1, 1, 1, "import os\n"
    fixes = [shared, (1, 5, 6, "3")], [shared, (2, 5, 6, "4")]
    assert edited("x = 1\ny = 2\n", *fixes) == [("import os\nx = 3\ny = 4\n", [0, 1])]


@pytest.mark.parametrize("text", ["x = 1\ny = 7\n", "x = 1"])
def test_a_stale_fix_is_not_made(text):
    assert edited(text, [(1, 5, 6, "3"), (2, 5, 6, "4")]) == []


def test_a_fix_that_breaks_the_syntax_costs_only_itself():
    assert edited("x = 1\ny = 2\n", [(1, 5, 6, "(")], [(2, 5, 6, "4")]) == [("x = 1\ny = 4\n", [1])]


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"cells": [1, 2, 3]}', b'{"cells": []}', b"\xff"])
def test_a_notebook_that_was_spoiled_since_is_left_alone(content, tmp_path):
    (tmp_path / "a.ipynb").write_bytes(saved(BROKEN))
    assert rewrites(lint(tmp_path), True, lambda _: content) == []


def test_applying_needs_no_libcst():
    program = "import sys, gradlint.fixes.rewrite; sys.exit('libcst' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


@pytest.fixture
def pending(tmp_path):
    (tmp_path / "a.py").write_bytes((SETUP + BROKEN).encode())
    return once(tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_saving_keeps_a_link_and_the_mode(pending, tmp_path):
    real = pending.path.rename(tmp_path / "real")
    real.chmod(0o750)
    pending.path.symlink_to(real)
    pending.save()
    assert pending.path.is_symlink() and real.stat().st_mode & 0o777 == 0o750
    assert contents(tmp_path) == {"a.py": pending.after, "real": pending.after}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("pass"), "changed since"),
        (lambda path: path.chmod(0o444), "read-only"),
        (Path.unlink, "No such file"),
    ],
)
def test_a_file_that_cannot_be_fixed_is_left_alone(spoil, cause, pending, tmp_path):
    spoil(pending.path)
    before = contents(tmp_path)
    with pytest.raises(CannotFix, match=cause):
        pending.save()
    assert contents(tmp_path) == before


def test_a_write_that_runs_out_of_room_loses_nothing(pending, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CannotFix, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            pending.save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == {"a.py": pending.before}


def test_an_interrupted_write_loses_nothing(pending, tmp_path):
    def interrupt(frame, event, function):
        if event == "c_call" and function.__name__ == "fsync":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)
        try:
            pending.save()
        finally:
            sys.setprofile(None)
    assert contents(tmp_path) == {"a.py": pending.before}
