"""A file's findings follow from its text and from what it imports, and from nothing else."""

import os
from pathlib import Path
from random import Random

import pytest
from lint.programs import read_cases
from lint.samples import NO_ZERO_GRAD
from support import lint, lint_here, write

from gradlint.analysis.driver import units
from gradlint.lint import run
from gradlint.lint.request import Request
from gradlint.sources.configuration import Configuration

SEED = os.environ.get("GRADLINT_SEED", "0")
CASES = Random(SEED).sample([files for _, files in read_cases()], 150)
SHARED = {
    "setup.py": """
        import torch
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        """,
    "one.py": """
        from setup import model, optimizer
        for x in batches:
            model(x).sum().backward()
            optimizer.step()
        """,
}
SHARED["two.py"] = SHARED["one.py"]
SPARE_LAYER = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1 = nn.Linear(2, 2)
        self.fc2 = nn.Linear(2, 2)
    def forward(self, x):
        return self.fc1(x)
Net()(torch.ones(2)).sum().backward()
"""
UNRELATED = """
from torch import nn
class Other(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc2 = nn.Linear(2, 2)
    def forward(self, x):
        return self.fc2(x)
    def step(self):
        self.zero_grad()
"""


def findings(folder, folders, jobs=1, cache=False):
    """Of one project that holds each case in a folder of its own, by the case's number."""
    request = Request([folder], configuration=Configuration({"cache": cache}), jobs=jobs)

    def place(span):
        name, *rest = Path(span.filename).relative_to(folder).parts
        return folders.index(name), rest, span.order[1:]

    return sorted(
        (
            place(f.span),
            f.code,
            f.severity,
            f.message,
            [(place(r.span), r.message) for r in f.related],
            bool(f.fix),
        )
        for f in run.lint(request).findings
    )


def project(folder, folders):
    for name, files in zip(folders, CASES, strict=True):
        write(folder / name, files)
    return folder


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    folders = [f"case{n:03}" for n in range(len(CASES))]
    folder = project(tmp_path_factory.mktemp("usual"), folders)
    found = findings(folder, folders)
    assert len(found) > len(CASES) / 4
    return folder, folders, found


def test_the_names_and_the_order_of_files(usual, tmp_path):
    _, folders, expected = usual
    shuffled = Random(SEED).sample(folders, len(folders))
    assert findings(project(tmp_path, shuffled), shuffled) == expected


def test_the_number_of_workers(usual, tmp_path):
    _, folders, expected = usual
    write(project(tmp_path, folders), {"padding.py": f"text = '{'a' * 300_000}'"})
    assert findings(tmp_path, folders, jobs=4) == expected


def test_the_cache_and_an_unrelated_file(usual, tmp_path):
    _, folders, expected = usual
    assert findings(project(tmp_path, folders), folders, cache=True) == expected
    assert findings(tmp_path, folders, cache=True) == expected
    write(tmp_path, {f"{name}/aa_unrelated.py": UNRELATED for name in folders})
    assert findings(tmp_path, folders, cache=True) == expected


def test_like_scripts_that_share_a_module_get_like_findings(tmp_path):
    write(tmp_path, SHARED)
    assert [(Path(f.span.filename).name, f.code, f.fails) for f in lint(tmp_path)] == [
        ("one.py", "GL501", True),
        ("two.py", "GL501", True),
    ]


@pytest.mark.parametrize("name", ["a.py", "z.py"])
@pytest.mark.parametrize("is_imported", [False, True])
def test_an_unrelated_class_with_the_same_attribute(name, is_imported, tmp_path):
    write(tmp_path, {"m.py": SPARE_LAYER + f"import {name[0]}" * is_imported, name: UNRELATED})
    assert [f.code for f in lint(tmp_path)] == ["GL306"]


def test_only_a_file_that_rests_on_an_edit_is_judged_again(tmp_path, monkeypatch):
    helpers = "def clear(optimizer):\n    pass\ndef idle():\n    return 1\n"
    write(tmp_path, {"train.py": f"from helpers import clear\n{NO_ZERO_GRAD}    clear(optimizer)\n"})
    judged, judge = [], units.Judge.judge
    monkeypatch.setattr(units.Judge, "judge", lambda j, **k: judged.append(j.file.name) or judge(j, **k))

    def after_writing(text):
        judged.clear()
        write(tmp_path, {"helpers.py": text})
        return [each.code for each in lint_here(tmp_path)], "train.py" in judged

    assert after_writing(helpers) == (["GL501"], True)
    assert after_writing("# A comment moves every row.\n" + helpers.replace("1", "2")) == (["GL501"], False)
    assert after_writing(helpers.replace("pass", "optimizer.zero_grad()")) == ([], True)
