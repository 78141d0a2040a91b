"""Wrappers for training on several devices, and the calls that ranks make together."""

import os
import subprocess

import pytest
import torch
import torch.distributed as dist
from facts.support import called, communicates, keyword, live, mlp, on_one_rank, on_two_ranks, reaches
from support import TORCHRUN
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from gradlint.analysis.libraries.distributed import PREFIXES

X = torch.ones(1, 4)


def own_input():
    return X * (dist.get_rank() + 1)


def own_group():
    return dist.new_subgroups(1)[0]


def is_same_on_both(tensor):
    both = [None, None]
    dist.all_gather_object(both, tensor.tolist())
    return both[0] == both[1]


def ids(model):
    return {id(each) for each in model.parameters()}


@on_two_ranks
def test_rank(fact):
    assert {query() for query in called(fact).values()} == {int(os.environ["RANK"])}


@on_two_ranks
def test_data_parallel(fact):
    """It averages gradients only through its own `forward`, and only for what was trainable at first."""
    for wrap in called(fact).values():
        model = mlp()
        model[0].requires_grad_(False)
        wrapper = wrap(model)
        assert ids(wrapper) == ids(model)
        model[0].requires_grad_(True)
        wrapper(own_input()).backward()
        assert [is_same_on_both(layer.weight.grad) for layer in model] == [False, True]
        model(own_input()).backward()
        assert not is_same_on_both(model[1].weight.grad)


@on_two_ranks
def test_no_sync(fact):
    """It only puts the averaging off."""
    for name in fact.methods:
        wrapper = nn.parallel.DistributedDataParallel(model := mlp())
        with getattr(wrapper, name)():
            wrapper(own_input()).backward()
        assert not is_same_on_both(model[0].weight.grad)
        wrapper(own_input()).backward()
        assert is_same_on_both(model[0].weight.grad) and model[1].bias.grad == 2


@on_one_rank
@pytest.mark.parametrize("role", [None, "finds-unused", "static"])
def test_data_parallel__with_an_unused_parameter(fact, role):
    for wrap in called(fact).values():
        model = mlp()
        model.unused = nn.Parameter(torch.ones(1))
        wrapper = wrap(model, **({keyword(fact, role): True} if role else {}))
        wrapper(X).backward()
        if role:
            wrapper(X).backward()
            assert model[1].bias.grad == 2
        else:
            with pytest.raises(RuntimeError, match="Expected to have finished reduction"):
                wrapper(X)


@on_two_ranks
@pytest.mark.parametrize("keeps", [False, True])
def test_fsdp1(fact, keeps):
    """Each rank holds a flat piece, so plain clipping sees only a part of the norm."""
    for wrap in called(fact).values():
        for strategy in (None, ShardingStrategy.NO_SHARD):
            torch.manual_seed(0)
            model = mlp()
            old = list(model.parameters())
            keywords = {keyword(fact, "keeps-parameters"): True} if keeps else {}
            wrapper = wrap(
                model, device_id=torch.device("cpu"), **{keyword(fact, "strategy"): strategy}, **keywords
            )
            assert ids(wrapper).isdisjoint(map(id, old)) != keeps
            wrapper(own_input()).backward()
            assert communicates(wrapper.state_dict) == (not strategy)
            plain = nn.utils.clip_grad_norm_(wrapper.parameters(), float("inf"))
            assert torch.allclose(plain, wrapper.clip_grad_norm_(float("inf"))) == bool(strategy)
            if not strategy:
                assert {each.ndim for each in wrapper.parameters()} == {1} and "flattens" in fact.traits


@on_two_ranks
def test_fsdp2(fact):
    """It replaces the parameters in place. They keep their shapes, and plain clipping is right."""
    for shard in called(fact).values():
        torch.manual_seed(0)
        model = mlp()
        old = list(model.parameters())
        whole = nn.utils.get_total_norm(torch.autograd.grad(model(X), old))
        assert shard(model, mesh=dist.init_device_mesh("cpu", (2,))) is model
        assert ids(model).isdisjoint(map(id, old))
        assert [each.shape for each in model.parameters()] == [each.shape for each in old]
        model(X).backward()
        assert all(each.grad is None for each in old)
        assert torch.allclose(nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor(), whole)


@on_two_ranks
def test_differentiable_gather(fact):
    for name, gather in called(fact).items():
        x = live(1)
        assert torch.autograd.grad(sum(gather(x)), x)[0] == 2, name  # from the losses of both ranks
        assert len(gather(x, own_group())) == 1, name


@on_two_ranks
def test_all_gather(fact):
    for name, gather in called(fact).items():
        into = torch.zeros(2, 4) if name.endswith("tensor") else [torch.zeros(1, 4) for _ in range(2)]
        assert gather(into, own_input()) is None, name
        assert [each.mean().item() for each in into] == [1, 2], name
        x = live(1, 4)
        try:
            gather(into, x * 2, dist.new_group())  # a failure would spoil the default group
        except RuntimeError as error:  # gloo sometimes refuses to fill one tensor from one that has a graph
            assert name.endswith("tensor") and "A view was created in no_grad mode" in str(error)
        else:
            assert not reaches(into if torch.is_tensor(into) else torch.cat(list(into)), x), name


@on_two_ranks
def test_collectives(fact):
    """Each needs the other rank, unless it is given a group without that."""
    for name, collective in called(fact).items():
        for size, rest in ((2, ()), (1, (own_group(),))):
            value, expected = own_input(), 3 * X
            if name.endswith("object"):
                collective(values := [None] * size, value, *rest)
                value = sum(values)
            elif name.endswith("object_list"):
                collective(values := [value], dist.get_rank() if rest else 1, *rest)
                value, expected = values[0], 2 * X
            elif name.endswith("broadcast"):
                collective(value, dist.get_rank() if rest else 1, *rest)
                expected = 2 * X
            else:
                collective(value, dist.ReduceOp.SUM, *rest)
            assert torch.equal(value, own_input() if rest else expected), name


def test_rank_variables(fact):
    command = [*TORCHRUN, "--nproc-per-node=2", "--no-python", "printenv", *fact.attributes]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert sorted(printed.split()) == sorted(["0", "1"] * len(fact.attributes))


def test_spawn(fact, capfd):
    """The function is given its rank, and then the arguments."""
    for spawn in called(fact).values():
        spawn(print, ("given",))
        assert capfd.readouterr().out.split() == ["0"] * ("passes-rank" in fact.traits) + ["given"]


@on_two_ranks
def test_summon(fact):
    """Only inside it are a layer's weights parameters again, of their own shapes."""
    model = mlp()
    wrapper = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    wrapper(X).backward()
    for summon in called(fact).values():
        assert "0.weight" not in dict(model.named_parameters()) and model[0].weight.grad is None
        with summon(wrapper):
            assert dict(model.named_parameters())["0.weight"].shape == (4, 4)


@on_two_ranks
def test_summon__with_gradients(fact):
    for summon in called(fact).values():
        model = mlp()
        wrapper = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
        wrapper(X).backward()
        assert getattr(model[0].weight.grad, "shape", None) != (4, 4)
        with summon(wrapper, with_grads=True):
            assert model[0].weight.grad.shape == (4, 4) and "summons" in fact.traits


@on_two_ranks
def test_sharded_clip(fact):
    """It clips by the norm of the whole gradient, which no rank has alone."""
    for name in fact.methods:
        torch.manual_seed(0)
        model = mlp()
        whole = nn.utils.get_total_norm(torch.autograd.grad(model(X), list(model.parameters())))
        wrapper = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        wrapper(X).backward()
        clip = getattr(wrapper, name)
        assert torch.allclose(clip(**{keyword(fact, "limit"): 0.1}), whole), name
        assert clip(float("inf")).item() == pytest.approx(0.1, rel=1e-3), name


@on_one_rank
def test_wrappers(fact):
    for name, wrap in called(fact).items():
        model = mlp()
        wrapper = wrap(model, backend="eager") if wrap is torch.compile else wrap(model)
        wrapper(torch.ones(1, 4)).sum().backward()
        assert list(map(id, wrapper.parameters())) == list(map(id, model.parameters())), name
        assert model[0].weight.grad is not None, name
        (prefix,) = (prefix for end, prefix in PREFIXES.items() if name.endswith(end))
        assert next(wrapper.named_parameters())[0] == f"{prefix}0.weight", name


@on_one_rank
def test_wrapped_module(fact):
    model = mlp()
    wrappers = [nn.parallel.DistributedDataParallel(model), torch.compile(model, backend="eager")]
    for name in fact.attributes:
        assert any(getattr(wrapper, name, None) is model for wrapper in wrappers), name


def test_sync_batchnorm(fact):
    for convert in called(fact).values():
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).requires_grad_(False))
        old = list(model.parameters())
        assert convert(model) is model and isinstance(model[1], nn.SyncBatchNorm)
        assert ids(model) == set(map(id, old))
        assert [each.requires_grad for each in model.parameters()] == [True, True, False, False]


@on_one_rank
def test_sharded_optimizer(fact):
    """It steps only what it is given, and leaves the gradients."""
    for make in called(fact).values():
        model = mlp()
        before = [layer.bias.clone() for layer in model]
        optimizer = make(model[1].parameters(), optimizer_class=torch.optim.SGD, lr=0.1)
        model(X).backward()
        optimizer.step()
        assert [layer.bias.equal(old) for layer, old in zip(model, before, strict=True)] == [True, False]
        assert model[1].bias.grad == 1
