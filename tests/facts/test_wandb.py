import os
from unittest.mock import patch

import pytest
import torch
import wandb
from facts.support import called, half_trained, mlp, reaches, resolve, training_state

pytestmark = pytest.mark.xdist_group("wandb")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("wandb"))
    settings = {f"WANDB_{name}DIR": folder for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    with patch.dict(os.environ, settings, WANDB_CONSOLE="off"):
        with wandb.init(settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True)) as started:
            yield started
        wandb.teardown()


def test_init(fact, run):
    """Its run watches and logs as the module does, and changes nothing."""
    model = half_trained()
    before = training_state(model)
    assert run is wandb.run and run.watch(model) is None and run.log({"sum": model[1].bias.sum()}) is None
    assert training_state(model) == before
    run.unwatch()


def test_watch(fact, run):
    """A watched model gets the same gradients as its twin."""
    for name in (*called(fact), "wandb.run.watch"):
        model, twin = mlp(), mlp()
        twin.load_state_dict(model.state_dict())
        if name.endswith("unwatch"):
            wandb.watch(model)
        resolve(name)(model, **({} if name.endswith("unwatch") else {"log": "all", "log_freq": 1}))
        for each in (model, twin):
            each(torch.ones(4)).backward()
        assert [each[1:] for each in training_state(model)[0]] == [
            each[1:] for each in training_state(twin)[0]
        ]
        wandb.unwatch()


def test_log(fact, run):
    model = half_trained()
    before, loss = training_state(model), model(torch.ones(4)).sum()
    for name in called(fact):
        assert resolve(name)({"loss": loss, "none": model[0].weight.grad}) is None, name
    assert training_state(model) == before and reaches(loss, model[1].bias)
