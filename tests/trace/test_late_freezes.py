"""Freezes in the middle of training, in frameworks' callbacks. cases/freezes.txt has the plain loops."""

import lightning
import pytest
import torch
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

import gradlint

from .leftovers import changes, process_state, without_collector


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.out = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return {"loss": self.out(self.encoder(x)).square().mean()}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def on_schedule(model, epoch):
    if epoch == 1:
        model.encoder.requires_grad_(False)


def while_probing(model, epoch):
    model.encoder.requires_grad_(False)
    model.encoder(torch.ones(4))


def with_lightning(after_epoch, folder):
    class Callback(lightning.Callback):
        def on_train_epoch_end(self, trainer, model):
            after_epoch(model, trainer.current_epoch)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=[Callback()], **quiet)
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(3, 4)))


def with_trainer(after_epoch, folder):
    class Callback(TrainerCallback):
        def on_epoch_end(self, args, state, control, model, **others):
            after_epoch(model, state.epoch)

    args = TrainingArguments(folder, num_train_epochs=3, use_cpu=True, save_strategy="no", report_to="none")
    Trainer(Net(), args, train_dataset=[{"x": x} for x in torch.randn(24, 4)], callbacks=[Callback()]).train()


@pytest.mark.parametrize("fit", [with_lightning, with_trainer])
@pytest.mark.filterwarnings("ignore")
def test_a_callback(fit, tmp_path):
    with gradlint.watch() as meant:
        fit(on_schedule, tmp_path)
    assert meant.findings == []
    assert [each.status.value for each in meant.parameters] == ["frozen", "frozen", "learning", "learning"]
    with gradlint.watch() as slip:
        fit(while_probing, tmp_path)
    (finding,) = slip.findings
    assert finding.message.startswith("`encoder` is frozen in the middle of training")


def test_a_freeze_at_the_very_end_leaves_no_hook():
    model = Net()
    optimizer = model.configure_optimizers()
    optimizer.step()  # torch patches itself when it is first used
    with without_collector():
        before = process_state()
        with gradlint.watch():
            model(torch.ones(4))["loss"].backward()
            optimizer.step()
            model.requires_grad_(False)
        assert changes(before) == []
