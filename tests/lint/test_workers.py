"""The workers, and the limit on nesting that spares them."""

import resource
import subprocess
import sys
import time

import psutil
import pytest
from lint.samples import FROZEN, found, report
from support import notebook, write

from gradlint.syntax.nesting import DEEPEST, too_deep_at

SHAPES = {
    "lists": lambda n: "x = " + "[" * n + "]" * n,
    "a sum": lambda n: "x = " + "a + " * n + "a",
    "a sum over rows": lambda n: "x = (" + "a +\n" * n + "a)",
    "signs": lambda n: "x = " + "-" * n + "a",
    "a chain": lambda n: "x = a" + ".b()" * (n // 2),
    "lambdas": lambda n: "x = " + "lambda: " * n + "a",
    "branches": lambda n: "if a:\n    pass\n" + "elif a:\n    pass\n" * n,
}


def capped(folder):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-m", "gradlint", "--output-format=concise"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=cap)
    assert (done.returncode, done.stderr) == (1, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_limit_is_told_from_the_text(shape):
    assert too_deep_at(SHAPES[shape](DEEPEST - 10)) is None
    assert too_deep_at(SHAPES[shape](DEEPEST + 10))


def test_long_flat_code_is_not_deep():
    many = DEEPEST * 2
    for text in (
        "x = [" + "-a.b(), " * many + "]",
        "x = a + b\n" * many,
        f"x = '{'(' * many}'  # {'+' * many}",
    ):
        assert too_deep_at(text) is None


def test_deeper_than_python_accepts_is_checked(tmp_path):
    write(tmp_path, {"a.py": FROZEN + SHAPES["lists"](300), "b.py": FROZEN + SHAPES["a sum"](1000)})
    assert found(tmp_path) == ["a.py:4 GL401", "b.py:4 GL401"]


def test_past_the_limit_the_refusal_is_quick_and_costs_one_file(tmp_path):
    write(tmp_path, {f"deep{n}.py": make(200_000) for n, make in enumerate(SHAPES.values())})
    write(tmp_path, {"n.ipynb": notebook(SHAPES["lists"](200_000), FROZEN)})
    *deep, cell, fault, _, _ = capped(tmp_path)
    assert ["nested more than 10,000 levels" in line for line in (*deep, cell)] == [True] * (len(SHAPES) + 1)
    assert fault.startswith("n.ipynb:cell 2:4:10: GL401")


def test_nesting_that_kills_the_parser_costs_one_file(tmp_path):
    write(tmp_path, {"a.py": f"x = f'{{{'a + ' * 200_000}a}}'\nx.backward()", "b.py": FROZEN})
    lost, fault, *_ = capped(tmp_path)
    assert "the parser's process died on it" in lost or "nested too deeply" in lost
    assert fault.startswith("b.py:4:10: GL401")


def test_a_killed_worker_costs_one_file_and_is_not_remembered(tmp_path):
    write(tmp_path, {"a.py": "x = f(1)\n" * 10_000, "b.py": FROZEN})
    command = [sys.executable, "-m", "gradlint", "--output-format=concise", "--jobs=1"]
    with psutil.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        while not (workers := process.children()):
            time.sleep(0.005)
        workers[0].kill()
        lost, fault, *_ = process.stdout.read().splitlines()
    assert lost == "a.py:1:1: GL001 error: this file cannot be read: the parser's process died on it (Killed)"
    assert fault.startswith("b.py:4:10: GL401")
    assert found(tmp_path) == ["b.py:4 GL401"]


def test_one_worker_and_several_agree(tmp_path):
    padding = f"x = '{'a' * 300_000}'\n"
    write(tmp_path, {f"m{n}.py": "\n" * n + FROZEN + padding for n in range(8)})
    before = len(psutil.Process().children())
    several = report(tmp_path, "--no-cache", "--jobs=3")
    assert len(psutil.Process().children()) > before + 1
    assert len(several) == 8
    assert several == report(tmp_path, "--no-cache", "--jobs=1")
