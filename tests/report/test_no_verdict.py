"""A run in which nothing was judged never reads like a clean one."""

import json
import threading

import pytest
import torch
from click import unstyle
from lint.samples import invoke
from support import gradlint as command
from support import write
from torch import nn

import gradlint
from gradlint.cli.output import FORMATS
from gradlint.confirm import judge
from gradlint.core.finding import KERNEL, Span
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey
from gradlint.jupyter import answer
from gradlint.report import words
from gradlint.trace.records.meter import Meter

NO_VERDICT = "this run has no verdict"


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(2)).sum().backward()
        optimizer.step()


def only_forward(model):
    model(torch.ones(2))


def with_a_backward_that_raises(model):
    with pytest.raises(RuntimeError, match="scalar outputs"):
        model(torch.ones(2)).backward()


def on_a_thread(model):
    thread = threading.Thread(target=train, args=[model])
    thread.start()
    thread.join()


def compiled(model):
    torch.compile(lambda: model(torch.ones(2)).sum().backward(), backend="eager")()


def in_a_child(model):
    torch.multiprocessing.start_processes(int, start_method="fork")


def with_a_broken_tracer(model):
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Meter, "flush", None)
        train(model)


def watched(*programs):
    with gradlint.watch() as report:
        for program in programs:
            program(nn.Linear(2, 2))
    return report


@pytest.mark.parametrize(
    "program",
    [only_forward, with_a_backward_that_raises, on_a_thread, in_a_child, with_a_broken_tracer],
)
def test_every_format_says_so(program):
    report = watched(program)
    for name, render in FORMATS.items():
        assert NO_VERDICT in render(report.findings, report._trace), name
    assert not any(finding.fails for finding in report.findings)
    assert "No fault found" not in words.summary([], report._trace)  # as with `--min-severity warning`
    with pytest.raises(AssertionError, match=NO_VERDICT):
        report.assert_healthy()


@pytest.mark.parametrize("program", [on_a_thread, compiled, in_a_child])
def test_a_run_that_was_seen_in_part(program):
    report = watched(train, program)
    assert NO_VERDICT not in str(report)
    assert words.summary([], report._trace).endswith("Not all of the run was checked.")


def test_a_run_that_was_seen_is_clean():
    assert str(watched(only_forward, train)).endswith("steps. No fault found.")


def test_a_fault_before_the_first_backward_pass_is_a_verdict():
    with pytest.raises(AttributeError), gradlint.watch() as report:
        nn.Linear(2, 2).weight.grad.norm()
    assert [finding.fails for finding in report.findings] == [True]


def test_one_replay_gives_no_verdict_on_another():
    both = Trace.of_all([Trace(start=Span(KERNEL, 2)), watched(train)._trace])
    (note,) = judge(Survey(), both)
    assert "no gradient was checked in In[2]" in note.message


def test_a_kernel_gets_no_all_clear_from_the_linter_alone(monkeypatch):
    shown = {}
    monkeypatch.setattr(answer, "display", lambda forms, raw: shown.update(forms))
    answer.show([], None, ["In[2] was not replayed."])
    assert ["No gradient was checked." in form for form in shown.values()] == [True, True]


def test_the_exit_status_stays_zero(tmp_path):
    write(tmp_path, {"a.py": "import subprocess, sys\nsubprocess.run([sys.executable, '-c', ''])"})
    done = command("run", "--output-format", "json", "a.py", cwd=tmp_path)
    (note,) = json.loads(done.stdout)
    assert (done.returncode, note["code"], note["filename"]) == (0, "GL005", str(tmp_path / "a.py"))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("files", [{}, {"README.md": "text"}, {"data.json": "{}", "go.sh": "ls"}])
def test_a_lint_of_no_files(form, files, tmp_path):
    write(tmp_path, files)
    done = invoke(tmp_path, "--output-format", form, "--min-severity", "warning")
    assert done.exit_code == 0
    assert "nothing was checked" in unstyle(done.stdout) and "passed" not in done.stdout


def test_no_files_from_python(tmp_path):
    assert [(each.code, each.fails) for each in gradlint.check(tmp_path)] == [("GL004", False)]


def test_launch_files_alone_are_checked_with_their_scripts(tmp_path):
    write(tmp_path, {"gradlint.toml": "", "a.py": "", "scripts/go.sh": "python a.py"})
    assert invoke(tmp_path, "scripts").stdout == "All checks passed!\n"


def test_a_fault_that_is_switched_off_leaves_no_verdict():
    with pytest.raises(AttributeError), gradlint.watch() as report:
        nn.Linear(2, 2).weight.grad.norm()  # gradlint: ignore[GL4]
    with pytest.raises(AssertionError, match="No gradient was checked"):
        report.assert_healthy()
