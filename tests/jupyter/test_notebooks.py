"""Each notebook of notebooks/ shows its fault confirmed, and then fixed."""

import re

import nbformat
import pytest
import torch
from support import ROOT

EXPECTED = {
    "00-tour": ["GL201 warning"],
    "01-generate-in-loss": ["GL201 error"],
    "02-zero3-partitioned-weight": ["GL801 error"],
    "03-grad-of-frozen": ["GL401 warning"],
    "04-grad-under-deepspeed": ["GL402 error"],
    "05-lora-out-proj": ["GL701 error", "GL701 warning"],
    "06-nothing-trains": ["GL301 error"],
}


def test_every_notebook_is_tested():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == EXPECTED.keys()


@pytest.mark.xdist_group("notebooks")  # or a second worker would wait while DeepSpeed compiles its operators
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * name.startswith(("02", "04"))) for name in EXPECTED],
)
def test_notebook(name, execute):
    path = ROOT / "notebooks" / f"{name}.ipynb"
    if "deepspeed" in path.read_text():
        pytest.importorskip("deepspeed")
    cells = execute(nbformat.read(path, 4))
    assert f"running on {'cuda' if torch.cuda.is_available() else 'cpu'}" in cells[0].shown
    *faulty, fixed = [cell.shown for cell in cells if re.search("%gradcheck|gradlint run", cell.source)]
    assert [re.findall(r"GL\d+ [\w, -]+(?=:)", text) for text in faulty] == [
        [f"{expected}, confirmed"] for expected in EXPECTED[name]
    ]
    assert re.search(r"Traced [1-9].* No fault found", fixed), fixed
