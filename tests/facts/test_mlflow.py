import os
from unittest.mock import patch

import mlflow
import pytest
import torch
from facts.support import called, half_trained, reaches, training_state

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


@pytest.fixture(autouse=True)
def run(tmp_path):
    settings = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_TRACKING_URI": str(tmp_path / "runs")}
    with patch.dict(os.environ, settings), mlflow.start_run():
        yield


def test_log(fact):
    model = half_trained()
    before, loss = training_state(model), model(torch.ones(4)).sum()
    for name, log in called(fact).items():
        value = loss if "metric" in name else model
        log(*([{name: value}] if name.endswith("s") else [name, value]))
    assert training_state(model) == before and reaches(loss, model[1].bias)


def test_save(fact, tmp_path):
    model = half_trained()
    before = training_state(model)
    for name, save in called(fact).items():
        place = {"name": "model"} if "log" in name else {"path": tmp_path / "model"}
        save(model, **place, pip_requirements=[], serialization_format="pickle")
        assert training_state(model) == before, name
