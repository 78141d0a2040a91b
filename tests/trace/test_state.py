"""The state of a model's parameters, read without running anything."""

import gc

import pytest
import torch
from support import DEVICES
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.debug import CommDebugMode

from gradlint.report.words import state_notes
from gradlint.trace.state import state_of


@pytest.fixture(autouse=True)
def no_older_optimizers():
    """Other tests may have left some alive. The collector does not list what is frozen."""
    gc.freeze()
    yield
    gc.unfreeze()


def statuses(model):
    return {each.name: each.status.value for each in state_of(model).parameters}


@pytest.mark.parametrize("device", DEVICES)
def test_each_status_and_what_clearing_leaves_of_it(device):
    names = ("learning", "frozen", "unreached", "zero", "not in optimizer", "non-finite")
    model = nn.ParameterDict({name: torch.ones(2, device=device) for name in names})
    model["frozen"].requires_grad_(False)
    optimizer = torch.optim.SGD([model[name] for name in names if name != "not in optimizer"])
    factors = {"learning": -3, "zero": 0, "not in optimizer": 1, "non-finite": torch.nan}
    sum(model[name].sum() * factor for name, factor in factors.items()).backward()
    assert statuses(model) == {name: name for name in names}
    assert [(each.size, each.gradient) for each in state_of(model).parameters if each.name == "learning"] == [
        (2, 3)
    ]
    cleared = {
        **dict.fromkeys(names, "trainable"),
        "frozen": "frozen",
        "not in optimizer": "not in optimizer",
    }
    optimizer.zero_grad(set_to_none=False)
    assert statuses(model) == {**cleared, "unreached": "unreached"}
    optimizer.zero_grad()
    assert statuses(model) == cleared


RECORDS = {
    "AdamW": {},
    "Adagrad": {},  # which makes its state before any step
    "RMSprop": {},
    "SGD": {"momentum": 0.9},
}


def trained(make_optimizer):
    model = nn.ModuleDict({name: nn.Linear(2, 1) for name in ("used", "spare", "frozen")})
    model["frozen"].requires_grad_(False)
    optimizer = make_optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = model["used"](torch.ones(2)).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize("name", RECORDS)
def test_after_a_loop_the_optimizer_says_what_it_has_stepped(name):
    model, _optimizer = trained(lambda held: getattr(torch.optim, name)(held, **RECORDS[name]))
    assert list(statuses(model).values())[::2] == ["trainable", "never stepped", "frozen"]
    holds, caution, advice = state_notes(state_of(model))
    assert holds == f"`{name}` holds 4 of 4 trainable parameters, and has stepped 2 of these."
    assert "unfrozen" in caution and "`%gradcheck`" in advice


class Custom(torch.optim.AdamW):
    """Nothing is known of how another's optimizer keeps its state."""


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS, Custom])
def test_an_optimizer_without_a_record_says_only_what_it_holds(kind):
    model, _optimizer = trained(kind)
    assert set(statuses(model).values()) == {"trainable", "frozen"}
    assert state_notes(state_of(model))[0] == f"`{kind.__name__}` holds 4 of 4 trainable parameters."


def test_before_training():
    model = nn.Linear(2, 1)
    assert state_notes(state_of(model))[0] == "There is no optimizer yet."
    _optimizer = torch.optim.AdamW(model.parameters())
    assert set(statuses(model).values()) == {"trainable"}
    assert state_notes(state_of(model))[0].endswith("has stepped none of these.")
    assert state_notes(state_of(model.requires_grad_(False))) == ["Nothing is trainable."]


def test_parameters_without_ordinary_values():
    model = nn.ModuleDict(
        {
            "sparse": nn.Embedding(4, 2, sparse=True),
            "meta": nn.Linear(2, 2, bias=False, device="meta"),
            "lazy": nn.LazyLinear(2, bias=False),
            "partitioned": nn.Embedding(0, 0),
        }
    )
    vars(model["partitioned"].weight).update(ds_id=0, ds_numel=6)
    _optimizer = torch.optim.SGD(model.parameters())
    model["sparse"](torch.tensor([1, 1])).sum().backward()
    model["meta"].weight.sum().backward()
    assert [(each.status.value, each.size, each.gradient) for each in state_of(model).parameters] == [
        ("learning", 8, 2),
        ("unknown", 4, None),
        ("unknown", 0, None),
        ("unknown", 6, None),
    ]


def test_a_shard_is_read_without_a_collective():
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=torch.distributed.HashStore())
    try:
        mesh = init_device_mesh("cpu", (2,))
        shards = {name: DTensor.from_local(torch.ones(2), mesh, [Shard(0)]) for name in "ab"}
        model = nn.ParameterDict(shards)
        _optimizer = torch.optim.SGD(model.parameters())
        model["a"].grad, model["b"].grad = shards["a"] * 2, shards["b"] * 0
        with CommDebugMode() as collectives:
            assert statuses(model) == {"a": "learning", "b": "unknown"}  # another shard may not be zero
        assert not collectives.get_total_counts()
    finally:
        torch.distributed.destroy_process_group()
