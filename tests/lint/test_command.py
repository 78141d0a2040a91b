"""The linter's command line, and input as people really have it."""

import json
import shutil
import subprocess
import sys

import pytest
from support import CASES, gradlint, lint, write

from gradlint import check
from gradlint.core.catalog import rule

FAULT = rule("GL401").flagged[0]  # on row 6
UNSETTLED = "for p in model.parameters():\n    p.grad.zero_()\n"


def places(findings):
    return [(finding.code, finding.span.cell, finding.span.row) for finding in findings]


@pytest.mark.parametrize(("text", "status"), [("x = 1", 0), (UNSETTLED, 0), (FAULT, 1)])
def test_exit_status(text, status, tmp_path):
    write(tmp_path, {"a.py": text})
    assert gradlint(cwd=tmp_path).returncode == status


@pytest.mark.parametrize("args", [["--no-such"], ["explain", "GL999"], ["run"], ["run", "missing.py"]])
def test_wrong_usage(args, tmp_path):
    done = gradlint(*args, cwd=tmp_path)
    assert done.returncode == 2
    assert "Error:" in done.stderr


def test_formats(tmp_path):
    write(tmp_path, {"src/a.py": FAULT, "src/b.py": UNSETTLED})
    assert gradlint("src", "--min-severity", "warning", cwd=tmp_path).stdout == (
        "GL401 error: this uses `.grad` of frozen parameters, where it is None\n"
        " --> src/a.py:6:10\n"
        "  |\n"
        "6 | norms = [p.grad.norm() for p in model.parameters()]\n"
        "  |          ^^^^^^^^^^^^^ None for a parameter that got no gradient\n"
        "  |\n"
        " --> src/a.py:4:1  frozen here\n"
        f"help: {rule('GL401').help}\n"
        f"unsafe fix: {rule('GL401').fixes['shorten']}\n"
        "\n"
        "Found 1 error.\n"
        "1 fixable with `--fix --unsafe-fixes`.\n"
    )
    concise = gradlint("check", "--output-format", "concise", cwd=tmp_path).stdout.splitlines()
    assert [line.split(": ")[:2] for line in concise] == [
        ["src/a.py:6:10", "GL401 error"],
        ["src/b.py:2:5", "GL401 possible"],
        ["Found 1 error, 1 possible fault."],
        ["[*] 1 fixable with `--fix` (1 more with `--unsafe-fixes`)."],
    ]
    (found,) = json.loads(gradlint("--output-format=json", "src/a.py", cwd=tmp_path).stdout)
    assert found.pop("related")[0].keys() == {"filename", "cell", "location", "end_location", "message"}
    assert [edit["content"] for edit in found.pop("fix")["edits"]] == [" if p.grad is not None"]
    assert found == {
        "code": "GL401",
        "name": "grad-of-frozen",
        "severity": "error",
        "message": rule("GL401").messages["frozen"],
        "filename": str(tmp_path / "src/a.py"),
        "cell": None,
        "location": {"row": 6, "column": 10},
        "end_location": {"row": 6, "column": 23},
        "verdict": "suspected",
        "evidence": None,
    }


def test_rules_and_explain(tmp_path):
    assert "GL201  generate-in-loss" in gradlint("rules", cwd=tmp_path).stdout
    assert "register_hook" in gradlint("explain", "gl402", cwd=tmp_path).stdout


def test_bad_files_cost_only_themselves(tmp_path):
    files = {"syntax.py": "x = 1\ndef f(:\n", "cut.ipynb": '{"cells": [', "list.ipynb": "[]", "ok.py": FAULT}
    write(tmp_path, files)
    (tmp_path / "bytes.py").write_bytes(b"x = 1\ny = 2\nz = '\xff'\n")
    done = gradlint("--output-format", "concise", ".", "gone.py", cwd=tmp_path)
    for expected in (
        "bytes.py:1:1: GL001 error: this file cannot be read: its text cannot be decoded",
        "cut.ipynb:1:1: GL001 error: this file cannot be read: it is not valid JSON",
        "gone.py:1:1: GL001 error: this file cannot be read: no such file",
        "list.ipynb:1:1: GL001 error: this file cannot be read: it is not a notebook",
        "syntax.py:2:1: GL002 error: syntax error",
        "ok.py:6:10: GL401",
    ):
        assert expected in done.stdout
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.parametrize(
    ("case", "named", "count"),
    [
        ("generate-in-encode", "retriever.py", 1),
        ("generate-in-encode", "trainer.py", 1),
        ("generate-in-encode", "train.py", 0),
        ("grad-under-zero", "scripts/zero2.json", 1),
        ("grad-under-zero", "scripts/pretrain.sh", 1),
        ("grad-under-zero", "toy.py", 0),
    ],
)
def test_one_named_file_is_checked_with_its_project(case, named, count, tmp_path):
    shutil.copytree(CASES / case / "broken", tmp_path, dirs_exist_ok=True)
    (tmp_path / ".git").mkdir()
    assert [finding.severity for finding in lint(tmp_path / named)] == ["error"] * count


def test_ignored_folders_are_skipped_unless_named(tmp_path):
    write(tmp_path, {".gitignore": "runs/", "runs/a.py": FAULT, "env/pyvenv.cfg": "", "env/a.py": FAULT})
    (tmp_path / ".git").mkdir()
    assert lint(tmp_path) == []
    assert len(lint(tmp_path / "runs")) == 1


def test_depth_that_python_accepts(tmp_path):
    branches = "".join(f"elif x == {n}:\n    y = {n}\n" for n in range(400))
    write(tmp_path, {"a.py": f"{FAULT}z = {' + '.join(['x'] * 900)}\nif x:\n    pass\n{branches}"})
    assert places(lint(tmp_path)) == [("GL401", None, 6)]


def test_source_cannot_drive_the_terminal(tmp_path):
    write(tmp_path, {"a.py": FAULT.rstrip() + "  # \x1b]0;title\x07\n"})
    output = gradlint(cwd=tmp_path).stdout
    assert "title" in output
    assert not set("\x1b\x07") & set(output)


def test_checked_code_is_never_run(tmp_path, monkeypatch):
    trap = "open('ran', 'w')\n"
    write(tmp_path, {"a.py": "import yaml, helper\n" + FAULT, "helper.py": trap, "yaml.py": trap})
    monkeypatch.chdir(tmp_path)
    assert [finding.code for finding in check("a.py")] == ["GL401"]
    assert not (tmp_path / "ran").exists()


def test_the_command_imports_nothing_from_the_folder_that_it_is_run_in(tmp_path):
    trap = "open('ran', 'w')"
    write(
        tmp_path, {"a.py": FAULT, "run.sh": "accelerate launch --config_file a.yaml a.py", "a.yaml": "a: 1"}
    )
    write(tmp_path, {f"{name}.py": trap for name in ("click", "libcst", "yaml", "difflib")})
    write(tmp_path, {f"m{number}.py": "x = 1" for number in range(40)})  # enough for several workers
    done = subprocess.run([sys.executable, "-m", "gradlint"], cwd=tmp_path, capture_output=True, text=True)
    assert "GL401" in done.stdout, done.stderr
    assert not (tmp_path / "ran").exists()


def test_importing_is_light():
    probe = "import sys; from gradlint import *; print(*sorted({'torch', 'libcst'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "\n"
