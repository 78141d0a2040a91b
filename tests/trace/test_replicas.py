"""Under `nn.DataParallel` with two replicas, a program gets the findings that it gets without it."""

from contextlib import nullcontext, suppress
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import gradlint
from gradlint.trace.tiers.replicas import Replicas

from .leftovers import changes, process_state
from .runs import adam, plain
from .two_devices import on_a_cpu

pytestmark = pytest.mark.filterwarnings("ignore:Was asked to gather", "ignore:None of the inputs")
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, two_gpus])])
def place(request):
    """A device, and what wraps a model for two of its kind."""
    if request.param == "cuda":
        yield "cuda", lambda module: nn.DataParallel(module, [0, 1])
        return
    with on_a_cpu() as wrap:
        yield "cpu", wrap


class Net(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.body, self.head, self.compute, self.is_late = nn.Linear(4, 8), nn.Linear(8, 2), forward, False

    def forward(self, x):
        return self.compute(self, x)


def healthy(net, x):
    return net.head(net.body(x).tanh())


def detached(net, x):
    features = net.body(x).tanh().detach()  # GL101
    return net.head(features)


def without_gradients(net, x):
    with torch.no_grad():
        features = net.body(x)  # GL202
    return net.head(features)


def wholly_detached(net, x):
    return healthy(net, x).detach()  # GL101


def dead_term(net, x):
    output = healthy(net, x)
    penalty = output.detach().square().mean()  # GL101
    return {"loss": output.square().mean() + penalty}


def dead_term_outside(net, x):
    output = healthy(net, x)
    penalty = output.detach().square().mean()  # GL101
    return {"loss": output.square().mean(), "penalty": penalty}


def detached_late(net, x):
    features = net.body(x).tanh()
    if net.is_late:
        features = features.detach()  # GL101
    return net.head(features)


def dead_clamp(net, x):
    features = net.body(x).clamp(min=50)  # GL110
    return net.head(features / 50)


def nan(net, x):
    spread = (net.body(x) * 0).sqrt()  # GL111
    return net.head(spread)


def dropped(net, x):
    net.body(x)  # GL308
    return net.head(x.repeat(1, 2))


def dead_checkpoint(net, x):
    return net.head(checkpoint(net.body, x, use_reentrant=True))  # GL706


def good_checkpoint(net, x):
    return checkpoint(net.head, net.body(x), use_reentrant=False)


def straight_through(net, x):
    soft = net.body(x)
    return net.head(soft + (soft.round() - soft).detach())


def with_a_target(net, x):
    output = healthy(net, x)
    return {"loss": F.mse_loss(output, output.detach().roll(1, 0) / 2)}


def routed(net, x):
    """Only the second replica's rows take the second way."""
    return net.head(net.body(x)) if x[0, 0] < 100 else net.head(net.body(x / 100) + net.spare(x / 100))


def train(net, device, wrap, steps=4, stem=None):
    torch.manual_seed(0)
    model = wrap(net.to(device))
    optimizer = adam(nn.ModuleList([model, stem or nn.Identity()]).to(device))
    for step in range(steps):
        net.is_late, x = step > 12, torch.randn(8, 4, device=device)
        x[4:, 0] += 1000 * (net.compute is routed)
        if stem:
            x = stem(x).detach()  # GL101
        optimizer.zero_grad()
        output = model(x)
        terms = output.values() if isinstance(output, dict) else [(output - 1).square()]
        with suppress(RuntimeError) if net.compute is wholly_detached else nullcontext():
            sum(each.mean() for each in terms).backward()
        optimizer.step()


def traced(*args, **kwargs):
    with gradlint.watch() as report:
        train(*args, **kwargs)
    return report


def outline(report):
    return [(each.code, each.severity, each.span) for each in report.findings], [
        (each.name.replace("module.", ""), each.status) for each in report.parameters
    ]


@pytest.mark.parametrize(
    "forward",
    [
        *(detached, without_gradients, wholly_detached, dead_term, dead_term_outside, detached_late),
        *(dead_clamp, nan, dropped, dead_checkpoint),
    ],
)
def test_a_fault_in_a_replica_is_found_at_its_line(forward, place):
    steps = 40 if forward is detached_late else 7
    report = traced(Net(forward), *place, steps)
    [finding] = report.findings
    assert finding.fails and finding.span.line.endswith(f"# {finding.code}")
    assert outline(report) == outline(traced(Net(forward), place[0], lambda net: net, steps))


@pytest.mark.parametrize("forward", [healthy, good_checkpoint, straight_through, with_a_target])
def test_a_spare_head_is_only_a_note(forward, place):
    reports = []
    for wrap in (place[1], lambda net: net):
        net = Net(forward)
        net.spare = nn.Linear(8, 3)
        reports.append(traced(net, place[0], wrap, 12))
    reports[0].assert_healthy()
    assert [each.code for each in reports[0].findings] == ["GL308"]
    assert outline(reports[0]) == outline(reports[1])


def test_a_layer_that_only_the_second_replica_calls(place):
    net = Net(routed)
    net.spare = nn.Linear(4, 8)
    assert traced(net, *place).findings == []


def test_a_cut_before_the_replicas(place):
    [finding] = traced(Net(healthy), *place, stem=nn.Linear(4, 4)).findings
    assert finding.fails and finding.span.line.endswith(f"# {finding.code}")


def test_replicas_that_run_without_gradients(place):
    device, wrap = place
    body, head = wrap(nn.Linear(4, 8).to(device)), nn.Linear(8, 1).to(device)
    optimizer = adam(nn.ModuleList([body, head]))
    with gradlint.watch() as report:
        for _ in range(4):
            optimizer.zero_grad()
            with torch.no_grad():
                features = body(torch.randn(8, 4, device=device))  # GL202
            head(features).square().mean().backward()
            optimizer.step()
    [finding] = report.findings
    assert finding.fails and finding.span.line.endswith(f"# {finding.code}")
    assert finding.related[0].span.line.strip() == "with torch.no_grad():"


def test_a_librarys_model(place, lm):
    device, wrap = place
    if lm.device.type != device:
        pytest.skip("the fixtures are on different devices")
    lm.spare, model = nn.Linear(4, 4).to(device), wrap(lm)
    optimizer, ids = adam(lm), torch.randint(40, (4, 6), device=device)
    with gradlint.watch() as report:
        for _ in range(4):
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids, use_cache=False).loss.mean().backward()
            optimizer.step()
    report.assert_healthy()
    assert [each.name for each in report.parameters if not each.reached] == [
        "module.spare.weight",
        "module.spare.bias",
    ]


def test_the_weights_are_the_same_and_nothing_is_left(place):
    def weights(context):
        torch.manual_seed(0)
        net = Net(dead_term)
        with context:
            train(net, *place, 12)
            with pytest.raises(RuntimeError, match="in replica 0"):
                place[1](net)(torch.ones(2, 3, device=place[0]))
        return plain(net.state_dict())

    expected, before = weights(nullcontext()), process_state(nn.parallel._functions.Gather)
    assert weights(gradlint.watch()) == expected
    assert changes(before, nn.parallel._functions.Gather) == []


@pytest.mark.parametrize(
    "name", ["_note_replica", "_carry_tag", "begin", "_note_copies", "_end", "_pin_nodes"]
)
def test_a_fault_in_the_tracer_stays_out_of_the_replicas(name, place, monkeypatch):
    untraced = Net(dead_term)
    net = deepcopy(untraced)
    train(untraced, *place)
    monkeypatch.setattr(Replicas, name, lambda *_: 1 / 0)
    assert "ZeroDivisionError" in str(traced(net, *place))
    assert plain(net.state_dict()) == plain(untraced.state_dict())
