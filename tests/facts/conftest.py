import inspect
import os
import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
from facts.layout import SECOND_ENVIRONMENT, library_of

from gradlint.core import facts

collect_ignore = [SECOND_ENVIRONMENT.name]  # collected only where the command line names it
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")  # before their imports

if find_spec("deepspeed"):  # the second environment has none
    with patch.dict(os.environ, DS_ACCELERATOR="cpu"):  # it picks its device on import
        import deepspeed  # noqa: F401


@pytest.fixture
def fact(request):
    """The fact that the test is named after: "grad-off" in torch.toml for test_torch.py::test_grad_off."""
    library = library_of(request.path)
    name = request.node.originalname.removeprefix("test_").partition("__")[0].replace("_", "-")
    return next(each for each in facts.every() if (each.library, each.id) == (library, name))


@pytest.fixture(scope="session")
def rank():
    """The process of rank.py. It ends when its input is closed."""
    command = [sys.executable, "-m", "facts.rank"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdin=pipe, stdout=pipe) as process:
        yield process


@pytest.fixture
def second_rank():
    """A test that asks for it runs in two processes of one group."""


def pytest_pyfunc_call(pyfuncitem):
    """A test that is marked `on_one_rank` or `on_two_ranks` runs there."""
    if (process := pyfuncitem.funcargs.get("rank")) is None:
        return None
    ranks = 2 if "second_rank" in pyfuncitem.funcargs else 1
    pickle.dump((ranks, str(pyfuncitem.path), pyfuncitem.originalname, _arguments(pyfuncitem)), process.stdin)
    process.stdin.flush()
    if failure := pickle.load(process.stdout):
        pytest.fail(failure, pytrace=False)
    return True


def _arguments(item):
    return {name: item.funcargs[name] for name in inspect.signature(item.obj).parameters}
