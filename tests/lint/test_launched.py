"""Scripts under the settings of their launches. cases/configuration.txt has what is found."""

import os
import re
from random import Random
from unittest.mock import patch

import pytest
from lint.programs import read_cases
from lint.samples import report
from support import lint, lint_here, notebook, write

from gradlint.analysis.driver.units import Judge
from gradlint.lint import run
from gradlint.lint.launched import MOST_RUNS
from gradlint.lint.request import Request

CASES = {name.removeprefix("configuration: "): files for name, files in read_cases()}
TAKEN, UNTAKEN = "a branch that a launch takes is sure", "a branch that no launch takes fails nothing"
WORD, LITERAL = re.compile(r"[^\s=:]+"), re.compile(r""""[^"\n]*"|\b(?:True|False|\d+)\b""")
ODD_WORDS = [
    "-",
    "--",
    "''",
    "[]",
    "{}",
    "null",
    "${",
    "${.}",
    "${model}",
    "$X",
    "+",
    "~",
    "@",
    "/",
    "..",
    "-1",
]
ODD_VALUES = [
    '""',
    '"-"',
    '"--"',
    '"."',
    '"+"',
    "None",
    "-1",
    "[]",
    "[[1]]",
    "{}",
    "unknown",
    "int",
    "b''",
    "...",
]
EDITS = [
    (UNTAKEN, {"run.sh": "python train.py --cut"}),
    (UNTAKEN, {"other.sh": "python train.py --cut"}),
    (TAKEN, {"run.sh": "\n" + "# moved\n" + CASES[TAKEN]["run.sh"]}),
    ("a YAML file that no launch names", {"a.yaml": "loss: {cut: true}"}),
    ("a JSON file in place of the flags", {"probe.json": "{}"}),
    ("Hydra builds a sound model", {"conf/model/plain.yaml": "_target_: lib.nets.Cut"}),
    ("a target that is not known builds an unknown model", {"conf/model/missing.yaml": "defaults: [cut]"}),
    ("LightningCLI with a class in a file", {"fit.yaml": "model: {class_path: probe.Probe}"}),
    ("the project's only accelerate file may be the default", {"ddp.yaml": "distributed_type: MULTI_GPU"}),
]


@pytest.mark.parametrize(("case", "edit"), EDITS, ids=[next(iter(edit)) for _, edit in EDITS])
def test_the_cache_notices_an_edit(case, edit, tmp_path):
    write(tmp_path, {**CASES[case], "pyproject.toml": ""})
    before = report(tmp_path, ".")
    write(tmp_path, edit)
    assert before != report(tmp_path, ".") == report(tmp_path, ".", "--no-cache")


@pytest.mark.parametrize(("case", "row"), [(TAKEN, 2), (UNTAKEN, 1)])
def test_a_finding_names_the_launch(case, row, tmp_path):
    write(tmp_path, CASES[case])
    for named in (tmp_path, tmp_path / "run.sh"):
        (finding,) = lint(named)
        assert finding.related[-1].span.order[:3] == (str(tmp_path / "run.sh"), 0, row)


@pytest.mark.parametrize(("command", "severity"), [(["--cut"], "error"), ([], "possible")])
def test_a_traced_command_is_the_only_launch(command, severity, tmp_path):
    write(tmp_path, CASES[TAKEN])
    (finding,) = run.lint(Request([tmp_path / "train.py"], command=command)).findings
    assert finding.severity.value == severity
    assert all(span.line and span.filename.endswith("train.py") for span in finding.spans)


def test_a_notebook_launches_a_script(tmp_path):
    write(tmp_path, {"train.py": CASES[TAKEN]["train.py"], "a.ipynb": notebook("!python train.py --cut")})
    (finding,) = lint(tmp_path)
    assert (finding.severity.value, finding.related[-1].span.cell) == ("error", 1)


@pytest.mark.parametrize(("flag", "runs"), [("--mode", MOST_RUNS), ("--seed", 2)])
def test_many_launches_cost_few_runs(flag, runs, tmp_path):
    """The last launches are past the limit, and so may pass anything."""
    script = CASES["one launch among many"]["train.py"]
    write(
        tmp_path, {"train.py": script, "run.sh": "".join(f"python train.py {flag} {n}\n" for n in range(500))}
    )
    with patch.object(Judge, "judge_top_level", autospec=True, side_effect=Judge.judge_top_level) as judged:
        (finding,) = lint_here(tmp_path)
    assert (judged.call_count, finding.severity.value) == (runs, "warning")


def test_scrambled_settings_crash_nothing(tmp_path):
    """Any word may turn up in a launch, a configuration or a declaration."""
    random = Random(os.environ.get("GRADLINT_SEED", "0"))
    cases = [files for name, files in read_cases() if name.startswith("configuration:")]
    words = [
        word for files in cases for text in files.values() for word in WORD.findall(text)
    ] + ODD_WORDS * 50
    for number in range(120):
        files = {
            name: (LITERAL if name.endswith(".py") else WORD).sub(
                lambda found, name=name: (
                    random.choice(ODD_VALUES if name.endswith(".py") else words)
                    if random.random() < 0.2
                    else found[0]
                ),
                text,
            )
            for name, text in random.choice(cases).items()
        }
        write(tmp_path / str(number), files)
    assert not [each.message for each in lint(tmp_path) if "Error(" in each.message]
