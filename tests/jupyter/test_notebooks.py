"""Each notebook of notebooks/ shows its fault confirmed, and then fixed; and its saved outputs are current.

With GRADLINT_REFRESH set, the outputs are saved anew.
"""

import os
import re
import sys

import nbformat
import pytest
import torch
from saved_outputs import comparable, to_save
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
REFRESH = "to save them anew, run `GRADLINT_REFRESH=1 pytest tests/jupyter/test_notebooks.py`"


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
    cells = execute(notebook := nbformat.read(path, 4))
    assert f"running on {'cuda' if torch.cuda.is_available() else 'cpu'}" in cells[0].shown
    *faulty, fixed = [cell.shown for cell in cells if re.search("%gradcheck|gradlint run", cell.source)]
    assert [re.findall(r"GL\d+ [\w, -]+(?=:)", text) for text in faulty] == [
        [f"{expected}, confirmed"] for expected in EXPECTED[name]
    ]
    assert re.search(r"Traced [1-9].* No fault found", fixed), fixed
    current = to_save(notebook)
    if os.environ.get("GRADLINT_REFRESH"):
        nbformat.write(current, path)
    if sys.version_info >= (3, 11):  # an older one gives a traced line no columns
        assert comparable(nbformat.read(path, 4)) == comparable(current), REFRESH


@pytest.mark.parametrize("name", EXPECTED)
def test_no_saved_output_has_a_path(name):
    assert not re.findall(r"(?<![\w<.:/])/[\w.-]+/", "\n".join(comparable(saved(name))))


def saved(name):
    return nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        (r"loss 3\.\d+", "loss 12.5", False),
        (r"[▁-█]", "▃", False),
        (r"border-bottom:\d+px solid\\", r"border-bottom:7px solid\\", False),
        ("running on cpu", "running on cuda", False),
        ("4 learning", "5 learning", True),
        (r"In\[3\]:3:11", "In[3]:3:12", True),
        ("flex-wrap:wrap", "flex-wrap:nowrap", True),
    ],
)
def test_only_what_differs_between_machines_is_ignored(old, new, counts):
    edited, edits = re.subn(old, new, nbformat.writes(tour := saved("00-tour")))
    assert edits and (comparable(nbformat.reads(edited, 4)) != comparable(tour)) == counts
