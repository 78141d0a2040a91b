import os
from types import FunctionType, MethodType
from unittest.mock import patch

import pytest

from gradlint.core.data import PACKAGE

from ..trace.leftovers import process_state, without_collector


def is_ours(value):
    """The frameworks patch torch too."""
    if isinstance(value, tuple):
        return any(map(is_ours, value))
    if isinstance(value, property):
        return is_ours(value.fget)
    if isinstance(value, FunctionType | MethodType):
        return value.__code__.co_filename.startswith(str(PACKAGE))
    return type(value).__module__.startswith("gradlint")


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Runs a test in a folder of its own, and fails it if the tracer leaves anything in torch."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ), without_collector():  # Trainer starts with a slow collection
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    assert [name for name, values in process_state().items() if any(map(is_ours, values))] == []


@pytest.fixture
def mlflow_store(job, tmp_path):
    import mlflow

    before, store = mlflow.is_tracking_uri_set() and mlflow.get_tracking_uri(), (tmp_path / "runs").as_uri()
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true")
    mlflow.set_tracking_uri(store)
    yield store
    mlflow.end_run()
    mlflow.set_tracking_uri(before or None)


@pytest.fixture
def offline_wandb(job, tmp_path):
    import wandb

    os.environ.update({f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")})
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off")
    with wandb.init(settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True, silent=True)) as run:
        yield run
    wandb.teardown()
