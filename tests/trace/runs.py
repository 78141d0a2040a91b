"""Runs a training recipe, traced or not, and reduces what it did to values that compare bit for bit."""

import pickle
import random
from collections import deque
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import gradlint

STEPS = 10  # past the tracer's return to its deep tier
PLANTED_LINE = "dead = penalised.detach()"


class Run:
    """What a recipe is given. A recipe trains, saves a checkpoint in `folder`, and returns its optimizer."""

    def __init__(self, device, folder, planted):
        self.device, self.folder, self.planted = device, folder, planted
        self.losses = []

    def start(self, model):
        self.model, self.first_weights = model, weights(model)
        return model

    def loss(self, loss, penalised):
        """Each loss passes through here on its way to `backward`."""
        if self.planted:
            dead = penalised.detach()
            loss = loss + 0.1 * dead.float().square().mean()
        self.losses.append(loss.item())
        return loss


@dataclass
class Outcome:
    state: dict
    first_weights: dict
    findings: list
    summary: str
    is_healthy: bool


def outcome(recipe, device, folder, kind):
    """`kind` is "untraced", "traced" or "planted"."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(device, folder, kind == "planted")
    with nullcontext(gradlint.Report()) if kind == "untraced" else gradlint.watch() as report:
        optimizer = recipe(run)
    on_gpu = torch.cuda.get_rng_state_all() if device == "cuda" else []
    state = {
        "random state": plain([torch.get_rng_state(), on_gpu, random.getstate(), np.random.get_state()]),
        "losses": run.losses,
        "weights": plain(weights(run.model)),
        "optimizer state": plain(list(optimizer.state.values())),
        "checkpoint": plain(checkpoint(folder)),
    }
    return Outcome(state, plain(run.first_weights), report.findings, str(report), is_healthy(report))


@contextmanager
def one_thread():
    """On a busy machine, tiny models spend most of their time waiting for torch's other threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def is_healthy(report):
    try:
        report.assert_healthy()
    except AssertionError:
        return False
    return True


def weights(model):
    """Copies of this rank's part of each parameter. ZeRO 3 keeps it in `ds_tensor`."""
    return {
        name: getattr(each, "ds_tensor", each).detach().clone() for name, each in model.named_parameters()
    }


def checkpoint(folder):
    suffixes = (".pt", ".pth", ".ckpt", ".safetensors", ".pkl", ".bin")
    files = [each for each in folder.rglob("*") if each.suffix in suffixes and each.stem != "training_args"]
    return {str(file.relative_to(folder)): load(file) for file in files}


def load(file):
    """Some frameworks save objects that `torch.load` refuses by default. Tracing must add no such file."""
    if file.suffix == ".safetensors":
        from safetensors.torch import load_file

        return load_file(file)
    try:
        return torch.load(file)
    except pickle.UnpicklingError:
        return "refused by default", torch.load(file, weights_only=False)


def plain(value):
    if isinstance(value, DTensor):
        return plain(value.to_local())
    if isinstance(value, torch.Tensor):
        bits = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return str(value.dtype), tuple(value.shape), bits, sorted(vars(value))
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | deque | np.ndarray):
        return [plain(each) for each in value]
    return plain(vars(value)) if hasattr(value, "__dict__") and not isinstance(value, Enum) else repr(value)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2))


def adam(model):
    """With no weight decay, only a gradient moves a weight."""
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)


def batch_loss(run, model, x=None):
    x = (torch.randn(6, 4) * random.uniform(1, 2) + np.random.rand() if x is None else x).to(run.device)
    output = model(x)
    return run.loss(nn.functional.mse_loss(output, x[:, :2]), output)


def loop(run, model, optimizer, batches=(None,) * STEPS):
    for x in batches:
        optimizer.zero_grad()
        batch_loss(run, model, x).backward()
        optimizer.step()


def save(run, model, optimizer):
    torch.save([model.state_dict(), optimizer.state_dict()], run.folder / "checkpoint.pt")
    return optimizer


def planted_faults():
    """The codes of planted.py, each with its row."""
    lines = enumerate(Path(__file__).with_name("planted.py").read_text().splitlines(), 1)
    return sorted((line[-5:], row) for row, line in lines if line[-7:-3] == "# GL")


def statuses(parameters):
    """By layer, whatever the wrappers add to a name."""
    return sorted(
        {("".join(each.name.split(".")[-2:-1]), each.status.value, each.size) for each in parameters}
    )
