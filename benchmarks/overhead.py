"""Step time under the tracer, as a ratio to an untraced step. Usage: python benchmarks/overhead.py [ROUNDS]

Each round times the steps of the deep tier, then as many of the cheap tier, beside untraced steps in an
order that alternates. The figure is the median of the rounds' ratios.
"""

import statistics
import sys
import time
from contextlib import nullcontext

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel

import gradlint
from gradlint.trace.schedule import DEEP_STEPS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TINY = GPT2Config(n_layer=6, n_embd=12, n_head=2, vocab_size=100, bos_token_id=0, eos_token_id=0)
WORKLOADS = {  # the model, whether it gets LoRA, and the batch
    "launch-bound: 6 layers of width 12, 2 x 16 tokens": (TINY, False, (2, 16)),
    "distilgpt2's size, 2 x 64 tokens": (GPT2Config(n_layer=6), False, (2, 64)),
}
if DEVICE == "cuda":
    WORKLOADS["distilgpt2's size with LoRA, 32 x 512 tokens"] = (GPT2Config(n_layer=6), True, (32, 512))


def make_step(config, with_lora, shape):
    model = GPT2LMHeadModel(config)
    if with_lora:
        model = get_peft_model(model, LoraConfig(fan_in_fan_out=True))
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters())
    ids = torch.randint(0, config.vocab_size, shape, device=DEVICE)

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(step):
    start = time.perf_counter()
    for _ in range(DEEP_STEPS):
        step()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main(rounds):
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "with torch", torch.__version__)
    for name, workload in WORKLOADS.items():
        step = make_step(*workload)
        seconds(step)
        rows = []
        for number in range(rounds):
            times = {}
            for traced in (True, False) if number % 2 else (False, True):
                with gradlint.watch() if traced else nullcontext():
                    times[traced] = seconds(step), seconds(step)
            plain = statistics.mean(times[False])
            rows.append((plain / DEEP_STEPS * 1000, times[True][0] / plain, times[True][1] / plain))
        milliseconds, first, later = map(statistics.median, zip(*rows, strict=True))
        print(f"{name}: {milliseconds:.1f} ms; first steps {first:.2f}, after them {later:.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 15)
