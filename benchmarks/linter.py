"""The linter's time and memory beside its peers', measured in turns. docs/measurements.md has the method.

Usage: python benchmarks/linter.py [--peers BIN] [--trl DIR] [--nanogpt DIR] [--transformers] [--scaling]

BIN holds `torchfix` and `torch-preflight`; each DIR is a checkout of that project, and is only copied.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

GRADLINT = [sys.executable, "-m", "gradlint", "--exit-zero"]
COLD = [*GRADLINT, "--cache-dir", "cold"]  # it is removed before each run, so writing it counts
BARE_PARSE = [
    *(sys.executable, "-c"),
    "import gc, libcst, pathlib; gc.disable()\n"
    "for path in pathlib.Path().rglob('*.py'): libcst.parse_module(path.read_bytes())",
]
EDITED_FILES = 20
SETUP = "import torch\nmodel = torch.nn.Linear(2, 2)\nopt = torch.optim.SGD(model.parameters(), lr=0.1)\n"
STEP = """\
loss = model(torch.ones(2)).sum()
if loss > {n}:
    loss = loss * 2
opt.zero_grad()
loss.backward()
opt.step()
"""


class Cost(NamedTuple):
    wall: float
    cpu: float  # of all its processes
    megabytes: float  # of the largest one

    def __str__(self):
        return f"{self.wall:.2f} s, {self.cpu:.2f} CPU-s, {self.megabytes:.0f} MB"


def measure(command, folder):
    shutil.rmtree(folder / "cold", ignore_errors=True)
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in ((0,) if command[0] == sys.executable else (0, 1)):
        sys.exit(f"{command} ended with status {process.returncode}")
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def in_turns(runs, rounds):
    """The median cost of each (command, folder). The order is reversed every round."""
    costs = [[] for _ in runs]
    for number in range(rounds):
        for position, run in list(enumerate(runs))[:: -1 if number % 2 else 1]:
            costs[position].append(measure(*run))
    return [Cost(*map(statistics.median, zip(*each, strict=True))) for each in costs]


def python_files(source, folder):
    for path in source.rglob("*.py"):
        (copy := folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    (folder / ".git").mkdir()


def trl(options, folder):
    python_files(options.trl, folder)
    measure(GRADLINT, folder)
    runs = [([options.peers / "torchfix", "."], folder), (COLD, folder), (GRADLINT, folder)]
    peer, cold, warm = in_turns(runs, options.rounds)
    print(f"trl: TorchFix {peer}")
    print(f"  cold: {cold}; {peer.cpu / cold.cpu:.1f} times less CPU")
    print(f"  nothing changed: {warm}; {peer.wall / warm.wall:.0f} times faster")
    by_size = sorted(folder.rglob("*.py"), key=lambda path: (path.stat().st_size, path))
    spread = [by_size[n * (len(by_size) - 1) // (EDITED_FILES - 1)] for n in range(EDITED_FILES)]
    times = {}
    for path in {*spread, folder / "trl/trainer/grpo_trainer.py", folder / "trl/trainer/utils.py"}:
        path.write_bytes(path.read_bytes() + b"\nedited = True\n")
        times[path.relative_to(folder)] = measure([*GRADLINT, "--force-exclude", path], folder).wall
    median, worst = statistics.median(times.values()), max(times, key=times.get)
    print(f"  one of {len(times)} files edited: median {median:.2f} s; {peer.wall / median:.0f} times faster")
    print(f"    worst, {worst}: {times[worst]:.2f} s; {peer.wall / times[worst]:.0f} times faster")


def nanogpt(options, folder):
    shutil.copy(options.nanogpt / "train.py", folder)
    for name in ("alone", "beside the files that it imports"):
        runs = [
            ([options.peers / "torch-preflight", "check", "train.py"], folder),
            ([*COLD, "train.py"], folder),
        ]
        peer, own = in_turns(runs, options.rounds * 5)
        print(f"nanoGPT's train.py {name}: {own}; torch-preflight {peer}; {peer.wall / own.wall:.2f} times")
        for path in options.nanogpt.glob("*.py"):
            shutil.copy(path, folder)


def transformers(options, folder):
    python_files(Path(find_spec("transformers").origin).parent, folder / "transformers")
    floor, own = in_turns([(BARE_PARSE, folder), ([*COLD, "transformers"], folder)], options.rounds)
    print(f"transformers: {own}; a bare parse {floor}")
    print(f"  {own.wall / floor.wall:.2f} times by the clock, {own.cpu / floor.cpu:.2f} in CPU")


def many_files(count):
    return {f"train{n}.py": SETUP + STEP.format(n=n) * 5 for n in range(count)}


def long_function(count):
    body = "".join(STEP.format(n=n) for n in range(count)).replace("\n", "\n    ")
    return {"train.py": f"{SETUP}def train():\n    {body}\ntrain()\n"}


def many_cells(count):
    sources = [SETUP, *(STEP.format(n=n) for n in range(count))]
    return {"train.ipynb": json.dumps({"cells": [{"cell_type": "code", "source": each} for each in sources]})}


def scaling(options, folder):
    for make in (many_files, long_function, many_cells):
        for count in (100, 1000):
            (project := folder / f"{make.__name__}{count}").mkdir()
            for name, text in make(count).items():
                (project / name).write_text(text)
        small, large = in_turns([(COLD, folder / f"{make.__name__}{n}") for n in (100, 1000)], options.rounds)
        ratios = ", ".join(f"{b / a:.1f}" for a, b in zip(small, large, strict=True))
        print(f"{make.__name__}, 100: {small}; 1,000: {large}; ratios {ratios}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("peers", "trl", "nanogpt"):
        parser.add_argument(f"--{name}", type=lambda text: Path(text).absolute())
    parser.add_argument("--transformers", action="store_true")
    parser.add_argument("--scaling", action="store_true")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if (options.trl or options.nanogpt) and not options.peers:
        parser.error("--trl and --nanogpt need --peers")
    for benchmark in (trl, nanogpt, transformers, scaling):
        if getattr(options, benchmark.__name__):
            with tempfile.TemporaryDirectory() as folder:
                benchmark(options, Path(folder))


if __name__ == "__main__":
    main()
