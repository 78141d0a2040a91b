"""Scripts, notebooks and launch files as people save them."""

import shutil

import pytest
from support import CASES, lint, notebook, write

from gradlint.core.catalog import rule

FAULT = rule("GL401").flagged[0]  # on row 6


def places(findings):
    return [(finding.code, finding.span.cell, finding.span.row) for finding in findings]


@pytest.mark.parametrize(
    "saved",
    [
        FAULT.encode("utf-8-sig"),
        FAULT.replace("\n", "\r\n").encode(),
        FAULT.replace("import torch\n\n", "# coding: latin-1\nimport torch  # é\n").encode("latin-1"),
    ],
    ids=["BOM", "CRLF", "coding line"],
)
def test_scripts_as_saved(saved, tmp_path):
    (tmp_path / "é 训练.py").write_bytes(saved)
    assert places(lint(tmp_path)) == [("GL401", None, 6)]


def test_notebook_rows_survive_magics_and_bad_cells(tmp_path):
    *setup, use = FAULT.strip().splitlines()
    last = f"%%time\n\n!echo \\\n  one\nx = !ls\n%time {use}"
    text = notebook("md: # Title", "%matplotlib inline\n" + "\n".join(setup), "pasted output )", last)
    (tmp_path / "a.ipynb").write_text(text, encoding="utf-8-sig")
    write(tmp_path, {"r.ipynb": notebook("x <- c(", kernelspec={"name": "ir", "language": "R"})})
    skipped, found = lint(tmp_path)
    assert places([skipped, found]) == [("GL003", 3, 1), ("GL401", 4, 6)]
    assert found.span.excerpt == "p.grad.norm()"


def test_a_notebook_can_launch_a_script(tmp_path):
    shutil.copytree(CASES / "zero3-embedding/broken", tmp_path, dirs_exist_ok=True)
    (tmp_path / "run.sh").unlink()
    write(tmp_path, {"go.ipynb": notebook("x = 1\n!deepspeed train.py \\\n  --deepspeed ds_config.json")})
    (found,) = lint(tmp_path)
    assert (found.code, found.severity, found.related[2].span.cell) == ("GL801", "error", 1)
