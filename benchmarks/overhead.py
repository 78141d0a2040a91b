"""Step time and peak memory under the tracer, as ratios to an untraced run.

Usage: python benchmarks/overhead.py [ROUNDS [PART OF A WORKLOAD'S NAME]]

A round runs each variant once, in an order that rotates. A figure is the median of the rounds' ratios, by the
clock and by CPU time. The floors are those of a function mode that does nothing.
"""

import gc
import os
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import gradlint

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FIRST = range(1, 4)  # the steps of the deep tier
MEMORY_STEPS = 12  # past its first return


class Library(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, labels=ids).loss


def gpt2(**sizes):
    config = GPT2Config(n_layer=6, bos_token_id=0, eos_token_id=0, **sizes)
    return Library(AutoModelForCausalLM.from_config(config))


def llama_with_lora():
    """TinyLlama's sizes: 1.1 billion parameters, in bfloat16."""
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return Library(get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")))


class Block(nn.Module):
    """The tracer looks harder at the user's own lines than at a library's."""

    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *wide, nn.Dropout(0.1))

    def forward(self, x):
        heads = [each.view(*x.shape[:2], 2, -1).transpose(1, 2) for each in self.attend(x).chunk(3, -1)]
        attended = nn.functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Own(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Embedding(100, width), *(Block(width) for _ in range(6)), nn.Linear(width, 100))

    def forward(self, ids):
        return nn.functional.cross_entropy(super().forward(ids).flatten(0, 1), ids.flatten())


class Workload(NamedTuple):
    make: Callable[[], nn.Module]
    batch: tuple[int, int]
    later: range  # steps of the cheap tier; 16 of them include one fetch of its readings


WORKLOADS = {
    "launch-bound": Workload(lambda: gpt2(n_embd=12, n_head=2, vocab_size=100), (2, 16), range(12, 28)),
    "the same in the user's own code": Workload(lambda: Own(12), (2, 16), range(12, 28)),
    "distilgpt2's size": Workload(gpt2, (2, 64), range(12, 28) if DEVICE == "cuda" else range(4, 8)),
}
if DEVICE == "cuda":
    WORKLOADS["1.1 billion parameters with LoRA"] = Workload(llama_with_lora, (8, 512), range(12, 28))


class Empty(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def make_step(workload):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = workload.make()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
    ids = torch.randint(0, 100, workload.batch, device=DEVICE)

    def step(around_forward=nullcontext):
        with around_forward():
            loss = model(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def clocks():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.process_time()])


def per_step(step, steps, *args):
    start = clocks()
    for _ in steps:
        step(*args)
    return (clocks() - start) / len(steps)


def untraced(step, later):
    return {"untraced": per_step(step, range(len(FIRST) + len(later)))}


def traced(step, later):
    start = clocks()
    with gradlint.watch() as report:
        began = clocks()
        times = {"first steps": per_step(step, FIRST)}
        for _ in range(FIRST.stop, later.start):
            step()
        times["after them"] = per_step(step, later)
        ended = clocks()
    times["start and report, in steps"] = began - start + clocks() - ended
    report.assert_healthy()
    return times


def floors(step, later):
    times = {"floor, forward pass only": per_step(step, FIRST, Empty)}
    with Empty():
        return times | {"floor, whole step": per_step(step, FIRST)}


def print_times(workload, rounds):
    step, variants, figures = make_step(workload), [untraced, traced, floors], defaultdict(list)
    per_step(step, FIRST)
    for number in range(rounds):
        times = {}
        for variant in variants[number % 3 :] + variants[: number % 3]:
            times |= variant(step, workload.later)
        plain = times.pop("untraced")
        figures["untraced, ms"].append(plain * 1000)
        for name, each in times.items():
            figures[name].append(each / plain)
    for name, rows in figures.items():
        clock, cpu = map(statistics.median, zip(*rows, strict=True))
        print(f"  {name:28}{clock:9.3f} by the clock{cpu:9.3f} by CPU time")


def train_briefly(name, is_traced):
    with gradlint.watch() if is_traced else nullcontext():
        step = make_step(WORKLOADS[name])
        for _ in range(MEMORY_STEPS):
            step()


def peak_of_the_device(name, is_traced):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    train_briefly(name, is_traced)
    return torch.cuda.max_memory_allocated()


def peak_of_this_process(name, is_traced):
    train_briefly(name, is_traced)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_of_a_new_process(name, is_traced):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that glibc keeps no freed tensor
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(peak_of_this_process, name, is_traced).result()


def main(rounds="15", part=""):
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "with torch", torch.__version__)
    names = [name for name in WORKLOADS if part in name]
    peak = peak_of_the_device if DEVICE == "cuda" else peak_of_a_new_process
    for name in names:  # first, since a child starts from its parent's peak
        plain, watched = peak(name, is_traced=False), peak(name, is_traced=True)
        print(f"{name}: peak memory {plain / 1e6:.0f} MB, and {watched / plain:.3f} of that when traced")
    for name in names:
        print(name)
        print_times(WORKLOADS[name], int(rounds))


if __name__ == "__main__":
    main(*sys.argv[1:])
