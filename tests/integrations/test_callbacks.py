"""What the callbacks for Trainer and for both packages of Lightning have in common."""

import pickle
from functools import partial
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from support import write

import gradlint
from gradlint.integrations.lightning import GradlintCallback as ForLightning
from gradlint.integrations.pytorch_lightning import GradlintCallback as ForPytorchLightning
from gradlint.integrations.transformers import GradlintCallback as ForTrainer

from . import jobs
from .jobs import DEAD_TERM, NAN, NO_GRAPH, Net, lines, weights

pytestmark = [pytest.mark.usefixtures("job"), pytest.mark.filterwarnings("ignore")]


class OnTrainer:
    callback, prefix = ForTrainer, "train/"

    def run(self, net, *callbacks, steps=6, accumulate=1, evaluate=None, save=None, resume=False, logs=False):
        arguments = {
            "gradient_accumulation_steps": accumulate,
            "report_to": "tensorboard" if logs else "none",
        }
        arguments |= {"eval_strategy": "steps", "eval_steps": evaluate} if evaluate else {}
        arguments |= {"save_strategy": "steps", "save_steps": save, "save_total_limit": 1} if save else {}
        jobs.trainer(net, *callbacks, steps=steps, **arguments).train(resume_from_checkpoint=resume)

    def saved(self):
        return [each.name for each in Path("out").glob("checkpoint-*")]


class OnLightning:
    prefix = ""

    def __init__(self, package, callback, module):
        self.package, self.callback, self.module = package, callback, module

    def run(self, net, *callbacks, steps=6, accumulate=1, evaluate=None, save=None, resume=False, logs=False):
        if save:
            saving = {"every_n_train_steps": save, "auto_insert_metric_name": False}
            callbacks += (self.package.callbacks.ModelCheckpoint("out", "checkpoint-{step}", **saving),)
        logger = logs and self.package.loggers.TensorBoardLogger("out")
        arguments = {"accumulate_grad_batches": accumulate, "val_check_interval": evaluate, "logger": logger}
        fitter = jobs.fitter(self.package, *callbacks, steps=steps, **arguments)
        fitter.fit(self.module(net), ckpt_path=next(Path("out").glob("*.ckpt")) if resume else None)

    def saved(self):
        return [each.stem for each in Path("out").glob("*.ckpt")]


class OlderModule(jobs.Steps, pytorch_lightning.LightningModule):
    pass


FRAMEWORKS = {
    "Trainer": OnTrainer(),
    "lightning": OnLightning(lightning.pytorch, ForLightning, jobs.Module),
    "pytorch_lightning": OnLightning(pytorch_lightning, ForPytorchLightning, OlderModule),
}


on_all = pytest.mark.parametrize("on", FRAMEWORKS, indirect=True)


@pytest.fixture(params=["Trainer", "lightning", pytest.param("pytorch_lightning", marks=pytest.mark.slow)])
def on(request):
    return FRAMEWORKS[request.param]


def stopped(on, net, callback=None, **options):
    with pytest.raises(gradlint.TrainingStopped) as caught:
        on.run(net, callback or on.callback(), **options)
    return caught.value


def test_a_healthy_job_ends_with_the_same_weights(on, capsys):
    ends = []
    for callbacks in ([], [on.callback("warning")]):
        on.run(net := Net(), *callbacks, steps=10, accumulate=2, evaluate=2)
        ends.append((weights(net), torch.get_rng_state().tolist()))
    assert ends[0] == ends[1] and ends[0][0] != weights(Net())
    said = [line for line in capsys.readouterr().err.splitlines() if "gradlint" in line]
    assert said == ["gradlint, after step 3: Traced 6 backward passes and 3 optimizer steps. No fault found."]


def test_only_the_first_steps_are_traced_in_depth(on):
    on.run(net := Net(), on.callback(), steps=40)
    assert net.deep_passes == [1, 2, 3]


@on_all
def test_an_error_stops_the_job_at_once(on):
    error = stopped(on, net := Net(NAN), steps=50)
    assert (lines(error.findings), net.passes) == ([("GL111", NAN)], 1)
    assert str(error).startswith("gradlint stopped the job after step 1\n\nGL111 error, confirmed")
    assert "! 4 non-finite" in str(error)
    assert pickle.loads(pickle.dumps(error)).findings == error.findings


def test_a_late_error_stops_it_within_16_steps(on):
    error = stopped(on, net := Net(NAN, from_step=35), steps=100)
    assert "at step 35" in error.findings[0].evidence and net.passes <= 35 + 16


def test_an_error_in_the_last_step_is_no_good_ending(on):
    assert "at step 6" in stopped(on, Net(NAN, from_step=6)).findings[0].evidence


def test_a_warning_is_told_once_and_stops_only_on_request(on, capsys):
    on.run(net := Net(DEAD_TERM), on.callback(), steps=9)
    assert (net.passes, capsys.readouterr().err.count("GL101 warning, confirmed")) == (9, 1)
    error = stopped(on, net := Net(DEAD_TERM), on.callback(stop_on="warning"), accumulate=12)
    assert (lines(error.findings), net.passes) == ([("GL101", DEAD_TERM)], 30)  # an epoch is one step


def test_a_term_that_dies_late_calls_the_deep_tier_back(on):
    error = stopped(on, net := Net(DEAD_TERM, from_step=20), on.callback("warning"), steps=30)
    assert lines(error.findings) == [("GL101", DEAD_TERM)] and net.passes < 25


def test_never_stopping(on, capsys):
    on.run(net := Net(NAN), on.callback("never"))
    assert (net.passes, capsys.readouterr().err.count("GL111 error")) == (6, 1)


def test_the_settings_of_the_project_hold(on, tmp_path, capsys):
    write(tmp_path, {"gradlint.toml": 'ignore = ["GL111"]'})
    on.run(net := Net(NAN), on.callback())
    assert net.passes == 6 and "GL111" not in capsys.readouterr().err


def test_the_good_checkpoint_is_kept_also_on_resuming(on):
    stopped(on, Net(NAN, from_step=9), steps=20, save=5)
    assert on.saved() == ["checkpoint-5"]
    error = stopped(on, Net(NAN), steps=20, save=1, resume=True)
    assert on.saved() == ["checkpoint-5"] and "after step 6" in str(error)


def test_a_resumed_job_ends_with_the_same_weights(on, capsys):
    on.run(Net(), steps=4, save=4)
    on.run(plain := Net(), steps=9, resume=True)
    on.run(traced := Net(), on.callback("warning"), steps=9, resume=True)
    assert weights(plain) == weights(traced) and traced.passes == 5
    assert "after step 7: Traced 3 backward passes" in capsys.readouterr().err


def test_each_job_of_one_callback_is_judged_afresh(on, capsys):
    callback = on.callback()
    stopped(on, Net(NAN), callback)
    on.run(net := Net(), callback)
    assert net.deep_passes == [1, 2, 3] and "No fault found" in capsys.readouterr().err
    stopped(on, Net(NAN, from_step=2), callback)


def test_a_crash_is_explained(on, capsys):
    with pytest.raises(RuntimeError, match="does not require grad") as caught:
        on.run(Net(NO_GRAPH), on.callback(), logs=True)
    (note,) = caught.value.__notes__
    assert "jobs.py" in note and "GL101 error, confirmed" in note
    assert capsys.readouterr().err.count(f"| {' ' * 12}{NO_GRAPH}") == 1
    assert jobs.tensorboard("out")[f"{on.prefix}gradlint/GL101"] == {0: 1}


def test_another_crash_is_left_as_it_is(on, capsys):
    with pytest.raises(LookupError) as caught:
        on.run(Net(LookupError("no such row"), from_step=2), on.callback())
    assert not hasattr(caught.value, "__notes__") and "gradlint" not in capsys.readouterr().err


@on_all
def test_tensorboard_gets_the_counts_and_the_findings(on):
    stopped(on, Net(NAN, from_step=7), steps=20, logs=True)
    logged = {
        tag.removeprefix(f"{on.prefix}gradlint/"): each for tag, each in jobs.tensorboard("out").items()
    }
    assert logged["errors"] == {3: 0, 4: 0, 8: 1} and logged["GL111"] == {8: 1}
    assert logged["parameters/learning"] == {3: 4, 4: 4, 8: 0} and logged["parameters/non_finite"][8] == 4
    assert "No fault found" in logged["findings"][3] and NAN in logged["findings"][8]
    assert all(line.startswith("    ") for line in logged["findings"][8].splitlines() if line)


def keep_copy(callback, copies, *_):
    copies.append(pickle.dumps(callback))


def test_it_can_be_copied_while_it_runs(on):
    callback, copies, net = on.callback("warning"), [], Net()
    net.head.register_forward_hook(partial(keep_copy, callback, copies))
    on.run(net, callback, steps=1)
    assert lines(stopped(on, Net(DEAD_TERM), pickle.loads(copies[-1])).findings) == [("GL101", DEAD_TERM)]


def test_inside_a_watched_block_both_see_the_fault(on):
    with gradlint.watch() as report:
        error = stopped(on, Net(DEAD_TERM), on.callback("warning"))
    assert lines(report.findings) == lines(error.findings) == [("GL101", DEAD_TERM)]


def test_a_wrong_choice_is_refused(on):
    with pytest.raises(ValueError, match='"error", "warning" or "never", not \'errors\''):
        on.callback("errors")
