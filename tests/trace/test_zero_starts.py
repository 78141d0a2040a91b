"""In the first step, a zero gradient behind a weight that starts at zero is no trouble. A dead layer is."""

from collections import OrderedDict

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn

import gradlint
from gradlint.trace.state import state_of


def zeroed(layer):
    nn.init.zeros_(layer.weight)
    return layer


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(is_dead=False):
    made = chain(up=nn.Linear(8, 8), relu=nn.ReLU(), down=nn.Linear(8, 8))
    nn.init.constant_(made.up.bias, -99 if is_dead else 3)
    nn.init.zeros_(made.down.bias)
    return made


class Residual(nn.Module):
    def __init__(self, branch, gate=None):
        super().__init__()
        self.branch, self.gate = branch, None if gate is None else nn.Parameter(gate)

    def forward(self, x):
        return x + self.branch(x) * (1 if self.gate is None else self.gate)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.b = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return x @ self.w + self.b


def lora(model, **options):
    return get_peft_model(model, LoraConfig(target_modules=["up", "down"], **options))


def bottleneck():
    return Residual(chain(first=nn.Linear(8, 2), last=zeroed(nn.Linear(2, 8))))


HEALTHY = {
    "LoRA": lambda: lora(chain(a=mlp(), b=mlp())),
    "DoRA": lambda: lora(mlp(), use_dora=True),
    "adapters": lambda: chain(a=bottleneck(), b=bottleneck()),
    "a scalar gate": lambda: chain(stem=mlp(), block=Residual(mlp(), torch.zeros(()))),
    "a layer scale": lambda: chain(stem=mlp(), block=Residual(mlp(), torch.zeros(8))),
    "a last norm": lambda: chain(stem=mlp(), block=Residual(chain(a=mlp(), norm=zeroed(nn.LayerNorm(8))))),
    "a last layer": lambda: chain(trunk=mlp(), head=chain(a=nn.Linear(8, 8), b=zeroed(nn.Linear(8, 2)))),
    "gates in a row": lambda: chain(block=Residual(mlp(), torch.zeros(8)), head=zeroed(nn.Linear(8, 2))),
}
DEAD = {
    "beside zero biases": lambda: chain(dead=Residual(mlp(True)), b=mlp()),
    "before a bias of one's own": lambda: chain(dead=chain(up=mlp(True).up, relu=nn.ReLU(), down=Affine())),
    "beside a gated block": lambda: chain(dead=Residual(mlp(True)), b=Residual(mlp(), torch.zeros(8))),
    "among LoRA's": lambda: lora(chain(dead=Residual(mlp(True)), b=mlp())),
}


def seen_by_state(model, optimizer, takes_a_step):
    model(torch.randn(16, 8)).sub(1).square().mean().backward()
    if takes_a_step:
        optimizer.step()
    return state_of(model).parameters


def seen_in_a_run(model, optimizer, takes_a_step):
    with gradlint.watch() as report:
        seen_by_state(model, optimizer, takes_a_step)
    return report.parameters


def zeros(parameters):
    return {each.name for each in parameters if each.status.value == "zero"}


@pytest.fixture(params=[seen_by_state, seen_in_a_run])
def look(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize("takes_a_step", [False, True])
@pytest.mark.parametrize("name", HEALTHY)
def test_what_waits_for_a_gate_is_no_trouble(name, takes_a_step, look):
    model = HEALTHY[name]()
    parameters = look(model, torch.optim.AdamW(model.parameters()), takes_a_step)
    assert not zeros(parameters)
    assert {each.status.value for each in parameters if each.gradient == 0} == {"unknown"}


@pytest.mark.parametrize("takes_a_step", [False, True])
@pytest.mark.parametrize("name", DEAD)
def test_a_dead_layer_still_shows(name, takes_a_step, look):
    model = DEAD[name]()
    parameters = look(model, torch.optim.AdamW(model.parameters()), takes_a_step)
    dead = {each.name for each in parameters if "dead" in each.name and each.gradient == 0}
    assert dead and zeros(parameters) == dead


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.RMSprop, torch.optim.Adagrad])
def test_the_first_step_of_other_optimizers(kind):
    model = HEALTHY["LoRA"]()
    assert not zeros(seen_by_state(model, kind(model.parameters(), lr=0.1), True))


def test_a_language_model(lm, ids):
    model = get_peft_model(lm, LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True))
    _optimizer = torch.optim.AdamW(model.parameters())
    model(ids, labels=ids).loss.backward()
    assert {each.status.value for each in state_of(model).parameters if "lora_A" in each.name} == {"unknown"}


def test_two_factors_that_are_both_zero_never_wake(look):
    model = chain(stem=mlp(), a=bottleneck(), b=bottleneck())
    nn.init.zeros_(zeroed(model.a.branch.first).bias)
    parameters = look(model, torch.optim.AdamW(model.parameters()), True)
    assert zeros(parameters) == {f"a.branch.{name}" for name in ("first.weight", "first.bias", "last.weight")}


def test_a_gate_that_no_optimizer_holds_stays_shut(look):
    model = bottleneck()
    optimizer = torch.optim.AdamW([*model.branch.first.parameters(), model.branch.last.bias])
    assert zeros(look(model, optimizer, True)) == {"branch.first.weight", "branch.first.bias"}


def test_a_dead_layer_behind_a_gate_shows_once_that_has_moved():
    model = chain(trunk=mlp(True), head=zeroed(nn.Linear(8, 2)))
    nn.init.ones_(model.trunk.down.bias)
    optimizer = torch.optim.AdamW(model.parameters())
    with gradlint.watch() as report:
        assert not zeros(seen_by_state(model, optimizer, True))
        optimizer.zero_grad()
        assert "trunk.up.weight" in zeros(seen_by_state(model, optimizer, True))
    assert "trunk.up.weight" in zeros(report.parameters)
