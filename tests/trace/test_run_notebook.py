"""`gradlint run` on a notebook."""

import json

import pytest
from support import gradlint, notebook, traced, write

SETUP = """import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"""
STEP = "\n\n%%time\n\n%time y = model(torch.ones(2))\ny = y.detach() if cut else y\ny.backward()"


def tagged(text, tags):
    whole = json.loads(text)
    for position, tag in tags.items():
        whole["cells"][position - 1]["metadata"]["tags"] = [tag]
    return json.dumps(whole)


def test_cells_run_as_in_a_kernel_and_leave_nothing_behind(tmp_path):
    cells = notebook(
        "%load_ext gradlint\n%matplotlib inline\n%gradcheck --on\nimport asyncio, pickle, sys, beside",
        "assert 'torch' not in sys.modules\nword = await asyncio.sleep(0, 'awaited')",
        "!echo {word} > shell.txt\n%env WORD=$word\nclass Local: ...\npickle.dumps(Local());",
        "%%capture caught\nprint('hidden')",
        "%%gradcheck\ndisplay(caught.stdout.upper())",
        "%%timeit -n1 -r1 word = 'local'\nword",
        "1 / 0",
        "raise SystemExit('skipped')",
        "%gradcheck",
        "print('last', word)",
    )
    cells = tagged(cells, {7: "raises-exception", 8: "skip-execution"})
    write(tmp_path, {"book/a.ipynb": cells, "book/beside.py": ""})
    env = {"IPYTHONDIR": str(tmp_path / "ipython"), "PYTHONDONTWRITEBYTECODE": "1"}
    done = gradlint("run", "--no-lint", "book/a.ipynb", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("WORD=awaited", "HIDDEN", "last awaited"))
    assert not any(text in done.stdout for text in ("hidden", "gradcheck"))
    assert "ZeroDivisionError" in done.stderr
    assert (tmp_path / "book/shell.txt").read_text() == "awaited\n"
    assert (tmp_path / "book/a.ipynb").read_text() == cells
    assert {path.name for path in tmp_path.rglob("*")} == {"book", "a.ipynb", "beside.py", "shell.txt"}


@pytest.mark.parametrize("options", [[], ["--no-lint"]])
def test_a_finding_is_at_the_cell_and_row_that_the_user_sees(options, tmp_path):
    cells = notebook("md: title", SETUP, "cut = False", STEP, "cut = True", STEP, "print('went on')")
    write(tmp_path, {"book/a.ipynb": cells})
    done, findings = traced(tmp_path, *options, "book/a.ipynb")
    confirmed = [each for each in findings if each["verdict"] == "confirmed"]
    places = [(each["code"], each["filename"], each["cell"], each["location"]["row"]) for each in confirmed]
    assert places == [("GL101", str(tmp_path / "book/a.ipynb"), 6, 6)]
    assert 'last):\n  File "<a.ipynb, cell 6>", line 7, in <module>\n    y.backward()' in done.stderr
    assert (done.returncode, "went on" in done.stdout) == (1, False)


def test_steps(tmp_path):
    loop = "%%capture\nwhile True:\n    model(torch.ones(2)).backward()\n    optimizer.step()"
    write(tmp_path, {"a.ipynb": tagged(notebook(SETUP, loop, "1 / 0"), {2: "raises-exception"})})
    done = gradlint("run", "--no-lint", "--steps", "2", "a.ipynb", cwd=tmp_path)
    assert "Traced 2 backward passes and 2 optimizer steps." in done.stdout
    assert "gradlint: stopped after 2 optimizer steps" in done.stderr
    assert "Traceback" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("ending", "status", "says"),
    [
        ("exit()", 0, ""),
        ("x = (", 1, "SyntaxError"),
        ("!kill -INT {os.getpid()}; sleep 1", 1, "KeyboardInterrupt"),
        ("await asyncio.sleep(0)\nos.kill(os.getpid(), 15)\nawait asyncio.sleep(9)", 1, "SIGTERM"),
    ],
)
def test_a_report_follows_any_ending(ending, status, says, tmp_path):
    write(tmp_path, {"a.ipynb": notebook("import asyncio, os", ending, "print('went on')")})
    done = gradlint("run", "--no-lint", "a.ipynb", cwd=tmp_path)
    assert (done.returncode, says in done.stderr) == (status, True)
    assert "Traced 0 backward passes" in done.stdout


@pytest.mark.parametrize(
    ("text", "says"),
    [("{", "not valid JSON"), (notebook("x <- 1", kernelspec={"language": "R"}), "is R, not Python")],
    ids=["unreadable", "another language"],
)
def test_what_cannot_be_run(text, says, tmp_path):
    write(tmp_path, {"a.ipynb": text})
    done = gradlint("run", "a.ipynb", cwd=tmp_path)
    assert (done.returncode, says in done.stderr) == (2, True)
