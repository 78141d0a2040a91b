"""The tracer changes nothing that a program computes, and leaves nothing behind."""

import gc
import json
import signal
import subprocess
import sys
import tracemalloc
import weakref
from contextlib import nullcontext

import pytest
import torch
from support import ROOT
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import gradlint
from gradlint.trace.provenance.tracker import Provenance
from gradlint.trace.startup import Stop
from gradlint.trace.tracer import Tracer

from .leftovers import PHASES, changes, process_state, without_collector

in_the_fresh_process = pytest.mark.xdist_group("leftovers")


@pytest.fixture(scope="module")
def endings():
    """What leftovers.py saw. In this process, an earlier trace could have left the same things already."""
    if not hasattr(signal, "setitimer"):
        pytest.skip("needs a timer signal")
    command = [sys.executable, "-m", "tests.trace.leftovers"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def train(model, optimizer, steps, reads=False):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 2, device=model.weight.device)).square().mean()
        loss.backward()
        if reads:
            assert loss.item() >= 0 and model.weight.grad.norm() >= 0
        optimizer.step()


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


@in_the_fresh_process
@pytest.mark.parametrize("ending", ["normal end", "exception", "interrupt"])
def test_nothing_is_left(ending, endings):
    assert endings["left"][ending] == {}


@in_the_fresh_process
def test_every_interrupt_reaches_the_caller(endings):
    assert endings["lost"] == []
    assert set(endings["hit"]) >= set(PHASES)


def test_nothing_is_left_after_an_error_even_below_another_mode(device):
    with gradlint.watch():  # for its imports
        pass
    other = torch.device(device)
    before = process_state()
    with pytest.raises(KeyboardInterrupt), gradlint.watch():
        assert "function modes" in changes(before)
        other.__enter__()
        raise KeyboardInterrupt
    assert torch._C._len_torch_function_stack() == len(before["function modes"]) + 1
    other.__exit__(None, None, None)
    assert changes(before) == []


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


def test_no_activation_outlives_its_step(lm, ids):
    """In both tiers, and whether the graph saved it, a cut took it or a probe measured it."""
    optimizer, made = torch.optim.AdamW(lm.parameters()), []

    def note(tensor):
        made.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor

    def step():
        with torch.autograd.graph.saved_tensors_hooks(lambda each: note(each.clone()), lambda each: each):
            logits = note(lm(ids).logits)
            with torch.no_grad():
                target = note(lm(ids).logits.softmax(-1))
            scaled = note(logits / note(logits.detach()).std())
            loss = note(nn.functional.cross_entropy(scaled.flatten(0, 1), target.flatten(0, 1)))
        assert loss.item() > 0 and not all(each.expired() for each in made)
        note(logits.exp())  # a graph that no backward pass frees
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # for its imports
    with without_collector(), gradlint.watch() as report:
        for number in range(12):
            made.clear()
            step()
            assert len(made) > 20 and all(each.expired() for each in made), number
    report.assert_healthy()


@pytest.mark.parametrize("steps", [1, 3, 5, 7, 8, 10])
def test_a_trained_model_is_freed_without_the_collector(steps, device):
    def survivors():
        model = nn.Linear(2, 1).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, steps, reads=True)
        held = {"model": model, "optimizer": optimizer, "weight": model.weight, "grad": model.weight.grad}
        held |= optimizer.state[model.weight]
        references = {name: weakref.ref(each) for name, each in held.items()}
        del model, optimizer, held
        return [name for name, reference in references.items() if reference() is not None]

    survivors()  # the first optimizer of a process is caught in a cycle by an import
    with without_collector():
        for context in (nullcontext(), gradlint.watch()):
            with context:
                assert survivors() == [], context


@pytest.mark.parametrize("reads", [False, True], ids=["plain", "reading the loss and a gradient"])
def test_memory_does_not_grow_over_2000_steps(reads, device):
    def in_use():
        gc.collect()
        sys._clear_type_cache()  # it keeps some thousand names of attributes alive
        tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        return tensors, tracemalloc.get_traced_memory()[0]

    model = nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.5)
    with without_collector(), gradlint.watch() as report:
        tracemalloc.start()
        try:
            train(model, optimizer, 400, reads)
            early_tensors, early_bytes = in_use()
            train(model, optimizer, 1600, reads)
            late_tensors, late_bytes = in_use()
        finally:
            tracemalloc.stop()
    assert late_tensors <= early_tensors
    assert late_bytes - early_bytes < 8 * 1600  # one pointer a step
    assert "2000 optimizer steps" in str(report).replace(",", "")
    report.assert_healthy()


def test_the_tracer_fetches_values_at_most_once_a_step(device):
    """Every way of reading a value would wait for a GPU. A profiler also sees what the tracer hides."""
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1)).to(device)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(4, 8, device=device)
    waits = []

    def count(frame, event, function):
        reads = ("tolist", "item", "numpy", "cpu", "nonzero", "equal", "synchronize")
        waits[-1] += event == "c_call" and function.__name__ in reads

    with gradlint.watch() as report, torch.profiler.profile(acc_events=True) as profile:
        for _ in range(40):
            waits.append(0)
            sys.setprofile(count)
            try:
                optimizer.zero_grad()
                (model(x) - 1).square().mean().backward()
                optimizer.step()
            finally:
                sys.setprofile(None)
    assert max(waits) == 1
    assert sum(waits) < 20
    assert "aten::_local_scalar_dense" not in {event.name for event in profile.events()}  # `float(tensor)`
    report.assert_healthy()


def test_a_models_own_listings_are_never_called():
    """peft's attention makes new parameters in them."""
    calls = []

    class Counting(nn.Linear):
        def named_modules(self, *args, **kwargs):
            calls.append(self)
            return super().named_modules(*args, **kwargs)

    model = Counting(2, 1)
    optimizer = torch.optim.SGD([model.weight, model.bias], lr=0.1)
    with gradlint.watch() as report:
        train(model, optimizer, 4)
    assert calls == []
    assert [each.name for each in report.parameters] == ["weight", "bias"]
