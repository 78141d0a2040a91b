"""Small updates to bfloat16 weights are lost, unless the optimizer has a way to keep them."""

from functools import partial

import pytest
import torch
from torch import nn

import gradlint

RATE = 2e-6


class Plain(torch.optim.Optimizer):
    """Adam without its corrections. Subclasses differ in how they add the update."""

    def __init__(self, parameters, lr=RATE):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure and closure()
        for weight in self.param_groups[0]["params"]:
            state, gradient = self.state[weight], weight.grad.float()
            mean = state.setdefault("a", gradient.clone()).lerp_(gradient, 0.1)
            square = state.setdefault("b", gradient.square()).lerp_(gradient.square(), 0.001)
            self.add(weight, -self.param_groups[0]["lr"] * mean / (square.sqrt() + 1e-12), state)

    def add(self, weight, update, state):
        weight.add_(update)


class Random(Plain):
    generator = None

    def add(self, weight, update, state):
        exact = (weight + update).view(torch.int32)
        noise = torch.empty_like(exact).random_(1 << 16, generator=self.generator)
        weight.copy_(((exact + noise) & -(1 << 16)).view(torch.float32))


class OwnGenerator(Random):
    def add(self, weight, update, state):
        self.generator = self.generator or torch.Generator(weight.device)
        super().add(weight, update, state)


class Kahan(Plain):
    def add(self, weight, update, state):
        owed, before = state.setdefault("c", torch.zeros_like(weight)).add_(update), weight.clone()
        weight.add_(owed)
        owed.add_(before - weight)


class TextbookKahan(Plain):
    """The remainder has the other sign, and is not in `state`."""

    def add(self, weight, update, state):
        extra = vars(self).setdefault("extra", {})
        wanted = update - extra.get(weight, 0)
        after = (weight + wanted).to(weight.dtype)
        extra[weight] = (after - weight) - wanted
        weight.copy_(after)


class Master(Plain):
    def add(self, weight, update, state):
        weight.copy_(state.setdefault("c", weight.float()).add_(update))


class MastersInAList(Plain):
    def __init__(self, parameters):
        super().__init__(parameters := list(parameters))
        self.copies = [(each, each.detach().float()) for each in parameters]

    def add(self, weight, update, state):
        weight.copy_(next(copy for each, copy in self.copies if each is weight).add_(update))


def train(make, device, steps=4, closure=False, after_step=lambda optimizer: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.1), nn.Linear(32, 32)).to(device, torch.bfloat16)
    optimizer, x = make(model.parameters()), torch.randn(8, 32, device=device, dtype=torch.bfloat16)
    first = model[0].weight.detach().float()

    def backward():
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()

    with gradlint.watch() as report:
        for _ in range(steps):
            optimizer.step(backward if closure else backward())
            after_step(optimizer)
    return [each.code for each in report.findings], (model[0].weight - first).abs().mean() / (steps * RATE)


KEEPERS = [Random, OwnGenerator, Kahan, TextbookKahan, Master, MastersInAList]
with_and_without_a_closure = pytest.mark.parametrize("closure", [False, True], ids=["plain", "closure"])


@with_and_without_a_closure
@pytest.mark.parametrize("make", KEEPERS)
def test_updates_that_are_kept(make, closure, device):
    assert train(make, device, closure=closure)[0] == []


@with_and_without_a_closure
@pytest.mark.parametrize("make", [Plain, partial(torch.optim.AdamW, lr=RATE)])
def test_updates_that_are_lost(make, closure, device):
    assert train(make, device, closure=closure)[0] == ["GL509"]


@pytest.mark.parametrize("make", [Plain, *KEEPERS])
def test_the_verdict_agrees_with_how_far_the_weights_get(make):
    codes, share = train(make, "cpu", steps=200)
    assert (codes, bool(share > 0.5)) in [([], True), (["GL509"], False)]


@pytest.fixture
def torchao():
    """Its steps are compiled. With inductor, a cold cache would cost half a minute."""
    module = pytest.importorskip("torchao.optim")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        yield module


@pytest.mark.parametrize("name", ["_AdamW", "AdamW8bit"])
@pytest.mark.parametrize(("at_random", "codes"), [(True, []), (False, ["GL509"])])
def test_torchao(name, at_random, codes, torchao, device):
    assert (
        train(partial(getattr(torchao, name), lr=RATE, bf16_stochastic_round=at_random), device)[0] == codes
    )


def test_torchaos_rate_is_a_tensor(torchao, device):
    def warm_up(optimizer):
        optimizer.param_groups[0]["lr"].add_(RATE / 4)

    assert train(partial(torchao._AdamW, lr=RATE), device, after_step=warm_up)[0] == []
    assert train(partial(torchao._AdamW, lr=0.0), device)[0] == ["GL509"]


def test_a_fused_optimizer_under_a_scaler_loses_them_too(device):
    model = nn.Linear(32, 32).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-12, fused=True)
    scaler = torch.amp.GradScaler(device)
    with gradlint.watch() as report:
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(8, 32, device=device)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [each.code for each in report.findings] == ["GL509"]
