"""Code that torch compiles, records or transforms gives the same values under the tracer."""

import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x


class Branching(Residual):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).sin().cos()
            if x.isnan().any():  # a graph break in a loop sends the whole function back to Python
                x = x.nan_to_num()
        return x


def fit(model, x, compile_step=False):
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    step = torch.compile(step, backend="eager") if compile_step else step
    for _ in range(5):
        step()
    return list(model.parameters())


def per_sample_gradients(x):
    model = Residual().to(x.device)

    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).sum()

    weights = {name: each.detach() for name, each in model.named_parameters()}
    return list(torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x).values())


class Checkpointed(Residual):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return x


def compiled_blocks(x):
    """Compiled code then also runs inside the backward pass."""
    model = Checkpointed().to(x.device)
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    return fit(model, x)


def through_numpy(x):
    add = torch.compile(lambda a, array: a + torch.from_numpy(array), backend="eager")
    return [add(x.cpu(), x.cpu().numpy())]


PROGRAMS = {
    "a graph break": lambda x: fit(torch.compile(Branching().to(x.device), backend="eager"), x),
    "a compiled step": lambda x: fit(Residual().to(x.device), x, compile_step=True),
    "powers in one graph": lambda x: [
        torch.compile(lambda t: 2 ** (1 - t), backend="eager", fullgraph=True)(x)
    ],
    "compiled blocks under checkpointing": compiled_blocks,
    "from_numpy": through_numpy,
    "trace": lambda x: fit(torch.jit.trace(Residual().to(x.device), x), x),
    "script": lambda x: fit(torch.jit.script(Residual().to(x.device)), x),
    "scripted attention": lambda x: torch.jit.script(nn.MultiheadAttention(4, 2).to(x.device))(x, x, x),
    "export": lambda x: [torch.export.export(Residual().to(x.device), (x,), strict=True).module()(x)],
    "vmap": per_sample_gradients,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore")
def test_the_values_are_the_same(name, device):
    def run(context):
        torch.compiler.reset()
        torch.manual_seed(0)
        with context as report:
            return [each.tolist() for each in PROGRAMS[name](torch.randn(8, 4, device=device))], report

    traced, report = run(gradlint.watch())
    assert torch._C._len_torch_function_stack() == 0
    assert traced == run(nullcontext())[0]
    unseen = ("torch.compile", "no backward pass")
    assert [
        each.message for each in report.findings if not any(says in each.message for says in unseen)
    ] == []


def test_the_loss_around_a_compiled_model_is_still_traced(device):
    model, x = torch.compile(Residual().to(device), backend="eager"), torch.randn(8, 4, device=device)
    with gradlint.watch() as report:
        output = model(x)
        (output.mean() + output.detach().std()).backward()
    assert sorted(finding.code for finding in report.findings) == ["GL005", "GL101"]


def test_a_patched_function_can_be_sent_to_a_worker():
    with gradlint.watch():
        functions = [torch.nn.utils.clip_grad_value_, torch.autograd.backward, weakref.getweakrefs]
        assert pickle.loads(pickle.dumps(functions)) == functions
