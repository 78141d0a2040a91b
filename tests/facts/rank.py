"""Runs tests as the only rank of a CPU process group.

DeepSpeed and accelerate keep global state, so each test gets a fork; the slow imports are paid for once.
"""

import gc
import importlib
import os
import pickle
import runpy
import signal
import sys
import tempfile
import traceback

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LOCAL_RANK": "0",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "OMP_NUM_THREADS": "1",
    "RANK": "0",
    "WORLD_SIZE": "1",
}
PRELOADED = (
    "accelerate.commands.launch",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # every ZeRO engine imports it, and with it the compiler
    "facts.support",
    "transformers.trainer",
    "trl.trainer.sft_trainer",
)
SECONDS_PER_TEST = 180


def run(path, name, arguments):
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    runpy.run_path(path)[name](**arguments)


def failure_of(request):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        if not (child := os.fork()):
            try:
                signal.alarm(SECONDS_PER_TEST)
                os.chdir(folder)
                os.environ["HF_HOME"] = folder
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
                run(*request)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        return f"{log.read()}\nexit status {status}" if status else None


def main():
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    os.environ.update(ENVIRONMENT)
    ops = importlib.import_module("deepspeed.ops")
    ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling, of no use to one rank
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    while sys.stdin.buffer.peek(1):
        pickle.dump(failure_of(pickle.load(sys.stdin.buffer)), replies)


if __name__ == "__main__":
    main()
