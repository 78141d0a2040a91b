"""A headline names the part that is at fault, as the user wrote it, whichever half finds it."""

import runpy
from textwrap import dedent, indent

import pytest
from support import lint

import gradlint

PRELUDE = """
import torch
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.v_proj = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return x + self.q_proj(x) * self.v_proj(x)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.out = nn.Sequential(Block(), Block(), Block()), nn.Linear(4, 1)
    def forward(self, x):
        return self.out(self.layers(x))
def mlp():
    made = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    return made
"""
LOOP = """
optimizer = torch.optim.SGD({parameters}, lr=0.01)
for x in torch.randn(4, 8, 4):
    optimizer.zero_grad()
    ({output}).square().mean().backward()
    optimizer.step()
"""
BOTH = "[*encoder.parameters(), *probe.parameters()]"
TWO_MODELS = {
    "layers": "encoder = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))\nprobe = nn.Linear(4, 1)",
    "one layer": "encoder, probe = nn.Linear(4, 4), nn.Linear(4, 1)",
    "from a factory": "encoder = mlp().to('cpu')\nprobe = nn.Linear(4, 1)",
    "a class": "encoder = alias = Block()\nprobe = nn.Linear(4, 1)",
}


def program(folder, setup, parameters, output, in_main=False):
    body = dedent(setup) + LOOP.format(parameters=parameters, output=output)
    path = folder / "train.py"
    path.write_text(PRELUDE + (f"def main():\n{indent(body, '    ')}main()\n" if in_main else body))
    return path


def traced(path):
    with gradlint.watch() as report:
        runpy.run_path(str(path))
    return report.findings


@pytest.mark.parametrize("half", [lint, traced])
@pytest.mark.parametrize("in_main", [False, True], ids=["globals", "locals"])
@pytest.mark.parametrize("setup", TWO_MODELS)
@pytest.mark.parametrize(
    ("parameters", "output", "says"),
    [
        (
            BOTH,
            "probe(\n    encoder(x).detach()\n)",
            "`encoder` reaches the loss only through a detached value",
        ),
        (
            "probe.parameters()",
            "probe(\n    encoder(x)\n)",
            "`encoder` gets gradients but is in no optimizer",
        ),
    ],
    ids=["GL101", "GL302"],
)
def test_a_model_goes_by_its_variable(parameters, output, says, setup, in_main, half, tmp_path):
    (finding,) = half(program(tmp_path, TWO_MODELS[setup], parameters, output, in_main))
    assert finding.message.startswith(says)


@pytest.mark.parametrize("half", [lint, traced])
def test_a_model_that_a_plain_object_holds(half, tmp_path):
    setup = """
    class Agent:
        def __init__(self):
            self.encoder, self.probe = mlp(), nn.Linear(4, 1)
        def act(self, x):
            features = self.encoder(x)
            return self.probe(features)
    agent = Agent()
    """
    (finding,) = half(program(tmp_path, setup, "agent.probe.parameters()", "agent.act(x)"))
    assert finding.message.startswith("`encoder` gets gradients")


@pytest.mark.parametrize(
    ("left_out", "subject"),
    [
        ("'v_proj' in name", "each `v_proj` in `layers`"),
        ("'layers' in name", "`layers`"),
        ("'1.v_proj' in name", "`layers.1.v_proj`"),
        ("'v_proj' in name and '1' not in name", "each of `layers.0.v_proj` and `layers.2.v_proj`"),
        ("'bias' in name", "each `bias` in `net`"),
        ("name == 'out.bias'", "`out.bias`"),
        ("'out' in name or 'q_proj' in name", "each `q_proj` and `out` in `net`"),
        ("'out' in name or '.2.' in name", "each of `layers.2` and `out`"),
        (
            "'weight' in name and '1' not in name",
            "each of `layers.0.q_proj.weight`, `layers.0.v_proj.weight` and 3 more",
        ),
    ],
)
def test_only_what_is_left_out_is_blamed(left_out, subject, tmp_path):
    chosen = f"[p for name, p in net.named_parameters() if not ({left_out})]"
    (finding,) = traced(program(tmp_path, "net = Net()", chosen, "net(x)"))
    assert finding.message == f"{subject} gets gradients but is in no optimizer, so it never trains"
    assert "head" not in finding.help


@pytest.mark.parametrize(
    ("setup", "output", "subject"),
    [
        ("net = nn.Sequential(mlp(), probe)", "net(x)", "`net.0` "),
        ("encoder = mlp()\nnet = nn.Sequential(encoder, probe)", "net(x)", "`encoder` (`net.0`) "),
        ("nets = {'actor': mlp()}", "probe(\n    nets['actor'](x)\n)", "`nets['actor']` "),
        ("scale = nn.Parameter(torch.ones(()))", "probe(x) * scale", "`scale` "),
        ("nets = [mlp()]", "probe(next(map(nets[0], [x])))", "`Sequential` "),
    ],
)
def test_a_part_that_has_no_attributes_name(setup, output, subject, tmp_path):
    (finding,) = traced(program(tmp_path, f"probe = nn.Linear(4, 1)\n{setup}", "probe.parameters()", output))
    assert finding.message.startswith(subject)


def test_the_linter_does_not_call_a_numbered_layer_by_its_class(tmp_path):
    (finding,) = lint(program(tmp_path, "net = mlp()", "net[1].parameters()", "net(x)"))
    assert finding.message.startswith("a layer of `net` gets gradients")
