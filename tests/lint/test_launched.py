"""Scripts under the settings of their launches. cases/configuration.txt has what is found."""

from unittest.mock import patch

import pytest
from lint.programs import read_cases
from lint.samples import report
from support import lint, lint_here, notebook, write

from gradlint.analysis.driver.units import Judge
from gradlint.lint.launched import MOST_RUNS

CASES = {name.removeprefix("configuration: "): files for name, files in read_cases()}
TAKEN, UNTAKEN = "a branch that a launch takes is sure", "a branch that no launch takes fails nothing"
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
    with patch.object(Judge, "judge_top_level", autospec=True, side_effect=Judge.judge_top_level) as run:
        (finding,) = lint_here(tmp_path)
    assert (run.call_count, finding.severity.value) == (runs, "warning")
