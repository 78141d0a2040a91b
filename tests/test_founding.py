"""The founding faults in cases/: each broken program, and its fixed twin, linted and really run."""

import shutil
from pathlib import Path

import pytest
from support import CASES, lint, traced

from gradlint.core.data import tomllib

# The code, and what the evidence must say.
EXPECTED = {
    "adapters-encoder-decoder": ("GL301", "0 of 93 parameters"),
    "frozen-grad-loop": ("GL401", "None on 20 of 21 parameters, 20 of them frozen: `model.layers.0"),
    "generate-in-encode": ("GL201", "no-grad region of `generate()` reached the loss"),
    "generate-opaque-model": ("GL201", "was added to the loss, as a term that reached no parameter"),
    "grad-under-zero": ("GL402", "1 not frozen: `module.model.embed_tokens.weight`"),
    "lora-out-proj-crash": ("GL701", "8 of 8 trainable parameters: `visual.0.attn.out_proj.lora_A"),
    "lora-out-proj-silent": ("GL701", "8 of 16 trainable parameters"),
    "zero3-embedding": ("GL801", "shape [0] in place of [48, 16]"),
}
every_case = pytest.mark.parametrize("name", EXPECTED)


def describe(name):
    return tomllib.loads((CASES / name / "case.toml").read_text())


def is_culprit(case, filename, row):
    line = Path(filename).read_text().splitlines()[row - 1]
    return any(Path(filename).name == mark["file"] and mark["text"] in line for mark in case["culprit"])


def run(name, twin, folder, *options):
    case = describe(name)
    if "deepspeed" in case["needs"]:
        pytest.importorskip("deepspeed")
    shutil.copytree(CASES / name / twin, folder, dirs_exist_ok=True)
    return traced(folder, *options, case["entry"], *case.get("args", ()), ranks=case.get("ranks", 0))


@every_case
def test_linter(name, tmp_path):
    case = describe(name)
    shutil.copytree(CASES / name, tmp_path / name)
    findings = lint(tmp_path / name / "broken")
    assert [finding.code for finding in findings if finding.fails] == [EXPECTED[name][0]] * case["static"]
    assert all(is_culprit(case, finding.span.filename, finding.span.row) for finding in findings)
    assert not any(finding.fails for finding in lint(tmp_path / name / "fixed"))


@every_case
@pytest.mark.parametrize("options", [(), ("--no-lint",)], ids=["both halves", "tracer alone"])
def test_broken_run(name, options, tmp_path):
    done, (finding,) = run(name, "broken", tmp_path, *options)
    assert (finding["code"], finding["verdict"]) == (EXPECTED[name][0], "confirmed")
    assert EXPECTED[name][1] in finding["evidence"]
    assert is_culprit(describe(name), finding["filename"], finding["location"]["row"])
    assert done.returncode == 1


@every_case
def test_fixed_run(name, tmp_path):
    done, findings = run(name, "fixed", tmp_path)
    assert {finding["verdict"] for finding in findings} <= {"refuted"}
    assert done.returncode == 0, done.stderr
