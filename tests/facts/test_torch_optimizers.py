"""Optimizers, schedulers, clipping and loss scaling."""

import pytest
import torch
from facts.support import (
    called,
    check_schedule,
    distinct,
    half_trained,
    keyword,
    live,
    mlp,
    needed,
    reaches,
    training_state,
    with_gradient,
)
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.tensorboard import SummaryWriter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def scaler(cls=torch.amp.GradScaler, **keywords):
    """A scaler for the CPU. That of torch.cuda switches itself off without a device."""
    is_general = cls is torch.amp.GradScaler
    return cls(*["cpu"] * is_general, init_scale=4.0, **keywords)


def scaled_backward(scaler):
    """A weight of 0 whose true gradient is 1, and its optimizer."""
    weight = nn.Parameter(torch.zeros(1))
    scaler.scale(weight.sum()).backward()
    return weight, SGD([weight], lr=1.0)


def test_schedulers(fact):
    values = {
        **dict.fromkeys(("step_size", "T_max", "T_0"), 2),
        **dict.fromkeys(("gamma", "base_lr", "max_lr", "swa_lr"), 0.1),
        "lr_lambda": lambda _: 0.5,
        "milestones": [1],
    }
    for cls in called(fact).values():
        if cls is not lr_scheduler.LRScheduler:  # which is abstract

            def make(optimizer, cls=cls):
                parts = [lr_scheduler.ConstantLR(optimizer) for _ in range(2)]
                length = {"total_steps": 10} if cls is lr_scheduler.OneCycleLR else {}
                return cls(**needed(cls, values | {"optimizer": optimizer, "schedulers": parts}), **length)

            check_schedule(make)


def test_rates(fact):
    """Each gives plain numbers, and neither steps nor clears."""
    model = half_trained()
    schedule = lr_scheduler.StepLR(SGD(model.parameters(), lr=0.1), step_size=2)
    before = training_state(model)
    for name in fact.methods:
        assert getattr(schedule, name)() == [0.1], name
    assert training_state(model) == before


def test_summaries(fact, tmp_path):
    """Each reads what it is given, though that has a graph, and changes nothing."""
    model = half_trained()
    before, loss = training_state(model), model(torch.ones(4)).sum()
    arguments = {
        "add_scalar": ("loss", loss),
        "add_scalars": ("losses", {"train": loss}),
        "add_histogram": ("gradient", model[1].weight.grad),
        "add_image": ("weight", model[0].weight[None]),
        "add_text": ("note", "text"),
        "add_graph": (model, torch.ones(4)),
    }
    with SummaryWriter(tmp_path) as writer:
        for name in fact.methods:
            assert getattr(writer, name)(*arguments[name]) is None, name
    assert training_state(model) == before and reaches(loss, model[1].bias) and "shows" in fact.traits


def test_autocast(fact):
    """It keeps the graph, and gives a layer a copy of its input, which it may save for backward."""
    for name, cls in called(fact).items():
        x = live()
        with cls(**needed(cls, {"device_type": "cpu"})):
            assert reaches(x @ x.T, x), name
    layer = nn.Linear(4, 4)
    with torch.inference_mode():
        made = torch.ones(1, 4)
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        layer(made)
    with torch.autocast("cpu"):
        assert reaches(layer(made), layer.weight) and "autocasts" in fact.traits


def test_optimizers(fact):
    """Each changes only what it was given, and of that only what has a gradient."""
    for name, cls in distinct(fact).items():
        assert issubclass(cls, torch.optim.Optimizer), name
        rest = needed(cls, {"defaults": {}})
        with pytest.raises(ValueError, match="empty parameter list"):
            cls(iter([]), **rest)
        with pytest.raises(ValueError, match="non-leaf"):
            cls([live() * 2], **rest)
        if cls is torch.optim.Optimizer:  # which is abstract
            continue
        layers = [nn.Embedding(2, 2, sparse=cls is torch.optim.SparseAdam) for _ in range(3)]
        held, left_out, unused = layers
        before = [each.weight.tolist() for each in layers]

        def closure(used=(held, left_out)):
            loss = sum(each(torch.tensor([0, 1])).square().sum() for each in used)
            loss.backward()
            return loss

        cls([held.weight, unused.weight]).step(closure)
        assert [each.weight.tolist() != old for each, old in zip(layers, before, strict=True)] == [1, 0, 0], (
            name
        )


def test_lbfgs(fact):
    """It needs a closure that gives the loss, calls it again and again, and clears nothing in between."""
    test_optimizers(fact)
    once, search = {keyword(fact, "iterations"): 1}, {keyword(fact, "line-search"): "strong_wolfe"}
    for name, cls in distinct(fact).items():
        for settings, repeats in (({}, True), (once, False), (once | search, True)):
            weight, found = nn.Parameter(torch.ones(2)), []

            def closure(weight=weight, found=found):
                found.append(weight.grad is not None)
                (loss := weight.pow(4).sum()).backward()
                return loss

            with torch.no_grad():
                cls([weight], **settings).step(closure)
            assert found[:2] == [False, True][: 1 + repeats], name
        for given in ([], [lambda: None]):
            with pytest.raises(TypeError):
                cls([live()]).step(*given)


def test_add_group(fact):
    for name in fact.methods:
        first, added = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
        optimizer = SGD([first], lr=1.0)
        getattr(optimizer, name)({"params": [added]})
        (first + added).backward()
        optimizer.step()
        assert (first, added) == (-1, -1)
        with pytest.raises(ValueError, match="more than one parameter group"):
            getattr(optimizer, name)({"params": [added]})


def test_step(fact):
    """It changes weights in place and keeps the gradients. A scaler's unscales them first."""
    for name in fact.methods:
        weight, optimizer = scaled_backward(scaler())
        pending = weight.square()
        getattr(optimizer, name)()
        assert (weight, weight.grad) == (-4, 4)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pending.backward()
        weight, optimizer = scaled_backward(scaling := scaler())
        getattr(scaling, name)(optimizer)
        assert (weight, weight.grad) == (-1, 1)


def test_zero_grad(fact):
    for name in fact.methods:
        model = mlp()
        model(torch.ones(4)).backward()
        getattr(SGD(model[0].parameters()), name)()
        assert with_gradient(model) == {"1.weight", "1.bias"}
        getattr(model, name)()
        assert not with_gradient(model)


def test_zero_grad__can_leave_zeros(fact):
    for name in fact.methods:
        for holder in (lambda model: model, lambda model: SGD(model.parameters())):
            model = half_trained()
            getattr(holder(model), name)(False)
            assert model[1].bias.grad == 0


def test_clip(fact):
    """It changes the gradients that there are now, and uses up an iterator."""
    for name, clip in called(fact).items():
        model = half_trained()
        clip(model.parameters(), float("inf"))
        assert model[1].bias.grad == 1, name
        clip(parameters := model.parameters(), 0.01)
        assert 0 < model[1].bias.grad <= 0.01, name
        assert not list(parameters), name
        model(torch.ones(4)).backward()
        assert model[1].bias.grad > 1, name


def test_clip_values(fact):
    """No element depends on another, so a shard can be clipped by itself."""
    test_clip(fact)
    for clip in called(fact).values():
        x = live(2)
        x.grad = torch.tensor([0.5, 4.0])
        clip([x], 1.0)
        assert x.grad.tolist() == [0.5, 1.0]


def test_scaler(fact):
    for name, cls in called(fact).items():
        is_on = ".cuda." not in name or torch.cuda.is_available()
        assert issubclass(cls, torch.amp.GradScaler), name
        assert scaler(cls).get_scale() == (4 if is_on else 1), name
        assert scaled_backward(scaler(cls, **{keyword(fact, "enabled"): False}))[0].grad == 1, name


def test_scalers_of_one_device(fact):
    test_scaler(fact)


def test_scale_loss(fact):
    x = live()
    for scale in called(fact).values():
        assert reaches(scale(torch.amp.GradScaler("cpu"), x.sum()), x)
        assert not scale(torch.amp.GradScaler("cpu"), x.sum().detach()).requires_grad
        assert scale(scaler(), x.sum()) == 4 * x.sum()
    with pytest.raises(AssertionError, match="_scale is None"):
        scaler().step(SGD([x]))


def test_unscale(fact):
    for name in fact.methods:
        weight, optimizer = scaled_backward(scaling := scaler())
        assert weight.grad == 4
        getattr(scaling, name)(optimizer)
        assert (weight, weight.grad) == (0, 1)
        scaling.step(optimizer)
        assert weight == -1


def test_scaler_update(fact):
    """A second step raises without it."""
    for update in called(fact).values():
        weight, optimizer = scaled_backward(scaling := scaler())
        scaling.step(optimizer)
        with pytest.raises(RuntimeError, match="already been called since the last update"):
            scaling.step(optimizer)
        update(scaling)
        assert (weight, weight.grad) == (-1, 1)
        scaling.step(optimizer)
        assert weight == -1.25  # the gradient was not scaled again


def test_get_scale(fact):
    for name, method in called(fact).items():
        model, scaling = mlp(), scaler()
        scaling.scale(model(torch.ones(4))).backward()
        scaling.step(SGD(model.parameters()))
        before = training_state(model)
        assert not torch.is_tensor(method(scaling)), name
        assert training_state(model) == before, name
