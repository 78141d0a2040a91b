from types import SimpleNamespace

import pytest
import timm.optim
import timm.scheduler
import timm.utils
import torch
from facts.support import (
    check_optimizer,
    distinct,
    half_trained,
    keyword,
    live,
    mlp,
    needed,
    reaches,
    trainable,
    training_state,
    with_gradient,
)
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
ONES = torch.ones(4)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def held(groups):
    return {each for group in groups for each in group["params"]}


def test_lookahead(fact):
    for cls in distinct(fact).values():
        check_optimizer(lambda parameters, cls=cls: cls(torch.optim.SGD(parameters, lr=0.1)))


def check_schedule(make):
    model = half_trained()
    before, schedule = training_state(model), make(sgd(model))
    schedule.step(1, 0.5)
    schedule.step_update(1)
    assert training_state(model) == before


def test_schedulers(fact):
    for cls in distinct(fact).values():
        settings = needed(cls, {"t_initial": 4, "decay_t": [2] if "Multi" in cls.__name__ else 2})
        check_schedule(lambda optimizer, cls=cls, settings=settings: cls(optimizer, **settings))


def test_create_scheduler(fact):
    for create in distinct(fact).values():
        given = needed(create, {"args": SimpleNamespace(sched="cosine")})
        check_schedule(lambda optimizer, create=create, given=given: create(**given, optimizer=optimizer)[0])


def test_optimizers(fact):
    """Adopt only measures at its first step, and Adahessian needs the gradients' graph."""
    for name, cls in distinct(fact).items():
        assert issubclass(cls, torch.optim.Optimizer), name
        if cls not in (timm.optim.Adopt, timm.optim.Adahessian, torch.optim.Optimizer):
            check_optimizer(lambda parameters, cls=cls: cls(parameters, lr=0.1))


def check_factory(create):
    check_optimizer(create)
    model = half_trained()
    before = training_state(model)
    assert held(create(model).param_groups) == set(model[1].parameters())
    assert training_state(model) == before


def test_create_optimizer(fact):
    for create in distinct(fact).values():
        for decay in (0, 0.1):
            settings = SimpleNamespace(opt="adamw", lr=0.1, weight_decay=decay, momentum=0.9)
            check_factory(lambda model, create=create, settings=settings: create(settings, model))


def test_create_optimizer_v2(fact):
    for create in distinct(fact).values():
        check_factory(lambda model, create=create: create(model, lr=0.1))
        model = mlp()
        optimizer = create(model, **{keyword(fact, "grouper"): lambda given: given[0].parameters()})
        assert held(optimizer.param_groups) == set(model[0].parameters())


def test_groups(fact):
    for name, group in distinct(fact).items():
        model = half_trained()
        assert held(group(model)) == set(model[1].parameters()), name


def test_scaler(fact):
    """Calling it trains."""
    for cls in distinct(fact).values():
        model = nn.Linear(4, 1)
        before = model.bias.item()
        cls("cpu")(model(ONES).sum(), sgd(model))
        assert model.bias.item() == pytest.approx(before - 1, abs=1e-6) and "trains" in fact.traits


def test_scaler_call(fact):
    """It steps only if it is told to, clips the unscaled gradients before that, and never clears."""
    for call in distinct(fact).values():
        model, scaler = nn.Linear(4, 1), timm.utils.NativeScaler("cpu")
        optimizer, before, loss = sgd(model), model.bias.item(), model(ONES).sum()
        call(scaler, loss, optimizer, **{keyword(fact, "updates"): False, keyword(fact, "creates"): True})
        assert with_gradient(model) and model.bias.item() == before
        call(scaler, loss, optimizer, 1.5, "value", model.parameters())
        assert model.bias.grad == 1.5 and model.bias.item() == pytest.approx(before - 1.5, abs=1e-6)


def test_clip(fact):
    for name, clip in distinct(fact).items():
        model = half_trained()
        clip(model.parameters(), 0.01)
        assert 0 < model[1].bias.grad < 0.1, name


def check_parts(change, trains):
    everything = trainable(mlp())
    for parts, changed in ([], everything), (["1"], {"1.weight", "1.bias"}), ("0", {"0.weight", "0.bias"}):
        model = mlp().requires_grad_(not trains)
        change(model, parts)
        assert trainable(model) == (changed if trains else everything - changed)


def test_freeze(fact):
    for change in distinct(fact).values():
        check_parts(change, "thaws" in fact.traits)


def test_unfreeze(fact):
    test_freeze(fact)


def test_load(fact, tmp_path):
    saved = mlp()
    torch.save(saved.state_dict(), path := str(tmp_path / "weights.pt"))
    for name, load in distinct(fact).items():
        model = half_trained()
        weight = model[0].weight
        load(model, path)
        assert weight.equal(saved[0].weight) and trainable(model) == {"1.weight", "1.bias"}, name


def test_resume(fact, tmp_path):
    test_load(fact, tmp_path)


def test_unwrap(fact):
    for unwrap in distinct(fact).values():
        assert unwrap(nn.DataParallel(model := mlp())) is model


def test_onlookers(fact):
    for name, cls in distinct(fact).items():
        model = half_trained()
        before = training_state(model)
        cls(model, **needed(cls, {"optimizer": sgd(model)}))
        assert training_state(model) == before, name


def test_bookkeeping(fact, tmp_path):
    for name, function in distinct(fact).items():
        model, owner = half_trained(), getattr(timm.utils, name.split(".")[-2], None)
        before = training_state(model)
        if owner is timm.utils.CheckpointSaver:
            function(owner(model, sgd(model), checkpoint_dir=tmp_path, recovery_dir=tmp_path), 1)
        elif isinstance(owner, type):
            function(owner(mlp()), model)
        else:
            function(model)
        assert training_state(model) == before, name


def check_loss(cls, target):
    scores = live()
    loss = cls()(scores, target)
    assert not loss.shape and reaches(loss, scores) and not list(cls().parameters()), cls


def test_classification_losses(fact):
    for cls in distinct(fact).values():
        check_loss(cls, torch.tensor([0, 3]))


def test_losses(fact):
    for name, cls in distinct(fact).items():
        check_loss(cls, torch.tensor([0, 3]) if "SingleLabel" in name else torch.eye(2, 4))


def test_accuracy(fact):
    for measure in distinct(fact).values():
        assert [each.requires_grad for each in measure(live(), torch.tensor([0, 3]), (1, 2))] == [False] * 2


def test_layers(fact):
    widths = "dim in_features channels in_channel in_channels out_channels in_chs out_chs inplanes planes"
    sizes = dict.fromkeys(widths.split(), 8)
    sizes |= {"num_heads": 2, "num_classes": 2, "kernel_size": 1, "seq_len": 4, "input_resolution": (8, 8)}
    for name, cls in distinct(fact).items():
        layer = cls(**needed(cls, sizes))
        assert {each.requires_grad for each in layer.parameters()} == {True}, name


def test_stateless_layers(fact):
    for name, cls in distinct(fact).items():
        x = live(2, 3, 4, 4)
        assert reaches(cls()(x), x) and not list(cls().parameters()), name


def test_initializers(fact):
    """Each draws new values, and records nothing."""
    for name, initialize in distinct(fact).items():
        weight = nn.Parameter(torch.zeros(4, 4))
        initialize(weight)
        assert weight.all() and weight.is_leaf and weight.requires_grad, name


def test_create_model__takes_its_head_from_a_checkpoint(fact):
    saved = timm.create_model("resnet10t", num_classes=3)
    torch.save(saved.state_dict(), "saved.pt")
    model = timm.create_model("resnet10t", num_classes=3, **{keyword(fact, "weights"): "saved.pt"})
    assert torch.equal(model.fc.weight, saved.fc.weight)
    assert model.pretrained_cfg["num_classes"] == 1000  # only another number replaces a pretrained head


def test_create_model(fact):
    with torch.device("meta"):
        model = timm.create_model("resnet10t", **{keyword(fact, "head"): 3})
        reshaped = timm.create_model("convnext_atto", **{keyword(fact, "reshapes"): True})
    assert {each.requires_grad for each in model.parameters()} == {True}
    assert model.fc.out_features == 3
    assert hasattr(reshaped, "stages_0")
