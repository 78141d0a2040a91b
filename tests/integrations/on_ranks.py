"""As a program under a launcher, it runs the named jobs on each rank, and writes down how each ended."""

import gc
import json
import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch.distributed as dist

import gradlint
from gradlint.integrations import lightning, transformers

from . import jobs
from .jobs import DEAD_TERM, NAN, Net

RANK = int(os.environ["RANK"])
JOBS = {  # the fault, the ranks that have it, its first step, and what stops the job
    "plain": (None, (), 1, None),
    "healthy": (None, (), 1, "warning"),
    "dead-term": (DEAD_TERM, (1,), 1, "warning"),
    "late-dead-term": (DEAD_TERM, (1,), 36, "warning"),
    "nan": (NAN, (1,), 7, "error"),
}


def on_trainer(net, stop_on, folder):
    callbacks = [transformers.GradlintCallback(stop_on)] if stop_on else []
    options = {"ddp_backend": "gloo", "report_to": "tensorboard", "save_strategy": "steps", "save_steps": 50}
    jobs.trainer(net, *callbacks, steps=50, folder=folder, **options).train()


def on_lightning(net, stop_on, folder):
    callbacks = [lightning.GradlintCallback(stop_on)] if stop_on else []
    logger = pl.loggers.TensorBoardLogger(folder)
    jobs.fitter(pl, *callbacks, steps=50, devices=2, strategy="ddp", logger=logger).fit(jobs.Module(net))


def main(folder):
    gc.freeze()  # Trainer starts with a slow collection
    outcomes = {}
    for run in (on_trainer, on_lightning):
        for name, (fault, ranks, from_step, stop_on) in JOBS.items():
            net, findings = Net(fault if RANK in ranks else None, from_step), []
            try:
                run(net, stop_on, folder / f"{run.__name__}-{name}")
            except gradlint.TrainingStopped as error:
                findings = [(each.code, each.span.line.strip(), each.ranks) for each in error.findings]
            outcomes[f"{run.__name__}-{name}"] = findings, net.passes, jobs.weights(net)
    (folder / f"{RANK}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
