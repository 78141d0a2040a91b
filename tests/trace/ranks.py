"""Training programs for several ranks. Under torchrun, it runs them all and pickles the outcomes."""

import os
import pickle
import sys
import traceback
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import gradlint
from gradlint.trace.tracer import Tracer

from ..lint.programs import read_cases
from . import planted
from .runs import STEPS, adam, batch_loss, loop, mlp, outcome


def own_batches():
    return torch.randn(dist.get_world_size(), STEPS, 6, 4)[dist.get_rank()]


def train(run, model):
    optimizer = adam(run.start(model))
    loop(run, model, optimizer, own_batches())
    return optimizer


def save_on_the_first_rank(run, *states):
    if dist.get_rank() == 0:
        torch.save(states, run.folder / "checkpoint.pt")
    dist.barrier()


def ddp(run):
    model = DistributedDataParallel(mlp().to(run.device))
    optimizer = train(run, model)
    save_on_the_first_rank(run, model.state_dict(), optimizer.state_dict())
    return optimizer


def fsdp1(run):
    policy = ModuleWrapPolicy([torch.nn.Linear])
    model = FullyShardedDataParallel(mlp(), auto_wrap_policy=policy, device_id=torch.device(run.device))
    optimizer = train(run, model)
    save_on_the_first_rank(run, model.state_dict(), model.optim_state_dict(model, optimizer))
    return optimizer


def fsdp2(run):
    model, mesh = mlp(), dist.init_device_mesh(run.device, (dist.get_world_size(),))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    optimizer = train(run, model)
    dcp.save(model.state_dict(), checkpoint_id=run.folder)
    if dist.get_rank() == 0:
        dcp_to_torch_save(run.folder, run.folder / "checkpoint.pt")
    dist.barrier()
    return optimizer


def engine_of(model, optimizer, stage, **more):
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)  # 2 GB by default
    section = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_clipping": 0.5, "zero_optimization": section}
    return deepspeed.initialize(None, model, optimizer, config=config | more)[:2]


def zero(run, stage):
    model = mlp()
    engine, optimizer = engine_of(model, adam(model), stage)
    run.start(model)
    for x in own_batches():
        engine.backward(batch_loss(run, engine, x))
        engine.step()
    engine.save_checkpoint(run.folder)
    return optimizer.optimizer


RECIPES = {"ddp": ddp, "fsdp1": fsdp1, "fsdp2": fsdp2} | {
    f"zero{n}": partial(zero, stage=n) for n in (1, 2, 3)
}


def planted_in_zero(model, is_faulty, device, stage, **more):
    engine, _ = engine_of(model, planted.make_optimizer(model, is_faulty), stage, **more)
    for x in planted.batches(dist.get_rank()):
        engine.backward(engine(x.to(device, model.head.weight.dtype)))
        engine.step()


def planted_in_fsdp1(model, is_faulty, device, **options):
    """Without `use_orig_params`, what is frozen or left out must be a unit of its own."""
    for name in () if options.get("use_orig_params") else ("frozen", "gain"):
        setattr(model, name, FullyShardedDataParallel(getattr(model, name), device_id=torch.device(device)))
    model = FullyShardedDataParallel(model, device_id=torch.device(device), **options)
    planted.train(model, planted.make_optimizer(model, is_faulty), dist.get_rank(), device)


def planted_in_fsdp2(model, is_faulty, device):
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for module in (model.body, model.head, model):
        fully_shard(module, mesh=mesh)
    planted.train(model, planted.make_optimizer(model, is_faulty), dist.get_rank(), device)


SHARDED = {
    **{f"zero{n}": partial(planted_in_zero, stage=n) for n in (1, 2, 3)},
    "zero2-bfloat16": partial(planted_in_zero, stage=2, bf16={"enabled": True}),
    "fsdp1": planted_in_fsdp1,
    "fsdp1-original-parameters": partial(planted_in_fsdp1, use_orig_params=True),
    "fsdp2": planted_in_fsdp2,
}


def sharded(recipe, device, kind):
    """The findings and the parameters of planted.py, and the collectives that this rank started."""
    started = dist.group.WORLD._get_sequence_number_for_group
    before = started()
    with nullcontext(gradlint.Report()) if kind == "untraced" else gradlint.watch() as report:
        recipe(planted.Net(kind == "planted"), kind == "planted", device)
    return report.findings, report.parameters, started() - before


PRELUDE = """
import deepspeed, torch, torch.distributed as dist, torch.nn.functional as F
from contextlib import nullcontext
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 8, device=device), nn.Linear(8, 2, device=device)
    def forward(self, x):
        return self.head(self.body(x).tanh())
def batches(count=4):
    return torch.randn(dist.get_world_size(), count, 6, 4, device=device)[dist.get_rank()]
def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)
def shard(*modules):
    for each in modules:
        fully_shard(each, mesh=mesh)
def train(model, optimizer):
    for x in batches():
        optimizer.zero_grad()
        model(x.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step()
"""
CASES = dict(read_cases(Path(__file__).with_name("on_ranks")))


def case(text, file, device):
    """The trace of a program of on_ranks/cases. One that may raise says `# raises` on its first line."""
    torch.manual_seed(0)
    if not dist.get_rank():
        file.write_text(text)
    dist.barrier()
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    names = {"__name__": "__main__", "device": device, "mesh": mesh, "engine_of": engine_of, "adam": adam}
    exec(compile(PRELUDE, "<prelude>", "exec"), names)  # none of it counts as the user's code
    with suppress(RuntimeError) if text.startswith("# raises") else nullcontext(), Tracer() as tracer:
        exec(compile(text, file, "exec"), names)
    return replace(tracer.trace, rank=dist.get_rank())


def main(folder, device):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling, for speed only
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group({"cpu": "gloo", "cuda": "nccl"}[device], timeout=timedelta(seconds=120))
    for kind in ("untraced", "traced", "planted"):
        works = {name: partial(outcome, each, device, folder / name / kind) for name, each in RECIPES.items()}
        works |= {f"sharded-{name}": partial(sharded, each, device) for name, each in SHARDED.items()}
        if kind == "traced":
            for number, files in enumerate(CASES.values()):
                program = partial(case, files["train.py"], folder / f"case{number}.py", device)
                works[f"case-{number}"] = lambda _, program=program: program()
        for name, work in works.items():
            try:
                result = work(kind)
            except Exception:  # the other recipes still get their turn
                result = traceback.format_exc()
            (folder / f"{name}-{kind}-{os.environ['RANK']}").write_bytes(pickle.dumps(result))
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
