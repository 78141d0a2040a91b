"""What is particular to the callback for Lightning."""

import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger
from lightning.pytorch.tuner import Tuner

import gradlint
from gradlint.integrations.lightning import GradlintCallback

from . import jobs
from .jobs import DEAD_TERM, NAN, Module, Net, fitter, lines

pytestmark = [pytest.mark.usefixtures("job"), pytest.mark.filterwarnings("ignore")]


def stopped(trainer, module):
    with pytest.raises(gradlint.TrainingStopped) as caught:
        trainer.fit(module)
    assert trainer.interrupted
    return caught.value


def test_the_example_in_the_manual():
    model = Module(Net(NAN))
    names = {"Trainer": pl.Trainer, "model": model, "loader": model.train_dataloader()}
    with pytest.raises(gradlint.TrainingStopped, match="GL111"):
        exec(jobs.example("callbacks.md", "integrations.lightning "), names)


@pytest.mark.parametrize("only_weights", [False, True])
def test_no_checkpoint_gets_the_spoilt_weights(only_weights):
    last = ModelCheckpoint(
        "out", every_n_train_steps=5, save_last=True, save_on_exception=True, save_weights_only=only_weights
    )
    trainer = fitter(pl, last, OnExceptionCheckpoint("out"), GradlintCallback(), steps=20)
    stopped(trainer, Module(Net(NAN, from_step=9)))
    saved = {each.name: torch.load(each)["global_step"] for each in Path("out").iterdir()}
    assert saved == {"epoch=0-step=5.ckpt": 5, "last.ckpt": 5}
    trainer.save_checkpoint("on-purpose.ckpt")
    assert torch.load("on-purpose.ckpt")["global_step"] == 10 and "on_exception" not in vars(last)


def test_another_crash_still_saves_its_checkpoint():
    with pytest.raises(LookupError):
        fitter(pl, OnExceptionCheckpoint("out"), GradlintCallback()).fit(Module(Net(LookupError(), 2)))
    assert torch.load("out/on_exception.ckpt")["global_step"] == 1


def test_the_line_of_the_optimizer_is_known():
    class Forgetful(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.net.body.parameters(), 0.1)

    error = stopped(fitter(pl, GradlintCallback("warning")), Forgetful(Net()))
    assert lines(error.findings) == [("GL302", "return torch.optim.SGD(self.net.body.parameters(), 0.1)")]


def test_a_training_step_that_returns_nothing():
    class Silent(Module):
        def training_step(self, x, index):
            self.log("loss", self.net(x)["loss"])

    assert [each.code for each in stopped(fitter(pl, GradlintCallback()), Silent(Net())).findings] == [
        "GL508"
    ]


def test_manual_optimisation_that_never_steps():
    class Manual(Module):
        automatic_optimization = False

        def training_step(self, x, index):
            self.optimizers().zero_grad()
            self.manual_backward(self.net(x)["loss"])

    error = stopped(fitter(pl, GradlintCallback("warning"), max_epochs=100), Manual(net := Net()))
    assert [each.code for each in error.findings] == ["GL504"] and net.passes == 32
    assert "no optimizer was seen to step" in str(error)


def test_steps_that_a_scaler_skips():
    def scaled(**options):
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))
        return fitter(pl, GradlintCallback("warning"), steps=40, plugins=[plugin])

    scaled(init_scale=2.0**26).fit(Module(net := Net()))
    assert net.passes == 40 and len(net.deep_passes) > 10
    assert lines(stopped(scaled(), Module(Net(NAN))).findings) == [("GL111", NAN)]


def test_a_backbone_that_is_unfrozen_later(capsys):
    module = Module(net := Net())
    module.backbone = net.body
    unfreezing = pl.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)
    fitter(pl, GradlintCallback("warning"), unfreezing, steps=33).fit(module)
    assert net.body[0].weight.requires_grad and capsys.readouterr().err.count("gradlint") == 1


class Searched(Module):
    def training_step(self, x, index):
        self.net.fault = NAN if self.optimizers().param_groups[0]["lr"] > 0.2 else None
        return super().training_step(x, index)


@pytest.mark.parametrize("by_tuner", [False, True])
def test_a_search_for_the_learning_rate_may_diverge(by_tuner, capsys):
    module, search = Searched(Net()), {"early_stop_threshold": None, "update_attr": False}
    finders = [] if by_tuner else [LearningRateFinder(num_training_steps=30, **search)]
    trainer = fitter(pl, *finders, GradlintCallback("warning"))
    if by_tuner:
        Tuner(trainer).lr_find(module, num_training=30, **search)
    trainer.fit(module)
    assert module.net.passes == 36 and capsys.readouterr().err.count("No fault found") == 1


def test_a_second_fit_and_the_other_stages(capsys):
    trainer, module = fitter(pl, GradlintCallback("warning")), Module(Net())
    trainer.fit(module)
    trainer.validate(module, verbose=False)
    trainer.fit(module)  # with nothing left to do
    trainer.fit_loop.epoch_loop.max_steps = 10
    trainer.fit(module)
    assert module.net.deep_passes == [1, 2, 3, 7, 8, 9] and capsys.readouterr().err.count("gradlint") == 2
    assert "save_checkpoint" not in vars(trainer) and "run" not in vars(trainer.fit_loop)


def test_a_crash_before_training_leaves_nothing():
    class Broken(Module):
        def configure_optimizers(self):
            raise LookupError

    with pytest.raises(LookupError):
        fitter(pl, GradlintCallback()).fit(Broken(Net()))
    assert not torch.overrides._get_current_function_mode_stack()


def test_the_trainer_can_be_pickled_while_it_fits():
    """A spawned DataLoader worker may get it, through a data module."""
    trainer, copies = fitter(pl, GradlintCallback(), steps=1), []
    trainer.fit(module := Pickling(Net(), copies))
    assert pickle.loads(copies[0]).global_step == 0 and module.net.passes == 1


class Pickling(Module):
    def __init__(self, net, copies):
        super().__init__(net)
        self.copies = copies

    def on_fit_start(self):
        self.copies.append(pickle.dumps(self.trainer))


def test_mlflow_and_csv(mlflow_store):
    loggers = [MLFlowLogger(tracking_uri=mlflow_store), CSVLogger("csv")]
    stopped(fitter(pl, GradlintCallback(), logger=loggers), Module(Net(NAN)))
    status, metrics, text = jobs.mlflow_run(mlflow_store)
    assert (status, metrics["gradlint/errors"], metrics["gradlint/GL111"]) == ("FAILED", 1, 1) and NAN in text
    assert "gradlint/GL111" in next(Path("csv").rglob("metrics.csv")).read_text()


def test_wandb(offline_wandb):
    fitter(pl, GradlintCallback(), logger=WandbLogger(experiment=offline_wandb)).fit(Module(Net(DEAD_TERM)))
    summary = offline_wandb.summary
    assert summary["gradlint/GL101"] == 1 and DEAD_TERM in summary["gradlint/findings"]
