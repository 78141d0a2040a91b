"""Settings, comments and the baseline hold in a traced run too, by each of the three doors."""

import runpy

import pytest
from support import gradlint, traced, write

from gradlint import watch

DETACHED = """\
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loss = model(torch.ones(2)).sum().detach(){}
loss.requires_grad = True
loss.backward()
optimizer.step()
"""


@pytest.mark.parametrize("flags", [[], ["--no-lint"]])
def test_run_honours_comments(flags, tmp_path):
    write(tmp_path, {"a.py": DETACHED.format("  # noqa: GL101")})
    done, findings = traced(tmp_path, *flags, "a.py")
    assert (done.returncode, findings) == (0, [])
    done, findings = traced(tmp_path, *flags, "--ignore-noqa", "a.py")
    assert (done.returncode, [each["code"] for each in findings]) == (1, ["GL101"])


def test_run_honours_the_baseline_and_refuses_bad_settings_before_it_starts(tmp_path):
    write(tmp_path, {"a.py": DETACHED.format("") + "print('ran')"})
    gradlint("--write-baseline", cwd=tmp_path)
    assert traced(tmp_path, "a.py")[1] == []
    write(tmp_path, {"gradlint.toml": "ignor = []"})
    done = gradlint("run", "a.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize(
    ("comment", "settings", "expected"),
    [("", "", ["GL101"]), ("  # gradlint: ignore[GL101]", "", []), ("", 'ignore = ["GL1"]', [])],
)
def test_watch(comment, settings, expected, tmp_path, monkeypatch):
    write(tmp_path, {"a.py": DETACHED.format(comment), "gradlint.toml": settings})
    monkeypatch.chdir(tmp_path)
    with watch() as report:
        runpy.run_path(str(tmp_path / "a.py"))
    assert [finding.code for finding in report.findings] == expected
