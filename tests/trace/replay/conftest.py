import sys

import pytest
from support import ROOT

from gradlint.trace.replay import known

from ..leftovers import without_collector


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """In a folder of its own, and out of sight of other tests' modules and models."""
    monkeypatch.chdir(tmp_path)
    for name, module in list(sys.modules.items()):
        if str(known.variables(module).get("__file__")).startswith(str(ROOT / "tests")):
            monkeypatch.delitem(sys.modules, name)
    with without_collector():
        yield
