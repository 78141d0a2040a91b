"""Naming one file, as the hook does, gives the findings that a run over the project has for it."""

from pathlib import Path

import pytest
from lint.programs import read_cases
from support import lint, write

from gradlint.lint.request import Request
from gradlint.sources.dependants import Dependants
from gradlint.sources.project import Project

CUT = "def score(net, x):\n    return net(x).detach().sum()\n"
TRAIN = """
import torch
{imports}
net = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
{call}(net, torch.ones(2)).backward()
optimizer.step()
"""
# How the script gets at `score` in lib/losses.py: its import, its call, and other files.
WAYS = {
    "from": ("from lib.losses import score", "score", {}),
    "import": ("import os, lib.losses", "lib.losses.score", {}),
    "alias": ("import lib.losses as l", "l.score", {}),
    "submodule": ("from lib import losses", "losses.score", {}),
    "brackets": ("from lib.losses import (  # (sic)\n    score as s,\n)", "s", {}),
    "continued": ("from lib.losses \\\n    import \\\n    score", "score", {}),
    "package": ("from lib import s", "s", {"lib/__init__.py": "from .losses import score as s"}),
    "attribute": ("import lib", "lib.score", {"lib/__init__.py": "from .losses import *"}),
    "inner module": ("import lib", "lib.losses.score", {"lib/__init__.py": "from . import losses"}),
    "stars": (
        "from lib import *",
        "score",
        {"lib/__init__.py": "from .every import *", "lib/every.py": "from lib.losses import score"},
    ),
    "made of it": (
        "from lib import total",
        "total",
        {"lib/__init__.py": "from .losses import score\ndef total(*given):\n    return score(*given)"},
    ),
    "from above": (
        "from lib.deep.more import total",
        "total",
        {
            "lib/__init__.py": "from .losses import score",
            "lib/deep/more.py": "def total(*given):\n    from .. import score\n    return score(*given)",
        },
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_caller_is_found(way, tmp_path):
    imports, call, others = WAYS[way]
    script = TRAIN.format(imports=imports, call=call)
    write(tmp_path, {"gradlint.toml": "", "lib/losses.py": CUT, "train.py": script, **others})
    assert [finding.code for finding in lint(tmp_path / "lib/losses.py")] == ["GL101"]


def test_a_script_is_found_by_a_file_that_hydra_composes(tmp_path):
    script = 'import hydra\nhydra.main(config_path="conf", config_name="config")(print)'
    files = {"gradlint.toml": "", "conf/model/small.yaml": "width: 1", "train.py": script, "other.py": ""}
    write(tmp_path, files)
    named = tmp_path / "conf/model/small.yaml"
    assert Dependants(Project(Request([named]).settings(named))).of([named]) == {tmp_path / "train.py"}


def test_a_package_passes_on_only_what_it_has_from_the_file(tmp_path):
    files = {
        "gradlint.toml": "",
        "lib/__init__.py": "from .losses import *\nfrom .data import load\nversion = 1",
        "lib/losses.py": CUT,
        "lib/data.py": "from . import version\ndef load(): ...",
        "other/losses.py": "",
        "other/train.py": "from .losses import score",
        "prepare.py": "import lib\nfrom lib import load\nlib.load()",
    }
    write(tmp_path, files)
    named = tmp_path / "lib/losses.py"
    project = Project(Request([named]).settings(named))
    assert Dependants(project).of([named]) == {named, tmp_path / "lib/__init__.py"}


@pytest.mark.parametrize("files", [pytest.param(f, id=name) for name, f in read_cases() if len(f) > 1])
def test_each_file_of_a_case_alone(files, tmp_path):
    write(tmp_path, {"gradlint.toml": "", **files})
    whole = lint(tmp_path)
    for path in (tmp_path / name for name in files if name.endswith(".py")):
        due = [each for each in whole if any(Path(span.filename) == path for span in each.spans)]
        assert lint(path) == due


def test_an_eval_in_a_helper_is_shown_with_the_call_in_the_loop(tmp_path):
    helper = "def validate(model, batch):\n    model.eval()\n    print(model(batch))\n"
    script = """import torch
from helper import validate
model = torch.nn.Sequential(torch.nn.Linear(4, 1), torch.nn.Dropout())
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.load("batches.pt"):
    optimizer.zero_grad()
    model(batch).mean().backward()
    optimizer.step()
    validate(model, batch)
"""
    write(tmp_path, {"helper.py": helper, "train.py": script})
    (finding,) = lint(tmp_path / "train.py")
    assert (finding.code, finding.span.row, finding.related[0].span.row) == ("GL901", 2, 9)
