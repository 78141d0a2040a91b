"""A cached run says what an uncached one would, whatever has changed in between."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from lint.programs import read_cases
from lint.samples import FROZEN, SETUP, USE, codes, report
from support import CASES, ROOT, lint, write

from gradlint.lint.cache import ENTRIES, FOLDER

SCRIPT = """
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments
import acme, helper
(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = AutoModelForCausalLM.from_pretrained("m")
helper.look(model)
acme.off()
"""
PROJECT = {
    "train.py": SCRIPT,
    "src/helper.py": "def look(model):\n    return model.get_input_embeddings().weight.sum()\n",
    "run.sh": "deepspeed train.py --deepspeed .hidden/ds.json",
    ".hidden/ds.json": '{"zero_optimization": {"stage": 3}}',
    "gradlint.toml": 'facts = ["acme.toml"]',
    "acme.toml": 'format = 1\npackages = ["acme"]\n',
}
EDITS = {
    "an imported file": {"src/helper.py": PROJECT["src/helper.py"].replace("weight", "wxight")},
    "a module that hides another": {"helper.py": "def look(model): ..."},
    "a launch file": {"run.sh": "python train.py"},
    "a new launch file": {"other.sh": "python train.py"},
    "a configuration": {".hidden/ds.json": '{"zero_optimization": {"stage": 2}}'},
    "the settings": {"gradlint.toml": "zero-stage = 2"},
    "own facts": {"acme.toml": PROJECT["acme.toml"] + '[[fact]]\neffect = "grad-off"\ncalls = ["acme.off"]'},
    "what git ignores": {".gitignore": "run.sh"},
    "a comment": {"train.py": SCRIPT + "# gradlint: file-ignore"},
}


@pytest.mark.parametrize("named", [".", "train.py"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_shows_even_with_the_old_time(edit, named, tmp_path):
    write(tmp_path, PROJECT)
    before = report(tmp_path, named)
    assert before == report(tmp_path, named)
    write(tmp_path, EDITS[edit])
    for name in EDITS[edit]:
        os.utime(tmp_path / name, ns=(0, (tmp_path / "gradlint.toml").stat().st_mtime_ns))
    assert before != report(tmp_path, named) == report(tmp_path, named, "--no-cache")


def test_a_new_pin_shows(tmp_path):
    files = next(
        files
        for _, files in read_cases()
        if "transformers==4" in files.get("requirements.txt", "") and "GL706" in files["train.py"]
    )
    write(tmp_path, {"train.py": files["train.py"]})
    assert codes(tmp_path) == []
    (tmp_path / "requirements-gpu.txt").write_text(files["requirements.txt"], encoding="utf-16")
    assert "GL706" in codes(tmp_path)


def test_an_edit_to_the_rules_shows(tmp_path):
    for name in ("gradlint", "rules"):
        shutil.copytree(ROOT / name, tmp_path / name)
    write(tmp_path, {"project/a.py": FROZEN})
    command = [sys.executable, "-m", "gradlint", "project"]
    assert b"frozen parameters" in subprocess.run(command, cwd=tmp_path, capture_output=True).stdout
    (rule,) = (tmp_path / "rules").glob("GL401*")
    rule.write_text(rule.read_text().replace("frozen parameters", "chilly parameters"))
    assert b"chilly parameters" in subprocess.run(command, cwd=tmp_path, capture_output=True).stdout


@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir()))
def test_findings_come_back_whole_from_either_level(case, tmp_path):
    shutil.copytree(CASES / case / "broken", tmp_path, dirs_exist_ok=True, ignore=lambda *_: [FOLDER])
    first = repr(lint(tmp_path))
    assert repr(lint(tmp_path)) == first
    write(tmp_path, {"new.py": ""})
    assert repr(lint(tmp_path)) == first


DAMAGE = {
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "altered": lambda path: path.write_bytes(path.read_bytes().replace(b"grad", b"gxad")),
    "empty": lambda path: path.write_bytes(b""),
    "noise": lambda path: path.write_bytes(bytes(range(256))),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_does_no_harm(damage, tmp_path):
    write(tmp_path, {"a.py": FROZEN})
    before = report(tmp_path)
    entries = list((tmp_path / FOLDER / ENTRIES).iterdir())
    assert len(entries) == 3
    for path in entries:
        assert any([*map(json.loads, path.read_text().split("\n")[1:])])  # data only
        DAMAGE[damage](path)
    assert report(tmp_path) == report(tmp_path) == before


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path):
    write(tmp_path, {"a.py": FROZEN, FOLDER: "a file"})
    assert codes(tmp_path) == codes(tmp_path, "--cache-dir", "/proc/gradlint") == ["GL401"]


def test_where_it_is_kept(tmp_path):
    write(tmp_path, {"src/a.py": FROZEN, ".git/HEAD": ""})
    codes(tmp_path, "--no-cache")
    codes(tmp_path, env={"GRADLINT_CACHE_DIR": "elsewhere"})
    assert sorted(path.name for path in tmp_path.iterdir()) == [".git", "elsewhere", "src"]
    codes(tmp_path / "src")
    assert (tmp_path / FOLDER / ".gitignore").read_text() == "*\n"


def test_runs_at_once(tmp_path):
    write(tmp_path, {f"m{n}.py": SETUP + "\n" * n + USE for n in range(20)})
    command = [sys.executable, "-m", "gradlint", "--output-format=json"]
    runs = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(3)]
    expected = report(tmp_path, "--no-cache")
    assert [json.loads(run.communicate()[0]) for run in runs] == [expected] * 3
    assert report(tmp_path) == expected


def test_an_unchanged_project_is_not_analysed(tmp_path):
    def starts_a_worker():
        probe = (
            "import psutil, gradlint.cli.commands as c\ntry: c.command(['-o', 'out'])\n"
            "finally: print(bool(psutil.Process().children()))"
        )
        return subprocess.run([sys.executable, "-c", probe], cwd=tmp_path, capture_output=True).stdout.split()

    write(tmp_path, {"a.py": FROZEN, "b.py": "x = 1"})
    assert [starts_a_worker(), starts_a_worker()] == [[b"True"], [b"False"]]
