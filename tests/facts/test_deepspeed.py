import argparse

import deepspeed
import pytest
import torch
from facts.support import called, communicates, is_partitioned, mlp, on_one_rank, on_two_ranks, zero_config
from torch import nn

from gradlint.core import facts

pytestmark = on_one_rank
X = torch.ones(1, 4)


def start(model, config):
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(None, model, optimizer, config=config)[0]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_initialize(fact, stage):
    for keyword in fact.roles["config"]:
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        engine, _, _, _ = deepspeed.initialize(None, model, optimizer, **{keyword: zero_config(stage)})
        assert engine.module is model
        assert is_partitioned(model) == (stage == 3)
        assert engine(X).requires_grad and model[0](X).requires_grad


@pytest.mark.parametrize("section", [{}, {"zero_optimization": {}}])
def test_the_default_stage_is_0(section):
    assert start(mlp(), {"train_batch_size": 1, **section}).zero_optimization_stage() == 0


def test_zero_init(fact):
    for init in called(fact).values():
        with init(enabled=False):
            whole = mlp()
        with init():
            built = mlp()
        assert is_partitioned(built) and not is_partitioned(whole) and not is_partitioned(mlp())
        init(whole)
        assert is_partitioned(whole)


def test_zero_init_partitions_whatever_the_stage():
    with deepspeed.zero.Init(config_dict_or_path=zero_config(2)):
        assert is_partitioned(mlp())


def test_own_parameters_are_whole_until_init_ends():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.child = nn.Parameter(torch.ones(4)), nn.Linear(4, 4)
            assert (self.own.numel(), self.child.weight.numel()) == (4, 0)

    with deepspeed.zero.Init():
        assert is_partitioned(Model())


def test_a_partitioned_module_runs_only_in_an_engine():
    with deepspeed.zero.Init(config_dict_or_path=zero_config(3)):
        model = mlp()
    with pytest.raises(RuntimeError):
        model(X)
    start(model, zero_config(3))
    assert model(X).shape == (1, 1)


def test_a_childs_weight_is_whole_inside_forward():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.child = nn.Linear(4, 4)

        def forward(self, x):
            assert is_partitioned(self.child)  # only access by attribute gathers
            return x @ self.child.weight

    assert start(Model(), zero_config(3))(X).shape == (1, 4)


def test_small_parameters_stay_whole_after_a_step():
    model, config = mlp(), zero_config(3)
    del config["zero_optimization"]["stage3_param_persistence_threshold"]
    engine = start(model, config)
    assert is_partitioned(model)
    engine.backward(engine(X).sum())
    engine.step()
    assert model[0].bias.shape == (4,)


def test_gather(fact):
    model = mlp()
    values = model[0].weight.detach().clone()
    start(model, zero_config(3))
    for gather in called(fact).values():
        for given in (model[0].weight, [model[0].weight], model[0].parameters()):
            with gather(given):
                taken = model[0].weight.data
                assert is_partitioned(model[1])
            assert is_partitioned(model) and torch.equal(taken, values)
        with gather(model.parameters(), enabled=False):
            assert is_partitioned(model)


def test_gathering_a_module_does_nothing():
    model = mlp()
    start(model, zero_config(3))
    for module in (model, model[0]):
        with deepspeed.zero.GatheredParameters(module):
            assert is_partitioned(model)


def test_gather_by_hand(fact):
    model = mlp()
    start(model, zero_config(3))
    shapes = []
    for name in fact.attributes:
        getattr(model[0].weight, name)()
        shapes.append(model[0].weight.shape)
    assert shapes == [(4, 4), (0,)]


def test_partition_metadata(fact):
    model = mlp()
    weight = model[0].weight
    assert not any(hasattr(weight, name) for name in fact.attributes)
    start(model, zero_config(3))
    assert all(hasattr(weight, name) for name in fact.attributes)
    assert (weight.ds_shape, weight.ds_numel, weight.shape) == ((4, 4), 16, (0,))
    assert (weight.dtype, weight.requires_grad, weight.sum()) == (torch.float32, True, 0)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_full_gradient(fact, stage):
    model = mlp()
    (expected,) = torch.autograd.grad(model(X).sum(), model[0].weight)
    engine = start(model, zero_config(stage))
    engine.backward(engine(X).sum())
    for full_gradient in called(fact).values():
        torch.testing.assert_close(full_gradient(model[0].weight), expected)


@pytest.mark.parametrize(
    ("stage", "expected"), [(0, [True, True]), (1, [True, False]), (2, [False, False]), (3, [False, False])]
)
def test_grad_after_each_backward_of_an_accumulation(stage, expected):
    model, has_grad = mlp(), []
    engine = start(model, zero_config(stage, gradient_accumulation_steps=2))
    for _ in range(2):
        engine.backward(engine(X).sum())
        has_grad.append(model[0].weight.grad is not None)
        engine.step()
    assert has_grad == expected, has_grad
    assert model[0].weight.grad is None


@on_two_ranks
@pytest.mark.parametrize("modifier", [None, 0])
def test_gather__keeps_a_change_only_with_a_modifier(fact, modifier):
    model = mlp()
    start(model, zero_config(3))
    for gather in called(fact).values():
        with gather(model[0].weight, modifier):
            nn.init.constant_(model[0].weight, 7.0)
        with gather(model[0].weight):
            assert (model[0].weight == 7).any() == (modifier is not None)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_set_master(fact, stage):
    """A step overwrites a weight with its master copy, so only a change of that one lasts."""
    model = mlp()
    engine = start(model, zero_config(stage, bf16={"enabled": True}))
    for set_master in called(fact).values():
        set_master(model[0].weight, torch.full((4, 4), 7.0))
        with deepspeed.zero.GatheredParameters(model[1].weight, modifier_rank=0):
            nn.init.constant_(model[1].weight, 7.0)
        engine.backward(engine(X.bfloat16()).sum())
        engine.step()
        with deepspeed.zero.GatheredParameters(model.parameters()):
            assert [bool((layer.weight > 6).all()) for layer in model] == [True, False]


@on_two_ranks
def test_rank(fact):
    engine = start(mlp(), zero_config(0))
    found = [
        *(query() for query in called(fact).values()),
        *(getattr(engine, name) for name in fact.attributes),
    ]
    assert set(found) == {torch.distributed.get_rank()}


@on_two_ranks
def test_calls_that_every_rank_must_make():
    model = mlp()
    engine = start(model, zero_config(3))

    def gather():
        with deepspeed.zero.GatheredParameters(model[0].weight):
            pass

    assert communicates(gather)
    engine.backward(engine(X).sum())
    assert communicates(deepspeed.utils.safe_get_full_grad, model[1].weight)
    assert not communicates(model.state_dict)
    fact = facts.for_method("save_checkpoint")
    assert communicates(engine.save_checkpoint, "saved") == ("collective" in fact.traits)


@on_two_ranks
@pytest.mark.parametrize("stage", [2, 3])
def test_save_16bit_model(fact, stage):
    """Under ZeRO-3 it gathers the weights, so every rank must call it."""
    config = zero_config(stage)
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    engine = start(mlp(), config)
    for name in fact.methods:
        assert communicates(getattr(engine, name), name) == (stage == 3)
        torch.distributed.barrier()
        assert torch.load(f"{name}/pytorch_model.bin")["0.weight"].shape == (4, 4)


def test_own_options(fact):
    parser = argparse.ArgumentParser()
    parser.add_argument("--depth", default=2)
    for add in called(fact).values():
        assert add(parser) is parser and parser.parse_args([]).depth == 2


@on_one_rank
def test_checkpoint(fact):
    """It records a block only if one of the inputs requires grad."""
    for name, run in called(fact).items():
        block = torch.nn.Linear(4, 4)
        assert not run(block, torch.ones(4)).requires_grad, name
        assert run(block, torch.ones(4, requires_grad=True)).requires_grad, name


@on_one_rank
def test_gather__ignores_detached_tensors():
    with deepspeed.zero.Init():
        layer = torch.nn.Linear(4, 4)
    for tensor in (layer.state_dict()["weight"], layer.weight.data, layer.weight.detach()):
        with deepspeed.zero.GatheredParameters([tensor]):
            assert not (hasattr(tensor, "ds_id") or tensor.numel() or layer.weight.numel())


@pytest.mark.parametrize("stage", [2, 3])
def test_engine_queries(fact, stage):
    engine = start(mlp(), zero_config(stage))
    assert engine.zero_optimization_stage() == stage
    assert engine.zero_optimization_partition_weights() == (stage == 3)
    assert not any(hasattr(engine.module, name) for name in fact.attributes)
