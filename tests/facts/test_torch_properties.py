"""What losses take, which layers mind their mode, and how optimizers and schedulers treat the rate."""

import pytest
import torch
from facts.support import distinct, keyword, needed
from torch import nn
from torch.optim import SGD, lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SURE = torch.tensor([[30.0, -30, -30], [-30, 30, -30]])  # scores that are sure of the right classes
CLASSES, ONE_HOT = torch.tensor([0, 1]), torch.eye(3)[:2]


def losses(fact):
    return {name: each() if isinstance(each, type) else each for name, each in distinct(fact).items()}


def on_sure_answers(name, loss, prediction):
    if "ctc" in name.lower():
        return loss(prediction[None], torch.zeros(2, 0).long(), (1, 1), (0, 0)) - 30
    takes_classes = any(word in name.lower() for word in ("nll", "crossentropy", ".cross_entropy"))
    return loss(prediction, CLASSES if takes_classes else ONE_HOT)


def test_losses_of_logits(fact):
    for name, loss in losses(fact).items():
        assert on_sure_answers(name, loss, SURE) < 1e-6 < 0.3 < on_sure_answers(name, loss, ONE_HOT), name


def test_losses_of_logs(fact):
    for name, loss in losses(fact).items():
        assert abs(on_sure_answers(name, loss, SURE.log_softmax(1))) < 1e-4, name
        assert on_sure_answers(name, loss, ONE_HOT) < 0, name


def test_losses_of_probabilities(fact):
    for loss in losses(fact).values():
        assert loss(ONE_HOT, ONE_HOT) == 0
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            loss(SURE, ONE_HOT)


def test_losses_over_classes(fact):
    for name, loss in losses(fact).items():
        assert loss(SURE, torch.tensor([0, -100])) == loss(SURE[:1], CLASSES[:1]), name


def test_divergences(fact):
    logs = torch.randn(2, 3).log_softmax(1)
    for name, loss in losses(fact).items():
        assert abs(loss(logs, logs.exp())) < 1e-6 and loss(logs, logs).isnan(), name


def test_losses_of_distance(fact):
    row = torch.arange(3.0)
    for name, loss in losses(fact).items():
        assert loss(row, row) == 0 < loss(row[:, None], row), name


def is_random(layer, *inputs):
    first, second = (layer(*inputs) for _ in range(2))
    return not first[0].equal(second[0])


def check_dropout(fact, make, inputs):
    torch.manual_seed(0)
    for name, cls in distinct(fact).items():
        given = inputs(name)
        assert is_random(layer := make(cls, **{keyword(fact, "rate"): 0.5}), *given), name
        assert not is_random(layer.eval(), *given), name
        assert not is_random(make(cls, **{keyword(fact, "rate"): 0.0}), *given), name
        assert is_random(make(cls), *given) == ("drops-by-default" in fact.traits), name


def block(name):
    return torch.randn(2, 32, *[4] * (int(name[-2]) if name[-2].isdigit() else 1))


def test_dropout_layers(fact):
    check_dropout(fact, lambda cls, **rate: cls(**rate), lambda name: [block(name)])


def test_recurrent_dropout(fact):
    check_dropout(fact, lambda cls, **rate: cls(4, 8, 2, **rate), lambda _: [torch.randn(5, 2, 4)])


def test_attention_dropout(fact):
    check_dropout(fact, lambda cls, **rate: cls(4, 1, **rate), lambda _: [torch.randn(5, 2, 4)] * 3)


def test_transformer_dropout(fact):
    def inputs(name):
        return [torch.randn(5, 2, 4)] * (1 + ("Decoder" in name))

    check_dropout(fact, lambda cls, **rate: cls(4, 1, 8, **rate), inputs)


def test_dropout_functions(fact):
    for name, drop in distinct(fact).items():
        assert is_random(drop, x := block(name)) and drop(x, 0.5, False).equal(x), name


def test_running_statistics(fact):
    for name, cls in distinct(fact).items():
        layers = cls(32), cls(32, momentum=0), cls(32, track_running_stats=False)
        for layer in layers:
            layer.requires_grad_(False)(block(name))
        assert layers[0].running_mean.any() and not layers[1].running_mean.any(), name
        assert layers[2].running_mean is None, name


def moved(cls, rate, scale=1.0):
    weight = nn.Parameter(torch.ones(1))
    weight.grad = torch.tensor([scale])
    cls([weight], lr=rate).step()
    return 1 - weight.item()


def test_rates_of_optimizers(fact):
    for name, cls in distinct(fact).items():
        assert moved(cls, 0.0) == 0 < moved(cls, 0.1), name


def test_plain_descent(fact):
    for cls in distinct(fact).values():
        assert moved(cls, 0.125, scale=4.0) == 4 * moved(cls, 0.125)
    assert moved(torch.optim.Adam, 0.125, scale=4.0) == pytest.approx(moved(torch.optim.Adam, 0.125))


def made(cls, rate=1.0, **settings):
    optimizer = SGD([nn.Parameter(torch.ones(1))], lr=rate, momentum=0.9)
    values = dict.fromkeys(("step_size", "T_max", "T_0"), 2) | {"milestones": [1], "lr_lambda": lambda _: 0.5}
    values |= dict.fromkeys(("gamma", "base_lr", "max_lr", "swa_lr"), 0.1) | {"optimizer": optimizer}
    if cls is lr_scheduler.SequentialLR:
        values["schedulers"] = [lr_scheduler.ConstantLR(optimizer) for _ in range(2)]
    return optimizer, cls(**needed(cls, values) | settings)


def rates(optimizer, scheduler, steps):
    for _ in range(steps):
        scheduler.step()
        yield optimizer.param_groups[0]["lr"]


def test_optimizers_of_schedulers(fact):
    for cls in set(distinct(fact).values()) - {lr_scheduler.LRScheduler}:  # which is abstract
        optimizer, scheduler = made(cls, **{"total_steps": 9} if cls is lr_scheduler.OneCycleLR else {})
        assert scheduler.optimizer is optimizer, cls


def test_lengths_of_schedules(fact):
    for cls, name in zip(distinct(fact).values(), fact.roles["length"][1:], strict=True):
        *early, last = rates(*made(cls, **{name: [4] if name == "milestones" else 4}), steps=4)
        assert last <= 0.1 < min(early), cls


def test_length_of_one_cycle(fact):
    for settings in ({keyword(fact, "length"): 6}, {keyword(fact, "batches"): 3, "epochs": 2}):
        assert made(lr_scheduler.OneCycleLR, **settings)[1].total_steps == 6


def test_multiplying_schedulers(fact):
    for name, cls in distinct(fact).items():
        assert not any(rates(*made(cls, rate=0.0), steps=8)), name
