"""Each launcher's two ranks give one report, and compute what they do untraced."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ON_CPU_RANKS, TORCHRUN, write

from .runs import plain, planted_faults

BY_HAND = """
import os, sys, torch, torch.distributed as dist, planted

def main(rank, is_faulty, name):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    net = planted.Net(is_faulty)
    model = torch.nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    planted.train(model, planted.make_optimizer(model, is_faulty), rank)
    torch.save(net.state_dict(), f"{name}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    args = sys.argv[1] == "planted", sys.argv[1]
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), *args)
    else:
        torch.multiprocessing.spawn(main, args, nprocs=2)
        print("the ranks are done")
"""
LIGHTNING = """
import sys, lightning, torch, planted

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = planted.Net(sys.argv[1] == "planted")

    def training_step(self, x):
        return self.net(x)

    def train_dataloader(self):
        return iter(planted.batches(self.global_rank))

    def configure_optimizers(self):
        return planted.make_optimizer(self, self.net.is_faulty)

quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
strategy, module = "ddp_find_unused_parameters_true", Module()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
trainer.fit(module)
torch.save(module.net.state_dict(), f"{sys.argv[1]}-{trainer.global_rank}.pt")
trainer.strategy.barrier()
"""
MODULE = ["-m", "gradlint"]
LAUNCHERS = {
    "torchrun": [*TORCHRUN, "--nproc-per-node=2", *MODULE],
    "accelerate": [
        *("accelerate", "launch", "--multi_gpu", "--num_processes=2"),
        *("--main_process_ip=127.0.0.1", "--main_process_port={port}", *MODULE),
    ],
    "deepspeed": [
        *("deepspeed", "--num_accelerators=2", "--master_addr=127.0.0.1", "--master_port={port}"),
        *("--module", "gradlint"),
    ],
    "spawn": [sys.executable, *MODULE],
    "lightning": [sys.executable, *MODULE],
}
launchers = pytest.mark.parametrize(
    "launcher", [pytest.param(name, marks=() if name == "spawn" else pytest.mark.slow) for name in LAUNCHERS]
)
pytestmark = pytest.mark.xdist_group("launchers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launched")
    write(folder, {"by_hand.py": BY_HAND, "with_lightning.py": LIGHTNING, "tmp/keep": ""})
    shutil.copy(Path(__file__).with_name("planted.py"), folder)
    return folder


def start(folder, *command):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    env = {
        **os.environ,
        **ON_CPU_RANKS,
        "OMP_NUM_THREADS": "1",
        "MASTER_PORT": port,
        "TMPDIR": str(folder / "tmp"),
    }
    command = [word.replace("{port}", port) for word in command]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert not list(folder.glob("tmp/gradlint*"))
    return done


def launch(folder, launcher, kind, *options):
    """The process, its report and rank 1's."""
    program = "with_lightning.py" if launcher == "lightning" else "by_hand.py"
    reports = [folder / f"{launcher}-{kind}{suffix}.json" for suffix in ("", ".rank1")]
    done = start(
        folder, *LAUNCHERS[launcher], "run", "--no-lint", *options, "-o", reports[0].name, program, kind
    )
    assert all(map(Path.exists, reports)), done.stderr
    return done, *(json.loads(each.read_text()) for each in reports)


def weights(folder, name):
    return [plain(torch.load(folder / f"{name}-{rank}.pt")) for rank in range(2)]


@pytest.fixture(scope="module")
def untraced(folder):
    start(folder, sys.executable, "by_hand.py", "untraced")
    return weights(folder, "untraced")


@launchers
def test_planted_faults_are_named_once_with_their_ranks(launcher, folder):
    done, report, own = launch(folder, launcher, "planted")
    for findings, ranks in ((report, [0, 1]), (own, [1])):
        assert sorted((each["code"], each["location"]["row"]) for each in findings) == planted_faults()
        assert all(each["ranks"] == ranks for each in findings)
    assert all(each["evidence"].startswith("on ranks 0 and 1, ") for each in report)
    assert done.returncode == 1


@pytest.mark.slow
@launchers
def test_a_correct_run_is_clean_and_unchanged(launcher, folder, untraced):
    done, report, own = launch(folder, launcher, launcher)
    assert (report, own, done.returncode) == ([], [], 0), done.stderr
    assert weights(folder, launcher) == untraced


@pytest.mark.slow
def test_a_diagnosis_ends_with_the_spawned_ranks(folder):
    done, report, _ = launch(folder, "spawn", "stopped", "--steps", "3")
    assert (report, done.returncode) == ([], 0)
    assert "stopped after 3 optimizer steps" in done.stderr and "the ranks are done" not in done.stdout
