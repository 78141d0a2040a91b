"""What the tracer reports by itself, and what it leaves alone."""

import threading

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradlint


def sample(lm, ids):
    options = {"output_logits": True, "output_hidden_states": True, "return_dict_in_generate": True}
    return lm.generate(ids, max_new_tokens=2, pad_token_id=0, **options)


def train(parameters, loss, steps=3):
    optimizer = torch.optim.SGD(parameters, lr=0.01)
    with gradlint.watch() as report:
        for _ in range(steps):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return report


def summary(report):
    return [(finding.code, finding.severity.value) for finding in report.findings]


@pytest.mark.parametrize(
    "combine",
    [
        lambda live, dead: live + 0.1 * dead,
        lambda live, dead: (dead + live) / 2,
        lambda live, dead: live - dead,
        lambda live, dead: torch.stack([live, dead]).mean(),
        lambda live, dead: sum([dead, live]),
        lambda live, dead: dead.add_(live),
        lambda live, dead: live + 2 * dead.requires_grad_(),
    ],
)
def test_dead_term(combine, lm, ids):
    report = train(
        lm.parameters(), lambda: combine(lm(ids, labels=ids).loss, sample(lm, ids).logits[0].mean())
    )
    assert summary(report) == [("GL201", "warning")]
    assert "lm.generate(" in report.findings[0].span.line
    with pytest.raises(AssertionError, match="GL201 warning, confirmed"):
        report.assert_healthy()


def test_model_reached_only_through_generate(lm, ids):
    head = nn.Linear(16, 1).to(ids.device)

    def loss():
        return head(sample(lm, ids).hidden_states[0][-1]).mean()

    assert summary(train([*lm.parameters(), *head.parameters()], loss)) == [("GL201", "warning")]
    train(head.parameters(), loss).assert_healthy()  # a probe on a model that is not meant to train


@pytest.mark.parametrize("recipe", ["reinforce", "ratio", "distil", "baseline"])
def test_sampling_then_a_real_forward(recipe, lm, ids):
    def loss():
        out = sample(lm, ids)
        new, old = lm(out.sequences).logits[:, 5].log_softmax(-1), out.logits[0].log_softmax(-1)
        reward = (out.sequences[:, -1] % 2).float()
        return {
            "reinforce": lambda: -(new.sum(-1) * (reward - reward.mean())).mean(),
            "ratio": lambda: (new - old).exp().mean() + (new - old).mean(),
            "distil": lambda: F.cross_entropy(new, old.exp()) + (old.exp() * old).sum(-1).mean(),
            "baseline": lambda: (new.mean() - reward.mean()) ** 2,
        }[recipe]()

    report = train(lm.parameters(), loss)
    report.assert_healthy()
    assert all(parameter.trainable and parameter.reached for parameter in report.parameters)
    assert report.parameters[0].name == "transformer.wte.weight"


def test_a_frozen_model_that_checkpointing_keeps_running(lm, ids):
    optimizer_parameters = list(lm.parameters())
    lm.requires_grad_(False).train().enable_input_require_grads()
    (finding,) = train(optimizer_parameters, lambda: lm(ids, labels=ids).loss).findings
    assert (finding.code, finding.evidence) == (
        "GL301",
        "0 of 28 parameters require grad, and the optimizer stepped with no gradient",
    )


@pytest.mark.parametrize(("target", "expected"), [("out_proj", [("GL701", "warning")]), ("self_attn", [])])
def test_adapters_inside_a_reentrant_checkpoint(target, expected, device):
    config = LoraConfig(target_modules=[target, "linear1"])
    model = get_peft_model(nn.TransformerEncoderLayer(8, 2, 16), config).to(device)
    x = torch.randn(3, 2, 8, device=device, requires_grad=True)
    report = train(model.parameters(), lambda: checkpoint(model, x, use_reentrant=True).square().mean())
    assert summary(report) == expected
    reached = {p.name for p in report.parameters if p.reached}
    assert "base_model.model.linear1.lora_B.default.weight" in reached
    assert "Traced 3 backward passes" in str(report)


def test_a_late_none_is_caught_by_the_cheap_tier(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(AttributeError), gradlint.watch() as report:
        for step in range(10):
            model[0].requires_grad_(step < 8)
            optimizer.zero_grad()
            model(torch.ones(2, device=device)).backward()
            for parameter in model.parameters():
                parameter.grad.clamp_(-1, 1)
            optimizer.step()
    (finding,) = report.findings
    assert "None on 2 of 4 parameters, 2 of them frozen: `0.weight`, `0.bias`" in finding.evidence


def test_an_unrelated_none_is_not_blamed_on_a_guarded_read():
    model = nn.Linear(2, 1)
    with pytest.raises(AttributeError), gradlint.watch() as report:
        assert [p for p in model.parameters() if p.grad is not None] == []
        {}.get("scheduler").step()
    assert summary(report) == [("GL005", "note")]


def test_differentiating_by_a_detached_scalar(device):
    model = nn.Linear(2, 1).to(device)
    with gradlint.watch() as report:
        model(torch.ones(2, device=device)).detach().requires_grad_().exp().backward()
    report.assert_healthy()


def test_inference_mode(device):
    model = nn.Linear(2, 1).to(device)
    with pytest.raises(RuntimeError), gradlint.watch() as report:
        with torch.inference_mode():
            output = model(torch.ones(2, device=device))
        output.clone().sum().backward()
    assert summary(report) == [("GL202", "error")]


def test_what_was_not_traced_is_not_called_healthy():
    model = nn.Linear(2, 1)
    with gradlint.watch() as idle:
        model(torch.ones(2))
    with gradlint.watch() as threaded:
        thread = threading.Thread(target=lambda: model(torch.ones(2)).backward())
        thread.start()
        thread.join()
    with pytest.raises(RuntimeError), gradlint.watch() as unexplained:
        torch.ones(()).backward()
    for report, says in (
        (idle, "no backward pass"),
        (threaded, "another thread"),
        (unexplained, "not found"),
    ):
        with pytest.raises(AssertionError, match=says):
            report.assert_healthy()


def test_each_status(device):
    names = ["learning", "frozen", "unreached", "zero", "not in optimizer", "frozen after its forward pass"]
    model = nn.ModuleDict({name: nn.Linear(2, 1, bias=False) for name in names}).to(device)
    model["frozen"].requires_grad_(False)
    held = [layer.weight for name, layer in model.items() if name != "not in optimizer"]

    def loss():
        model[names[-1]].requires_grad_(True)
        outputs = [layer(torch.ones(2, device=device) * (name != "zero")) for name, layer in model.items()]
        model[names[-1]].requires_grad_(False)
        return sum(outputs[:2] + outputs[3:])

    parameters = train(held, loss).parameters
    assert [each.status.value for each in parameters] == [*names[:-1], "frozen"]
    assert [(each.reached, each.gradient) for each in parameters[::5]] == [(True, 1.0), (False, None)]
