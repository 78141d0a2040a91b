"""The tracer changes nothing that a program computes, and leaves nothing behind."""

import copy
import gc
import io
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

import gradlint
from gradlint.trace.provenance import Provenance
from gradlint.trace.startup import Stop
from gradlint.trace.tracer import Tracer


def torch_state():
    return (
        torch._C._len_torch_function_stack(),
        dict(nn.modules.module._global_forward_pre_hooks),
        dict(torch.optim.Optimizer.profile_hook_step.__globals__["_global_optimizer_post_hooks"]),
        dict(vars(nn.Parameter)),
        (torch.autograd.backward, torch.overrides.has_torch_function, torch.utils.swap_tensors),
    )


def fingerprint(model):
    saved = io.BytesIO()
    generators = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    torch.save([model.state_dict(), torch.get_rng_state(), generators], saved)
    return [
        tensor.cpu().tolist()
        for tensor in torch.utils._pytree.tree_leaves(torch.load(io.BytesIO(saved.getvalue())))
    ]


def test_a_loop_with_autocast_and_sampling_is_bit_identical(lm, ids):
    def fit(context):
        torch.manual_seed(1)
        model = copy.deepcopy(lm).train()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(ids.device.type)
        with context as report:
            for _ in range(5):
                with torch.autocast(ids.device.type):
                    tokens = model.generate(ids, max_new_tokens=2, do_sample=True, pad_token_id=0)
                    loss = model(tokens, labels=tokens).loss
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return fingerprint(model), report

    traced, report = fit(gradlint.watch())
    assert traced == fit(nullcontext())[0] != fingerprint(lm)
    report.assert_healthy()


def test_trainer_is_bit_identical(lm, ids, tmp_path):
    def fit(context):
        model = copy.deepcopy(lm)
        quiet = {"report_to": "none", "save_strategy": "no", "use_cpu": not ids.is_cuda}
        args = TrainingArguments(tmp_path, max_steps=5, gradient_accumulation_steps=2, **quiet)
        rows = [{"input_ids": row, "labels": row} for row in ids.cpu().repeat(8, 1)]
        with context as report:
            Trainer(model, args, train_dataset=rows).train()
        return fingerprint(model), report

    traced, report = fit(gradlint.watch())
    assert traced == fit(nullcontext())[0]
    assert str(report) == "Traced 10 backward passes and 5 optimizer steps. No fault found."


def test_attention_keeps_its_fast_path(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).to(device).eval()
    x, padding = (
        torch.randn(2, 3, 8, device=device),
        torch.tensor([[0, 0, 1], [0, 0, 0]], device=device).bool(),
    )
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        with gradlint.watch():
            assert torch.equal(encoder(x, src_key_padding_mask=padding), expected)


def test_a_compiled_model_keeps_one_graph(device):
    model, x = nn.TransformerEncoderLayer(8, 2, dropout=0.0).to(device), torch.randn(2, 3, 8, device=device)
    expected = model(x)
    with gradlint.watch() as report:
        output = torch.compile(model, backend="eager", fullgraph=True)(x)
        output.sum().backward()
        assert torch.compile(lambda: model.linear1.bias.grad + 1, backend="eager", fullgraph=True)().any()
    assert torch.equal(output, expected)
    assert [finding.code for finding in report.findings] == ["GL005"]
    assert "torch.compile" in report.findings[0].message


def test_nothing_is_left_after_an_error_even_below_another_mode(device):
    before = torch_state()
    other = torch.device(device)
    with pytest.raises(KeyboardInterrupt), gradlint.watch():
        assert torch_state() != before
        other.__enter__()
        raise KeyboardInterrupt
    assert torch._C._len_torch_function_stack() == before[0] + 1
    other.__exit__(None, None, None)
    assert torch_state() == before


def test_a_fault_in_the_tracer_does_not_reach_the_program(monkeypatch):
    monkeypatch.setattr(Provenance, "record", lambda *_: 1 / 0)
    counter = torch.zeros(1)
    with gradlint.watch() as report:
        counter.add_(1)
        counter.add_(1)
    assert counter.item() == 2
    assert "ZeroDivisionError" in report.findings[0].message


def test_a_faulty_tracer_still_stops_after_its_steps(monkeypatch):
    monkeypatch.setattr(Provenance, "record", lambda *_: 1 / 0)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(Stop, match="2 optimizer steps"), Tracer(stop_after=2):
        for _ in range(5):
            model(torch.ones(2)).backward()
            optimizer.step()


def test_models_and_activations_are_freed(device):
    with gradlint.watch():
        model = nn.Linear(2, 2).to(device)
        output = model(torch.ones(2, device=device))
        cut = output.detach()
        output.sum().backward()
        torch.utils.swap_tensors(cut, torch.zeros(2, device=device))
        references = [weakref.ref(each) for each in (model, model.weight, output, cut)]
        del model, output, cut
        gc.collect()
        assert [reference() for reference in references] == [None] * 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_tracer_never_waits_for_the_gpu():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).cuda(), torch.randn(4, 8, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with gradlint.watch() as report:
            for _ in range(5):
                with torch.no_grad():
                    target = model(x)
                (model(x) - target).square().mean().backward()
                optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    report.assert_healthy()
