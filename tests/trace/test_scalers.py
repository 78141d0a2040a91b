"""Steps that a `GradScaler` skips: a few are normal, and a run that only skips is a fault."""

import json
import math
import os
from dataclasses import dataclass, field
from unittest.mock import patch

import accelerate
import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.plugins import MixedPrecision
from support import gradlint as command
from support import write
from torch import nn
from torch.utils.data import DataLoader

import gradlint
from gradlint.core.observation import Status
from gradlint.trace.startup import Stop
from gradlint.trace.tracer import Tracer

from .runs import plain

pytestmark = pytest.mark.filterwarnings("ignore")
fused_or_not = pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
NAN_LINE = "spread = (output * 0 + floor).sqrt()"


class Net(nn.Module):
    """In float16, its gradients overflow at the first few scales."""

    def __init__(self, bad, dtype):
        super().__init__()
        self.body, self.head, self.bad, self.dtype, self.calls = (
            nn.Linear(4, 8),
            nn.Linear(8, 2),
            bad,
            dtype,
            0,
        )

    def forward(self, x):
        self.calls += 1
        output = self.head(self.body(x)).half().to(self.dtype)
        floor = float(self.calls not in self.bad)
        spread = (output * 0 + floor).sqrt()
        return {"loss": (output.float() - 20).square().mean() + spread.mean()}


@dataclass
class Training:
    device: str
    fused: bool
    bad: range = range(0)  # the passes that make a NaN, from 1
    dtype: torch.dtype = torch.float32  # of the operation that makes it
    scale: float = 2.0**16
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        torch.manual_seed(0)
        self.model = Net(self.bad, self.dtype).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=self.fused)
        self.scaler = torch.amp.GradScaler(self.device, self.scale, **self.options)

    def data(self, steps):
        return torch.randn(steps, 4, 4, device=self.device)

    def loop(self, steps, passes=1, optimizer=None):
        optimizer = optimizer or self.optimizer
        for x in self.data(steps):
            optimizer.zero_grad()
            for _ in range(passes):
                self.scaler.scale(self.model(x)["loss"] / passes).backward()
            self.scaler.step(optimizer)
            self.scaler.update()

    def with_accelerate(self, steps):
        accelerator = self._scaling(accelerate.Accelerator(cpu=self.device == "cpu"))
        model, optimizer = accelerator.prepare(self.model, self.optimizer)
        for x in self.data(steps):
            accelerator.backward(model(x)["loss"])
            optimizer.step()
            optimizer.zero_grad()

    def with_trainer(self, steps):
        quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_strategy": "no"}
        arguments = transformers.TrainingArguments(max_steps=steps, use_cpu=self.device == "cpu", **quiet)
        rows = [{"x": x} for x in torch.randn(16, 4)]
        trainer = transformers.Trainer(self.model, arguments, None, rows, optimizers=(self.optimizer, None))
        self._scaling(trainer.accelerator)
        trainer.train()

    def _scaling(self, accelerator):
        """What `mixed_precision="fp16"` sets up, which it refuses to do on a CPU."""
        accelerator.scaler, accelerator.native_amp, accelerator.state._mixed_precision = (
            self.scaler,
            True,
            "fp16",
        )
        return accelerator

    def with_lightning(self, steps):
        class Module(lightning.LightningModule):
            def training_step(module, x, index):
                return module.net(x)["loss"]

            def configure_optimizers(module):
                return self.optimizer

        module, precision = Module(), MixedPrecision("16-mixed", self.device, self.scaler)
        module.net = self.model
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = lightning.Trainer(
            accelerator=self.device, devices=1, max_epochs=1, plugins=precision, **quiet
        )
        trainer.fit(module, DataLoader(torch.randn(4 * steps, 4), 4))

    @property
    def updates(self):
        return int(self.optimizer.state[self.model.head.bias].get("step", 0))


under_each_framework = pytest.mark.parametrize(
    "fit", [Training.loop, Training.with_accelerate, Training.with_trainer, Training.with_lightning]
)
ALWAYS = range(1, 1000)


@pytest.fixture(autouse=True)
def fresh_accelerate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def watched(fit, *args, **kwargs):
    with gradlint.watch() as report:
        fit(*args, **kwargs)
    return report


def faults(report):
    return [(each.code, each.span.line.strip()) for each in report.findings if each.fails]


@fused_or_not
@under_each_framework
def test_a_run_that_only_skips_is_a_fault_at_the_line_of_the_nan(fit, fused, device):
    report = watched(fit, training := Training(device, fused, ALWAYS), 30)
    assert training.updates == 0 and "and 0 optimizer steps" in str(report)
    assert faults(report) == [("GL111", NAN_LINE)]
    assert "skipped 30 steps in a row from step 1" in report.findings[0].evidence
    assert {each.status for each in report.parameters} == {Status.NON_FINITE}


@fused_or_not
@under_each_framework
def test_a_few_skips_are_normal_and_are_not_counted(fit, fused, device):
    untraced = Training(device, fused)
    fit(untraced, 20)
    report = watched(fit, training := Training(device, fused), 20)
    report.assert_healthy()
    assert 10 < training.updates < 18 and f"and {training.updates} optimizer steps" in str(report)
    assert plain(training.model.state_dict()) == plain(untraced.model.state_dict())


@fused_or_not
@under_each_framework
def test_skips_do_not_use_up_the_steps(fit, fused, device):
    training = Training(device, fused)
    with pytest.raises(Stop, match="3 optimizer steps"), Tracer(stop_after=3, most_idle_passes=2):
        fit(training, 30)
    assert training.updates == 3
    assert not hasattr(training.optimizer, "found_inf")


@fused_or_not
def test_a_program_that_swallows_the_stop(fused, device):
    training = Training(device, fused, scale=1.0)
    with pytest.raises(Stop), Tracer(stop_after=2):
        for _ in range(9):
            try:
                training.loop(1)
            except BaseException:
                continue
    assert training.updates == 3


@fused_or_not
def test_skips_beyond_the_deep_tier_do_not_use_them_up(fused, device):
    training = Training(device, fused, range(22, 24))
    with pytest.raises(Stop, match="20 optimizer steps"), Tracer(stop_after=20):
        training.loop(40)
    assert training.updates == 20


@fused_or_not
@pytest.mark.parametrize("start", [1, 7, 20])
def test_a_limited_run_ends_when_only_skips_happen(start, fused, device):
    training = Training(device, fused, range(start, 1000))
    with pytest.raises(Stop, match="24 skipped steps in a row"), Tracer(stop_after=30) as tracer:
        training.loop(100)
    assert training.model.calls == start + 23
    found = [each.finding for each in tracer.trace.observations if each.finding]
    assert [(each.code, each.span.line.strip()) for each in found] == [("GL111", NAN_LINE)]


@fused_or_not
@pytest.mark.parametrize(
    ("bad", "dtype", "steps", "passes"),
    [
        pytest.param(ALWAYS, torch.float32, 1, 1, id="one step"),
        pytest.param(ALWAYS, torch.float32, 5, 1, id="a short run"),
        pytest.param(ALWAYS, torch.float16, 18, 1, id="in float16"),
        pytest.param(ALWAYS, torch.float16, 30, 4, id="with accumulation"),
        pytest.param(range(50, 1000), torch.float32, 90, 1, id="late"),
        pytest.param(range(50, 1000), torch.float16, 70, 1, id="late in float16"),
        pytest.param(range(10, 60), torch.float32, 80, 1, id="until the scale has collapsed"),
    ],
)
def test_other_runs_that_skip_for_good(bad, dtype, steps, passes, fused, device):
    report = watched(Training(device, fused, bad, dtype).loop, steps, passes)
    assert faults(report) == [("GL111", NAN_LINE)]
    assert f"in a row from step {bad.start}," in report.findings[0].evidence


@fused_or_not
def test_skips_that_begin_just_before_the_end_are_placed_at_the_backward_pass(fused, device):
    report = watched(Training(device, fused, range(50, 1000)).loop, 60)
    [(code, line)] = faults(report)
    assert code == "GL111" and line.endswith(".backward()")


@fused_or_not
def test_a_nan_in_the_data(fused, device):
    training = Training(device, fused)
    training.data = lambda steps: torch.full((steps, 4, 4), math.nan, device=device)
    assert [code for code, _ in faults(watched(training.loop, 4))] == ["GL111"]


@fused_or_not
def test_a_scale_that_is_never_lowered(fused, device):
    training = Training(device, fused)

    def with_a_new_scaler_at_each_step():
        for _ in range(30):
            training.scaler = torch.amp.GradScaler(device)
            training.loop(1)

    assert [code for code, _ in faults(watched(with_a_new_scaler_at_each_step))] == ["GL111"]


@fused_or_not
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"bad": range(10, 1000, 5)}, id="bad batches, the last too"),
        pytest.param({"bad": range(12, 17)}, id="several in a row"),
        pytest.param({"scale": 2.0**60}, id="a huge first scale"),
        pytest.param(
            {"scale": 2.0**127, "options": {"backoff_factor": 2.0**-4}}, id="one that overflows float32"
        ),
        pytest.param({"options": {"backoff_factor": 0.9}}, id="a slow search"),
        pytest.param({"options": {"growth_interval": 1}}, id="a scale that is raised at every step"),
        pytest.param({"options": {"enabled": False}}, id="disabled"),
    ],
)
def test_runs_that_recover(settings, fused, device):
    watched(Training(device, fused, **settings).loop, 60).assert_healthy()


@fused_or_not
def test_a_run_that_ends_while_the_scale_is_sought_is_neither_faulty_nor_clean(fused, device):
    report = watched(Training(device, fused).loop, 3)
    assert [each.code for each in report.findings] == ["GL005"]
    assert "seeking its scale" in report.findings[0].message


def test_a_wrapper_of_the_optimizer(device):
    class Wrapper:
        def __init__(self, inner):
            self.param_groups, self.step, self.zero_grad = inner.param_groups, inner.step, inner.zero_grad

    training = Training(device, False)
    watched(training.loop, 20, optimizer=Wrapper(training.optimizer)).assert_healthy()
    training = Training(device, False, ALWAYS)
    assert faults(watched(training.loop, 20, optimizer=Wrapper(training.optimizer))) == [("GL111", NAN_LINE)]


@fused_or_not
def test_one_optimizer_of_two_only_skips(fused, device):
    good, bad = Training(device, fused, scale=1.0), Training(device, fused, ALWAYS)
    with gradlint.watch() as report:
        for _ in range(6):
            good.loop(1), bad.loop(1)
    assert faults(report) == [("GL111", NAN_LINE)]


@fused_or_not
def test_a_warm_up_that_waits_for_the_first_real_step(fused, device):
    """LoRA's A has a gradient of zero until B has moved."""
    training = Training(device, fused)
    nn.init.zeros_(training.model.head.weight)
    scheduler = torch.optim.lr_scheduler.LambdaLR(training.optimizer, lambda step: min(step / 4, 1))
    with gradlint.watch() as report:
        while training.updates < 2:
            updates = training.updates
            training.loop(1)
            if training.updates > updates:
                scheduler.step()
    assert training.model.calls > 4 and report.findings == []


@fused_or_not
def test_a_late_cut_is_still_found_after_skips(fused, device):
    training = Training(device, fused, scale=2.0**24)
    with gradlint.watch() as report:
        training.loop(30)
        training.model.body.register_forward_hook(lambda module, x, output: output.detach())
        training.loop(30)
    assert [code for code, _ in faults(report)] == ["GL101"]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("way", ["plain", "unscaled first", "with a closure"])
def test_gradients_are_shown_without_the_scale(way, kind, device):
    model, scaler = nn.Linear(4, 1).to(device), torch.amp.GradScaler(device)
    optimizer = kind(model.parameters(), lr=0.1, fused=True)
    with gradlint.watch() as report:
        scaler.scale(model(torch.full([4], 3.0, device=device))).backward()
        if way == "unscaled first":
            scaler.unscale_(optimizer)
        scaler.step(optimizer, *[lambda: None] * (way == "with a closure"))
    assert [each.gradient for each in report.parameters] == [3, 1]


@pytest.mark.parametrize("unscales", [False, True])
def test_so_are_those_that_no_step_applied(unscales, device):
    model, scaler = nn.Linear(4, 1).to(device), torch.amp.GradScaler(device)
    with gradlint.watch() as report:
        scaler.scale(model(torch.full([4], 3.0, device=device))).backward()
        if unscales:
            scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert [each.gradient for each in report.parameters] == [3, 1]


class GivenTheScaler(torch.optim.Optimizer):
    """The older way for an optimizer to skip and unscale by itself."""

    _step_supports_amp_scaling = True

    @torch.no_grad()
    def step(self, closure=None, grad_scaler=None):
        if not any(grad_scaler._check_inf_per_device(self).values()):
            for each in self.param_groups[0]["params"]:
                self.state[each]["step"] = self.state[each].get("step", 0) + 1
                each -= 1e-3 * each.grad / grad_scaler.get_scale()


@pytest.mark.parametrize(("bad", "expected"), [(range(0), []), (ALWAYS, [("GL111", NAN_LINE)])])
def test_an_optimizer_that_is_given_the_scaler(bad, expected, device):
    training = Training(device, False, bad)
    training.optimizer = GivenTheScaler(training.model.parameters(), {})
    report = watched(training.loop, 12)
    assert faults(report) == expected and f"and {training.updates} optimizer steps" in str(report)
    assert expected or all(0 < each.gradient < 100 for each in report.parameters)


def test_a_fused_step_is_not_waited_for(device):
    training, fetch, waits = Training(device, True, scale=1.0), torch.Tensor.tolist, []
    with patch.object(torch.Tensor, "tolist", lambda tensor: waits.append(0) or fetch(tensor)):
        watched(training.loop, 100).assert_healthy()
    assert 0 < len(waits) < 20


def test_the_command_fails(tmp_path):
    text = """
    import torch
    model = torch.nn.Linear(2, 1)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler("cpu")
    while True:
        optimizer.zero_grad()
        loss = (model(torch.ones(2)) - 9).log()
        scaler.scale(loss.sqrt()).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    write(tmp_path, {"train.py": text})
    done = command("run", "--steps", "3", "--output-format", "json", "train.py", cwd=tmp_path)
    assert done.returncode == 1 and "stopped after 24 skipped steps in a row" in done.stderr
    [finding] = json.loads(done.stdout)
    assert finding["code"] == "GL111" and finding["location"]["row"] == 6
