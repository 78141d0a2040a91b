"""Standard input, pipes, terminals and signals, and the options for CI and for fixing."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from lint.samples import FROZEN, NO_ZERO_GRAD, SETUP, found, invoke
from support import in_a_terminal, notebook, write

COMMAND = [sys.executable, "-m", "gradlint"]
LOOP = SETUP + "for p in model.parameters():\n    p.grad.mul_(2)\n"
GUARDED = (
    SETUP + "for p in model.parameters():\n    if p.grad is None:\n        continue\n    p.grad.mul_(2)\n"
)


def test_colour_only_in_a_terminal_and_not_with_no_color(tmp_path):
    write(tmp_path, {"a.py": FROZEN})
    assert "\x1b[" in in_a_terminal(tmp_path)[1]
    for text in (in_a_terminal(tmp_path, NO_COLOR="1")[1], invoke(tmp_path).stdout):
        assert "GL401" in text
        assert "\x1b" not in text


def test_a_long_run_shows_progress_and_ctrl_c_ends_it_quietly(tmp_path):
    def interrupt(process, text):
        if "[" in text and not sent:
            os.killpg(process.pid, signal.SIGINT)
            sent.append(time.monotonic())

    sent = []
    write(tmp_path, {f"m{n}.py": NO_ZERO_GRAD * 100 for n in range(300)})
    status, text = in_a_terminal(tmp_path, interrupt)
    assert (status, "/300" in text) == (130, True)
    assert time.monotonic() - sent[0] < 15
    assert "\n" not in text
    assert text.endswith(" \r")


def test_progress_does_not_wait_for_a_file_to_be_done(tmp_path):
    def interrupt(process, text):
        if "0:00:02" in text:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    write(tmp_path, {"a.py": NO_ZERO_GRAD * 10_000})
    assert "\rjudging [--------------------] 0/1 0:00:02" in in_a_terminal(tmp_path, interrupt)[1]


def test_a_closed_pipe_is_silent(tmp_path):
    write(tmp_path, {"a.py": FROZEN})
    with subprocess.Popen(COMMAND, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_link_loops_are_not_followed(tmp_path):
    write(tmp_path, {"src/a.py": FROZEN})
    (tmp_path / "src/up").symlink_to(tmp_path)
    (tmp_path / "self.py").symlink_to("self.py")
    assert found(tmp_path) == ["self.py:1 GL001", "src/a.py:4 GL401"]


def test_standard_input_stands_in_for_a_file_of_the_project(tmp_path):
    write(tmp_path, {"a.py": "x = 1", "models.py": SETUP, "gradlint.toml": 'exclude = ["old.py"]'})
    text = "from models import model\n" + FROZEN.splitlines()[-1]
    assert found(tmp_path) == []
    assert found(tmp_path, "--stdin-filename", "a.py", "-", input=text) == ["a.py:2 GL401"]
    assert found(tmp_path, "--stdin-filename", "new.py", input=text) == ["new.py:2 GL401"]
    assert found(tmp_path, "--stdin-filename", "a.py", input=f"{text}  # noqa: GL401") == []
    assert found(tmp_path, "--stdin-filename", "old.py", "--force-exclude", input=text) == []
    assert found(tmp_path, "--stdin-filename", "a.ipynb", input=notebook("", FROZEN)) == ["a.ipynb:2:4 GL401"]
    assert found(tmp_path, "-", input=FROZEN) == ["-:4 GL401"]
    assert found(tmp_path) == []


def test_statistics_and_exit_zero(tmp_path):
    write(tmp_path, {"a.py": FROZEN, "b.py": FROZEN, "c.py": NO_ZERO_GRAD})
    done = invoke(tmp_path, "--statistics")
    assert [row.split()[:2] for row in done.stdout.splitlines()[:2]] == [["2", "GL401"], ["1", "GL501"]]
    assert json.loads(invoke(tmp_path, "--statistics", "--output-format=json").stdout)[0]["count"] == 2
    assert (done.exit_code, invoke(tmp_path, "--exit-zero").exit_code) == (1, 0)
    assert invoke(tmp_path, "--exit-zero", "--select", "XX").exit_code == 2


def test_diff_changes_nothing_and_fix_makes_only_safe_fixes(tmp_path):
    write(tmp_path, {"a.py": LOOP, "b.py": FROZEN})
    shown = invoke(tmp_path, "--diff")
    assert (shown.exit_code, shown.stderr) == (1, "Would fix 1 finding, and 1 more with `--unsafe-fixes`.\n")
    assert "+    if p.grad is None:" in shown.stdout
    assert (tmp_path / "a.py").read_text() == LOOP
    assert found(tmp_path, "--fix") == ["b.py:4 GL401"]
    assert [(tmp_path / name).read_text() for name in ("a.py", "b.py")] == [GUARDED, FROZEN]
    done = invoke(tmp_path, "--fix", "--unsafe-fixes", "--exit-non-zero-on-fix")
    assert (done.exit_code, done.stdout) == (1, "All checks passed!\nFixed 1 finding.\n")
    assert invoke(tmp_path, "--diff", "--unsafe-fixes").exit_code == 0


def test_fixing_standard_input_prints_the_file(tmp_path):
    write(tmp_path, {"a.py": "x = 1\n"})
    for text in (LOOP, GUARDED):
        done = invoke(tmp_path, "--fix", "--stdin-filename", "a.py", input=text)
        assert (done.exit_code, done.stdout) == (0, GUARDED)
    assert (tmp_path / "a.py").read_text() == "x = 1\n"


@pytest.mark.parametrize("obstacle", ["not named", "suppressed", "in the baseline", "read-only"])
def test_what_is_left_unfixed(obstacle, tmp_path):
    helper = "def scale(model):\n    for p in model.parameters():\n        p.grad.mul_(2)\n"
    comment = "# gradlint: file-ignore\n" * (obstacle == "suppressed")
    write(tmp_path, {"a.py": f"{comment}{SETUP}import lib\nlib.scale(model)\n", "lib.py": helper})
    if obstacle == "in the baseline":
        invoke(tmp_path, "--write-baseline")
    (tmp_path / "lib.py").chmod(0o444 if obstacle == "read-only" else 0o644)
    done = invoke(tmp_path, "--fix", "a.py" if obstacle == "not named" else ".")
    assert (tmp_path / "lib.py").read_text() == helper
    assert done.exit_code == (obstacle in ("not named", "read-only"))
    assert ("was not fixed, because it is read-only" in done.stderr) == (obstacle == "read-only")
