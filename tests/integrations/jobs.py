"""Small jobs for Trainer and Lightning, into which a fault is planted at a chosen step."""

import re
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

DEAD_TERM = "loss = loss + output.detach().abs().mean()"
NO_GRAPH = "loss = loss.detach()"
NAN = "loss = loss + (output.sum() * 0).sqrt()"
ROWS = torch.linspace(-1, 1, 160).reshape(40, 4).sin()


class Net(nn.Module):
    def __init__(self, fault=None, from_step=1):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1)), nn.Linear(8, 2)
        self.fault, self.from_step, self.passes, self.deep_passes = fault, from_step, 0, []

    def forward(self, x, return_loss=True):
        self.passes += self.training
        if self.training and torch.overrides._get_current_function_mode_stack():
            self.deep_passes.append(self.passes)
        output = self.head(self.body(x))
        loss = (output - x[:, :2]).square().mean()
        fault = self.fault if self.training and self.passes >= self.from_step else None
        if fault == DEAD_TERM:
            loss = loss + output.detach().abs().mean()
        elif fault == NO_GRAPH:
            loss = loss.detach()
        elif fault == NAN:
            loss = loss + (output.sum() * 0).sqrt()
        elif fault:
            raise fault
        return {"loss": loss}


def trainer(net, *callbacks, steps=6, folder="out", optimizers=(None, None), **arguments):
    import transformers

    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False, "save_strategy": "no"}
    args = transformers.TrainingArguments(
        str(folder), use_cpu=True, max_steps=steps, per_device_train_batch_size=4, **quiet | arguments
    )
    rows = [{"x": row} for row in ROWS]
    return transformers.Trainer(
        net, args, train_dataset=rows, eval_dataset=rows[:8], callbacks=list(callbacks), optimizers=optimizers
    )


class Steps:
    """For a LightningModule of either package."""

    def __init__(self, net):
        super().__init__()
        self.net, self.lr = net, 0.01

    def training_step(self, x, index):
        return self.net(x)["loss"]

    def validation_step(self, x, index):
        self.log("error", self.net(x)["loss"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)

    def train_dataloader(self):
        return DataLoader(ROWS, 4)

    def val_dataloader(self):
        return DataLoader(ROWS[:8], 4)


class Module(Steps, lightning.LightningModule):
    pass


def fitter(package, *callbacks, steps=6, **arguments):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    saves = any(isinstance(each, package.callbacks.Checkpoint) for each in callbacks)
    return package.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=list(callbacks),
        enable_checkpointing=saves,
        **quiet | arguments,
    )


def weights(module):
    return {name: each.tolist() for name, each in module.state_dict().items()}


def lines(findings):
    return [(each.code, each.span.line.strip()) for each in findings]


def tensorboard(folder):
    """What its files hold: for each tag, the value at each step."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = {}
    for file in sorted(Path(folder).rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for each in event.summary.value:
                value = each.tensor.string_val[0].decode() if each.tensor.string_val else each.simple_value
                found.setdefault(each.tag.removesuffix("/text_summary"), {})[event.step] = value
    return found


def example(page, importing):
    """The block of the manual that has this import."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    (block,) = (each for each in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if importing in each)
    return block


def mlflow_run(store):
    """The only run in it: its status, its latest metrics, and the text of the findings."""
    import mlflow

    mlflow.flush_async_logging()
    client = mlflow.MlflowClient(store)
    (run,) = client.search_runs([each.experiment_id for each in client.search_experiments()])
    (file,) = Path("runs").rglob("gradlint/findings.txt")
    return run.info.status, run.data.metrics, file.read_text(encoding="utf-8")
