"""A suspicion is refuted only by evidence, and is never confirmed by its line having run."""

import runpy

import pytest
from support import write

from gradlint.confirm import judge
from gradlint.core.catalog import rule
from gradlint.core.finding import Finding, Severity, Span
from gradlint.core.survey import Survey
from gradlint.trace.tracer import Tracer

CORRECT = """
import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, x in enumerate(torch.randn(8, 2, 4)):
    target = model(x + 1).detach()
    logged = model(x).sum().item()
    ((model(x) - target).square().mean() / 2).backward()
    if step % 2:
        norm = model.weight.grad.norm()
        optimizer.step()
        optimizer.zero_grad()
    if step > 100:
        never = model(x).detach()
"""


def verdict_on(code, text, program, tmp_path):
    write(tmp_path, {"a.py": program})
    row, line = next(each for each in enumerate(program.split("\n")) if text in each[1])
    span = Span.of_line(str(tmp_path / "a.py"), None, row, line)
    suspicion = Finding(code, rule(code).name, Severity.WARNING, "", span)
    with Tracer([suspicion]) as tracer:
        runpy.run_path(span.filename)
    (finding,) = judge(Survey([suspicion]), tracer.trace)
    return finding


@pytest.mark.parametrize(
    ("code", "text", "verdict", "evidence"),
    [
        ("GL101", "target =", "refuted", "also leads back to all that lies behind it"),
        ("GL101", "logged =", "inconclusive", "was not seen to be a loss"),
        ("GL101", "never =", "not-run", "was not seen to reach this"),
        ("GL306", "model =", "refuted", "applied the gradients of all 2 parameters"),
        ("GL404", "norm =", "refuted", "was there in all 4 reads"),
        ("GL501", "optimizer.step", "refuted", "were cleared between all steps"),
        ("GL503", "zero_grad", "refuted", "4 steps applied several batches"),
        ("GL504", "optimizer =", "refuted", "it took 4 steps"),
        ("GL603", "backward", "inconclusive", "its symptom was not seen"),
    ],
)
def test_a_wrong_suspicion(code, text, verdict, evidence, tmp_path):
    finding = verdict_on(code, text, CORRECT, tmp_path)
    assert (finding.verdict.value, evidence in finding.evidence) == (verdict, True), finding.evidence


MOVED = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.nn.Parameter(torch.ones(4)).to("cpu")
        self.layer = torch.nn.Linear(4, 1)
    def forward(self, x):
        return self.layer(x + self.offset)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.ones(4)).backward()
optimizer.step()
"""


@pytest.mark.parametrize(("text", "verdict"), [("offset =", "inconclusive"), ("layer =", "refuted")])
def test_a_cpu_does_not_show_what_moving_a_parameter_would_do(text, verdict, tmp_path):
    assert verdict_on("GL304", text, MOVED, tmp_path).verdict.value == verdict


@pytest.mark.parametrize(("labels", "verdict"), [("y", "refuted"), ("y.flip(0)", "confirmed")])
def test_a_score_on_the_training_batch_is_no_validation(labels, verdict, tmp_path):
    program = f"""
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in torch.randn(3, 2, 8, 4):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    with torch.no_grad():
        error = model(x) - {labels}
"""
    assert verdict_on("GL902", "error =", program, tmp_path).verdict.value == verdict
