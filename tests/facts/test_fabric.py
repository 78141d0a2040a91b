"""Fabric's class, `setup` and `backward` are in test_lightning.py."""

import lightning
import pytest
import torch
from facts.support import (
    called,
    half_trained,
    live,
    member_names,
    mlp,
    on_two_ranks,
    reaches,
    resolve,
    trainable,
    training_state,
)
from torch import distributed, nn


def fabric(**settings):
    return lightning.Fabric(**{"accelerator": "cpu", "devices": 1, **settings})


def set_up(model):
    running = fabric()
    return running, *running.setup(model, torch.optim.SGD(model.parameters(), lr=1.0))


def test_launch(fact):
    for name, launch in called(fact).items():
        running = resolve(name.rpartition(".")[0])(accelerator="cpu", devices=1)
        assert launch(running, lambda *given, **named: (given, named), 1, last=2) == (
            (running, 1),
            {"last": 2},
        )


@pytest.mark.parametrize("limit", ["clip_val", "max_norm"])
def test_clip(fact, limit):
    """It does not step."""
    running, model, optimizer = set_up(nn.Linear(1, 1, bias=False))
    before = model.weight.item()
    running.backward(model(torch.ones(1)).sum())
    getattr(running, fact.methods[0])(model, optimizer, **{limit: 0.5})
    assert model.weight.grad.item() == pytest.approx(0.5, abs=1e-5) and model.weight.item() == before


def test_no_backward_sync(fact):
    running, model, _ = set_up(half_trained())
    before = training_state(model)
    with getattr(running, fact.methods[0])(model):
        assert training_state(model) == before


def launched():
    running = fabric(devices=2, strategy="ddp")
    running.launch()
    return running


@on_two_ranks
def test_all_gather(fact):
    x, gather = live(1), getattr(launched(), member_names(fact)[0])
    assert [(len(each), reaches(each, x)) for each in (gather(x * 2), gather(x * 2, None, True))] == [
        (2, False),
        (2, True),
    ]


@on_two_ranks
def test_rank(fact):
    running, rank = launched(), distributed.get_rank()
    assert [getattr(running, name) for name in fact.attributes] == [rank == 0, rank]


def test_to_device(fact):
    for value in (live(), mlp()):
        assert getattr(fabric(), member_names(fact)[0])(value) is value


def test_load(fact, tmp_path):
    saved = mlp()
    for name in member_names(fact):
        running, model, _ = set_up(layers := half_trained())
        is_raw, weight = name.endswith("raw"), layers[0].weight
        torch.save(saved.state_dict() if is_raw else {"model": saved.state_dict()}, tmp_path / name)
        getattr(running, name)(tmp_path / name, model if is_raw else {"model": model})
        assert weight.equal(saved[0].weight) and trainable(layers) == {"1.weight", "1.bias"}, name


def test_autocast(fact):
    x = live()
    with getattr(fabric(precision="bf16-mixed"), member_names(fact)[0])():
        assert reaches(x @ x.T, x) and torch.is_autocast_enabled("cpu")


def test_bookkeeping(fact, tmp_path):
    running, model, optimizer = set_up(layers := half_trained())
    before, loss = training_state(model), model(torch.ones(4)).sum()
    arguments = {
        "save": (tmp_path / "last.pt", {"model": model, "optimizer": optimizer}),
        "log": ("loss", loss),
        "log_dict": ({"loss": loss},),
        "print": (loss,),
        "barrier": (),
    }
    for name in member_names(fact):
        assert getattr(running, name)(*arguments[name]) is None, name
    assert training_state(model) == before and reaches(loss, layers[1].bias)
