"""What goes wrong late is reported with its step and its line, and as soon as it is confirmed."""

import gc
import json
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from support import write
from torch import nn

import gradlint
from gradlint.trace.startup import Stop
from gradlint.trace.tiers import schedule
from gradlint.trace.tracer import Tracer

pytestmark = pytest.mark.filterwarnings("ignore")


def becomes_zero(hidden, is_late):
    return hidden.clamp(min=2 if is_late else -2).sum()  # here


def loses_a_term(hidden, is_late):
    penalty = hidden.square().mean()
    if is_late:
        penalty = penalty.detach()  # here
    return hidden.sin().sum() + penalty


def loses_its_graph(hidden, is_late):
    loss = hidden.square().sum()
    if is_late:
        loss = loss.detach()  # here
    return loss


def hides_that_it_has_no_graph(hidden, is_late):
    loss = hidden.square().sum()
    if is_late:
        loss = torch.tensor(loss.item(), requires_grad=True)  # here
    return loss


def takes_the_root_of_zero(hidden, is_late):
    squares = (hidden * (not is_late)).square().sum() + (not is_late)
    root = squares.sqrt()  # here
    return root + hidden.sum()


def takes_a_root_on_a_new_branch(hidden, is_late):
    loss = hidden.sin().sum()
    if is_late:
        loss = loss + (hidden - hidden).sqrt().sum()  # here
    return loss


def divides_by_an_empty_mask(hidden, is_late):
    mask = torch.full_like(hidden, not is_late)
    total = (hidden * mask).sum()
    mean = total / mask.sum()  # here
    return mean.square()


def takes_the_log_of_a_negative_number(hidden, is_late):
    shifted = hidden + (-2 if is_late else 2)
    logs = shifted.log()  # here
    return (logs + 1).square().sum()


FAULTS = {
    becomes_zero: "GL110",
    loses_a_term: "GL101",
    loses_its_graph: "GL101",
    hides_that_it_has_no_graph: "GL101",
    takes_the_root_of_zero: "GL111",
    takes_a_root_on_a_new_branch: "GL111",
    divides_by_an_empty_mask: "GL111",
    takes_the_log_of_a_negative_number: "GL111",
}


def train(loss, late, steps, device="cpu"):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).to(device), torch.randn(4, 2, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss(model(x), step >= late).backward()
        optimizer.step()


@pytest.mark.parametrize("loss", FAULTS, ids=lambda each: each.__name__)
def test_the_step_and_the_line(loss, device):
    if loss in (takes_the_log_of_a_negative_number, divides_by_an_empty_mask) and (
        device != "cpu" or torch.__version__ < "2.7"
    ):
        pytest.skip("a loss that is NaN is traced back only on a CPU, and not with torch 2.6")
    late = 5000 if loss in (becomes_zero, loses_a_term, takes_the_root_of_zero) else 300
    with suppress(RuntimeError), gradlint.watch() as report:
        train(loss, late, late + 40, device)
    [found] = report.findings
    assert (found.code, found.fails, found.span.line[-6:]) == (FAULTS[loss], True, "# here"), str(report)
    assert f"step {late}" in found.evidence


def test_a_diagnosis_follows_every_operation_of_its_last_steps(device):
    def loss(hidden, is_late):
        hidden = hidden.logit() if is_late else hidden  # here
        return hidden.square().sum()

    with pytest.raises(Stop), Tracer(stop_after=50) as tracer:
        train(loss, 50, 99, device)
    [found] = [each.finding for each in tracer.trace.observations if each.finding]
    assert (found.code, found.span.line[-6:]) == ("GL111", "# here")


def test_memory_stays_flat(monkeypatch):
    """The deep tier comes back as often as it would in 100,000 steps."""
    monkeypatch.setattr(schedule, "LONGEST_ABSENCE", 32)
    model, blocks = nn.Linear(2, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    with Tracer(on_progress=id) as tracer:
        for step in range(1, 4097):
            optimizer.zero_grad()
            x = torch.ones(2, requires_grad=True)
            (model(x).exp() + model(x).detach() * (step % 7)).backward()
            optimizer.step()
            if step in (1024, 4096):
                gc.collect()
                sys._clear_type_cache()  # it keeps the names that torch looks up
                blocks.append(sys.getallocatedblocks())
    assert tracer.trace.steps == 4096 and not tracer.trace.gaps
    assert blocks[1] - blocks[0] < 90  # less than one for each visit


def test_a_fault_is_told_at_once_and_outlasts_a_kill(tmp_path):
    text = """
    import itertools, torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step in itertools.count(1):
        optimizer.zero_grad()
        (model(torch.ones(2)).square() * (step < 200)).sqrt().backward()
        optimizer.step()
    """
    write(tmp_path, {"a.py": text})
    command = [sys.executable, "-m", "gradlint", "run", "--no-lint", "-o", "r.json", "a.py"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        notice = next(line for line in process.stderr if line.startswith("gradlint"))
        process.send_signal(signal.SIGKILL)
    assert notice.startswith("gradlint, after step 208: a.py:6:5: GL111 error, confirmed")
    report = json.loads((tmp_path / "r.json").read_text())
    assert [each["code"] for each in report] == ["GL005", "GL111"]
    assert "had not ended" in report[0]["message"] and "step 200" in report[1]["message"]


def test_the_trace_so_far_leaves_the_tracer_going():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD([model.weight], lr=0.1)
    with Tracer() as tracer:
        for step in range(6):
            model(torch.ones(1, 2)).sum().backward()
            optimizer.step()
            model.zero_grad()
            if step == 3:
                early = tracer.so_far()
    assert (early.steps, tracer.trace.steps) == (4, 6)
    for trace in (early, tracer.trace):
        assert [each.code for each in trace.observations if each.finding] == ["GL302"]
