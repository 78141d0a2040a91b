"""The deep tier's shortcuts are taken, and lose nothing."""

from contextlib import nullcontext

import pytest
import torch
from support import traced, write
from torch import nn

import gradlint
from gradlint.trace.provenance.tracker import Provenance
from gradlint.trace.tiers import quiet
from gradlint.trace.tiers.mode import DeepTierMode
from gradlint.trace.tracer import Tracer

LOSSES = {
    "healthy": lambda lm, ids: lm(ids, labels=ids).loss,
    "an early cut": lambda lm, ids: lm(inputs_embeds=lm.transformer.wpe(ids).detach()).logits.std(),
    "a late cut": lambda lm, ids: lm.lm_head(lm.transformer(ids)[0].detach()).std(),
    "a dead term": lambda lm, ids: lm(ids, labels=ids).loss + nn.Softplus()(lm(ids).logits.detach()).mean(),
}


def trace(lm, ids, loss):
    optimizer = torch.optim.SGD(lm.parameters(), lr=0)
    torch.manual_seed(0)
    with Tracer() as tracer:
        for _ in range(3):
            optimizer.zero_grad()
            loss(lm, ids).backward()
            optimizer.step()
    return tracer.trace


@pytest.mark.parametrize("name", LOSSES)
def test_the_trace_is_the_same_without_them(name, lm, ids, monkeypatch):
    calls, traces, record = [], [], Provenance.record
    monkeypatch.setattr(Provenance, "record", lambda *args: calls[-1].append(record(*args)))
    for context in (nullcontext(), torch.device(lm.device)):  # with another mode, every call is followed
        monkeypatch.setattr(quiet, "FEWEST_MODULES", 999 if calls else quiet.FEWEST_MODULES)
        calls.append([])
        with context:
            traces.append(trace(lm, ids, LOSSES[name]))
    assert traces[0] == traces[1]
    assert traces[0].observations and not traces[0].gaps
    assert len(calls[0]) < len(calls[1]) / (5 if name == "healthy" else 1)


def test_the_deep_tier_goes_on_after_a_step_that_raised():
    model, sparse = nn.Linear(2, 2), nn.Embedding(2, 2, sparse=True)
    with gradlint.watch() as report:
        sparse(torch.tensor(0)).sum().backward()
        with pytest.raises(RuntimeError, match="sparse"):
            torch.optim.Adam(sparse.parameters()).step()
        output = model(torch.ones(2))
        optimizer = torch.optim.SGD(model.parameters())
        (output.mean() + output.detach().std()).backward()
        optimizer.step()
    assert [each.code for each in report.findings if each.fails] == ["GL101"]
    assert torch._C._len_torch_function_stack() == 0


def test_one_optimizer_may_zero_the_gradients_of_another():
    model = nn.Linear(2, 1)
    clearing, stepping = (torch.optim.SGD(model.parameters(), lr=0.1) for _ in range(2))
    with gradlint.watch() as report:
        for _ in range(4):
            clearing.zero_grad(set_to_none=False)
            model(torch.ones(2)).square().backward()
            stepping.step()
    report.assert_healthy()


def test_a_librarys_block_is_followed_once(lm, ids, monkeypatch):
    calls, handle = [], DeepTierMode._is_routine
    monkeypatch.setattr(DeepTierMode, "_is_routine", lambda *args: calls.append(0) or handle(*args))
    counts = []
    for fewest in (quiet.FEWEST_MODULES, 999):
        monkeypatch.setattr(quiet, "FEWEST_MODULES", fewest)
        calls.clear()
        counts.append((trace(lm, ids, LOSSES["healthy"]).parameters, len(calls)))
    assert counts[0][0] == counts[1][0] and counts[0][1] < counts[1][1] / 2


@pytest.mark.parametrize("way", ["a hook", "a patched class"])
def test_the_users_code_inside_a_later_block_is_still_followed(way, lm, ids, monkeypatch):
    last, steps, forward = lm.transformer.h[-1].mlp, [], type(lm.transformer.h[-1].mlp).forward

    def cut(module, output):
        output = output * 1
        return output.detach() if module is last and len(steps) > 1 else output

    def loss(lm, ids):
        steps.append(0)
        if way == "a hook" and len(steps) == 2:
            last.register_forward_hook(lambda module, _, output: cut(module, output))
        return lm(ids, labels=ids).loss

    if way == "a patched class":
        monkeypatch.setattr(type(last), "forward", lambda module, x: cut(module, forward(module, x)))
    found = [
        each.finding for each in trace(lm, ids, loss).observations if each.code == "GL101" and each.finding
    ]
    assert ["output.detach()" in each.span.line for each in found] == [True]


def test_a_late_read_of_a_gradient_is_seen(tmp_path):
    """The watch on `.grad` is taken off only where none of the user's files has the word."""
    loop = """
    import torch, logs
    model = torch.nn.Linear(2, 1)
    model.bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(20):
        optimizer.zero_grad()
        model(torch.ones(2)).backward()
        optimizer.step()
    logs.show(model)
    """
    write(tmp_path, {"a.py": loop, "logs.py": "def show(model):\n    print(model.bias.grad.norm())"})
    assert [each["code"] for each in traced(tmp_path, "--no-lint", "a.py")[1]] == ["GL401"]


@pytest.mark.parametrize("through", ["data", "a mask"])
def test_a_nan_that_comes_in_at_a_plain_layer_is_traced_to_it(through):
    model, bad = nn.Linear(2, 2), torch.full((1, 2, 2), torch.nan)
    optimizer = torch.optim.SGD(model.parameters())
    attend = nn.functional.scaled_dot_product_attention
    with gradlint.watch() as report:
        hidden = nn.functional.gelu(model(torch.ones(1, 2, 2)))
        hidden = attend(hidden, hidden, bad) if through == "data" else attend(hidden, hidden, hidden, bad)
        hidden.square().sum().backward()
        optimizer.step()
    assert [(each.code, "attend(" in each.span.line) for each in report.findings] == [("GL111", True)]
