"""Correct training programs for several ranks. Under torchrun, it runs them all and pickles the outcomes."""

import os
import pickle
import sys
import traceback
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


def zero(run, stage):
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)  # 2 GB by default
    section = {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets}
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_clipping": 0.5, "zero_optimization": section}
    model = mlp()
    engine, optimizer, _, _ = deepspeed.initialize(None, model, adam(model), config=config)
    run.start(model)
    for x in own_batches():
        engine.backward(batch_loss(run, engine, x))
        engine.step()
    engine.save_checkpoint(run.folder)
    return optimizer.optimizer


RECIPES = {"ddp": ddp, "fsdp1": fsdp1, "fsdp2": fsdp2} | {
    f"zero{n}": partial(zero, stage=n) for n in (1, 2, 3)
}


def main(folder, device):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling, for speed only
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group({"cpu": "gloo", "cuda": "nccl"}[device], timeout=timedelta(seconds=120))
    for kind in ("untraced", "traced", "planted"):
        for name, recipe in RECIPES.items():
            try:
                result = outcome(recipe, device, folder / name / kind, kind)
            except Exception:  # the other recipes still get their turn
                result = traceback.format_exc()
            (folder / f"{name}-{kind}-{os.environ['RANK']}").write_bytes(pickle.dumps(result))
            dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
