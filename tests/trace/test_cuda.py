"""What only a GPU shows: waits for the device, captured graphs, streams and the device's memory."""

import gc
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import gradlint
from gradlint.trace.records.meter import Meter

from .replay.replaying import replay
from .runs import mlp

pytestmark = pytest.mark.cuda
MB = 1 << 20


@contextmanager
def counting_waits(counts):
    """Adds to `counts` how often CUDA made the host wait inside the block."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.append(sum("called a synchronizing" in str(each.message) for each in said))


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_tracer_adds_at_most_one_wait_a_step_and_most_steps_have_none(dtype, fused):
    def waits(context):
        torch.manual_seed(0)
        model, x, counts = mlp().cuda(), torch.randn(6, 4, device="cuda"), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cuda", 128.0, enabled=dtype is torch.float16)
        with context:
            for _ in range(100):
                with counting_waits(counts):
                    with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
                        loss = nn.functional.mse_loss(model(x), x[:, :2])
                    scaler.scale(loss).backward()
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
        return torch.tensor(counts)

    added = waits(gradlint.watch()) - waits(nullcontext())
    assert added.max() == 1
    assert added.sum() <= 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("extreme", [-3.0, torch.inf, torch.nan])
def test_a_reading_is_the_same_as_on_a_cpu(dtype, extreme):
    """CUDA reduces with another kernel, which must not pass over a NaN or round a tiny value to zero."""
    large, tiny = torch.rand(300_000, dtype=dtype), torch.full((3,), torch.finfo(dtype).tiny, dtype=dtype)
    large[123_456] = extreme
    meter, readings = Meter(), []
    for device in ("cpu", "cuda"):
        tensors = [each.to(device) for each in (large, tiny, torch.zeros(2, dtype=dtype))]
        meter.largest([*tensors, tensors[0].view(1000, 300).t(), tensors[0][::2]], readings.append)
    meter.flush()
    assert repr(readings[1]) == repr(readings[0])


def test_a_reading_waits_for_the_stream_that_made_it():
    meter, readings, stream = Meter(), [], torch.cuda.Stream()
    for value in (1.0, 7.0):  # the first time round, loading the kernels makes the host wait
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            meter.largest([torch.full((4,), value, device="cuda")], readings.extend)
        meter.flush()
    assert readings == [1, 7]


CAPTURE = """
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2)).cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, capturable=True)
x, stream, graph = torch.randn(6, 4, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
def step():
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), x[:, :2]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    for _ in range(warm_up):
        step()
torch.cuda.current_stream().wait_stream(stream)
with torch.cuda.graph(graph):
    step()
"""
REPLAYS = """
for _ in range(20):
    x.normal_()
    graph.replay()
"""


def weights(namespace):
    return [each.tolist() for each in namespace["model"].parameters()]


@pytest.mark.parametrize("warm_up", [1, 2, 3, 15], ids="after {} steps".format)
def test_a_whole_step_in_a_cuda_graph_computes_the_same_and_raises_no_alarm(warm_up):
    """The capture falls in the deep tier, at its end, in the cheap tier, and where that would fetch."""
    untraced, traced = ({"torch": torch, "warm_up": warm_up} for _ in range(2))
    exec(CAPTURE + REPLAYS, untraced)
    with gradlint.watch() as report:
        exec(CAPTURE + REPLAYS, traced)
    assert weights(traced) == weights(untraced)
    assert not any(each.fails for each in report.findings), str(report)


def test_what_a_cuda_graph_trains_in_a_replay_is_put_back():
    untouched, replayed = ({"torch": torch, "warm_up": 3} for _ in range(2))
    exec(CAPTURE + REPLAYS, untouched)
    exec(CAPTURE, replayed)
    before = weights(replayed)
    replay(REPLAYS, replayed)
    assert weights(replayed) == before
    exec(REPLAYS, replayed)
    assert weights(replayed) == weights(untouched) != before


def test_a_replay_keeps_its_snapshot_off_the_device():
    cell = """for _ in range(3):
    optimizer.zero_grad()
    model(torch.ones(64, 4096, device="cuda")).square().mean().backward()
    optimizer.step()"""

    def peak(run):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        run(cell, namespace)
        return torch.cuda.max_memory_allocated()

    model = nn.Linear(4096, 4096, device="cuda")
    namespace = {"torch": torch, "model": model, "optimizer": torch.optim.Adam(model.parameters())}
    exec(cell, namespace)
    really, before = peak(exec), model.weight.cpu()
    assert 256 * MB < peak(replay) < really + MB
    assert torch.equal(model.weight.cpu(), before)
