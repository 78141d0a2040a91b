"""The baseline: old findings are hidden wherever they move, and new ones are not."""

import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lint.samples import FROZEN, NO_ZERO_GRAD, SETUP, USE, codes, found, invoke
from support import notebook, write

from gradlint.core.data import BadFile
from gradlint.core.settings import BASELINE
from gradlint.lint.baseline import Baseline

FORMAT_1 = """{
  "format": 1,
  "findings": [
    {"file": "src/a.py", "scope": "", "code": "GL401", "severity": "error", "cause": "p.grad.norm", \
"line": "norms = [p.grad.norm() for p in model.parameters()]", "after": "model.requires_grad_(False)"}
  ]
}
"""


def accept(folder, *args):
    assert invoke(folder, "--write-baseline", *args).exit_code == 0


def function(name):
    return f"def {name}(\n    model,\n):\n    model.requires_grad_(False)\n    {USE}"


@pytest.fixture
def project(tmp_path):
    write(tmp_path, {".git/HEAD": "", "src/a.py": FROZEN})
    accept(tmp_path)
    return tmp_path


def test_format_1_is_written_and_read(project):
    assert (project / BASELINE).read_text() == FORMAT_1
    for saved in (
        FORMAT_1.encode(),
        FORMAT_1.replace("\n", "\r\n").encode("utf-8-sig"),
        FORMAT_1.encode("utf-16"),
    ):
        (project / BASELINE).write_bytes(saved)
        done = invoke(project / "src", "a.py")
        assert done.exit_code == 0
        assert "The baseline hides 1 finding" in done.stdout
    assert codes(project, "--no-baseline") == ["GL401"]


@pytest.mark.parametrize(
    "text",
    [
        "# A header\n\n" + SETUP + "x = 1\n" + USE,
        SETUP + "if model:\n    " + USE.strip() + "  # why\n",
        SETUP + "norms = [\n    p.grad.norm()\n    for p in model.parameters()\n]\n",
        SETUP + USE.replace("norms", "sizes"),
        SETUP + "def show():\n    " + USE + "show()\n",
    ],
    ids=["moved", "indented", "reformatted", "edited", "moved into a function"],
)
def test_an_old_finding_stays_hidden(text, project):
    write(project, {"src/a.py": text})
    assert codes(project) == []
    assert codes(project, "--no-baseline") == ["GL401"]


def test_a_renamed_file_keeps_its_entries_and_a_copy_gets_none(project):
    write(project, {"src/b.py": FROZEN})
    assert found(project) == ["src/b.py:4 GL401"]
    (project / "src/a.py").unlink()
    assert found(project) == []


def test_of_two_equal_lines_the_new_one_is_reported(tmp_path):
    write(tmp_path, {"a.py": function("old")})
    accept(tmp_path)
    write(tmp_path, {"a.py": function("new") + function("old")})
    assert found(tmp_path) == ["a.py:5 GL401"]


def test_cells_may_be_reordered(tmp_path):
    cells = [function("one"), "md: text", function("two")]
    write(tmp_path, {"a.ipynb": notebook(*cells)})
    accept(tmp_path)
    before = (tmp_path / BASELINE).read_text()
    write(tmp_path, {"a.ipynb": notebook("x = 1", *reversed(cells))})
    assert found(tmp_path) == []
    accept(tmp_path)
    assert (tmp_path / BASELINE).read_text() == before
    write(tmp_path, {"a.ipynb": notebook(cells[2], function("three"), cells[0])})
    assert found(tmp_path) == ["a.ipynb:2:5 GL401"]


def test_a_possible_fault_that_becomes_certain_is_new(tmp_path):
    write(tmp_path, {"a.py": USE})
    accept(tmp_path)
    assert codes(tmp_path) == []
    write(tmp_path, {"a.py": FROZEN})
    assert codes(tmp_path) == ["GL401"]


def test_writing_keeps_what_it_did_not_look_for_and_drops_what_is_fixed(project):
    write(project, {"b.py": NO_ZERO_GRAD})
    accept(project, "b.py")
    accept(project, "--select", "GL5")
    assert codes(project) == []
    write(project, {"src/a.py": SETUP})
    accept(project)
    assert [each["code"] for each in json.loads((project / BASELINE).read_text())["findings"]] == ["GL501"]


def test_a_baseline_elsewhere(tmp_path):
    write(tmp_path, {"a.py": FROZEN, "gradlint.toml": 'baseline = "ci/known.json"'})
    assert "`--write-baseline` makes one" in invoke(tmp_path).stderr
    accept(tmp_path)
    assert codes(tmp_path) == codes(tmp_path, "--isolated", "--baseline", "ci/known.json") == []
    assert codes(tmp_path, "--isolated") == ["GL401"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<<<<<<< HEAD\n" + FORMAT_1, "is not valid JSON"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "has format 2"),
        (FORMAT_1.replace('"scope": ""', '"scope": 1'), "has damaged `findings`"),
    ],
    ids=["conflict", "newer", "damaged"],
)
def test_an_unusable_baseline_is_named_and_kept(text, cause, project):
    write(project, {BASELINE: text})
    for done in (invoke(project), invoke(project, "--write-baseline")):
        assert done.exit_code == 2
        assert cause in done.stderr
    assert (project / BASELINE).read_text() == text


@pytest.mark.parametrize(("error", "status"), [(OSError(28, "No space left"), 2), (KeyboardInterrupt(), 130)])
def test_a_failed_write_leaves_the_old_baseline(error, status, project, monkeypatch):
    def fail(descriptor):
        raise error

    write(project, {"src/b.py": NO_ZERO_GRAD})
    monkeypatch.setattr(os, "fsync", fail)
    assert invoke(project, "--write-baseline").exit_code == status
    assert (project / BASELINE).read_text() == FORMAT_1
    assert not list(project.glob("*.tmp"))


SPLICES = st.tuples(
    st.integers(0, len(FORMAT_1)),
    st.integers(0, 12),
    st.binary(max_size=3) | st.sampled_from([b"[", b"null", b"\\u0000", b"\\ud800", b"../", b"{}", b'"']),
)


@settings(
    derandomize=True, max_examples=600, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(SPLICES)
def test_any_damage_is_refused_or_survives_a_round_trip(tmp_path, splice):
    (start, length, new), whole, path = splice, FORMAT_1.encode(), tmp_path / BASELINE
    path.write_bytes(whole[:start] + new + whole[start + length :])
    try:
        baseline = Baseline.read(path)
    except BadFile as error:
        assert BASELINE in str(error)
    else:
        baseline.write()
        assert len(Baseline.read(path).match(baseline.entries)) == len(baseline.entries)
