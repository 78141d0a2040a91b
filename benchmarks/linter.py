"""The linter's time and memory beside its peers', measured in turns. docs/measurements.md has the method.

Usage: python benchmarks/linter.py [--peers BIN] [--trl DIR] [--nanogpt DIR] [--transformers] [--scaling]

BIN holds `torchfix` and `torch-preflight`; each DIR is a checkout of that project, and is only copied.
"""

import argparse
import ast
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

GRADLINT = [sys.executable, "-m", "gradlint", "--exit-zero"]
COLD = [*GRADLINT, "--cache-dir", "cold"]  # it is removed before each run, so writing it counts
ONE_CORE = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
BARE_PARSE = [
    *(sys.executable, "-c"),
    "import gc, libcst, pathlib; gc.disable()\n"
    "for path in pathlib.Path().rglob('*.py'): libcst.parse_module(path.read_bytes())",
]
EDITED_FILES = 20
MOST_IMPORTED = "trl/trainer/utils.py"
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
    if process.returncode not in ((0,) if sys.executable in command else (0, 1)):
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
    commands = [options.peers / "torchfix", "."], COLD, [*ONE_CORE, *COLD], GRADLINT
    peer, cold, alone, warm = in_turns([(each, folder) for each in commands], options.rounds)
    print(f"trl: TorchFix {peer}")
    print(f"  cold: {cold}; {peer.cpu / cold.cpu:.1f} times less CPU")
    print(f"  on one core: {alone}; all cores are {alone.wall / cold.wall:.2f} times faster")
    print(f"  nothing changed: {warm}; {peer.wall / warm.wall:.0f} times faster")
    by_size = sorted(folder.rglob("*.py"), key=lambda path: (path.stat().st_size, path))
    spread = [by_size[n * (len(by_size) - 1) // (EDITED_FILES - 1)] for n in range(EDITED_FILES)]
    median = statistics.median(hook(folder, path, with_a_last_line) for path in spread)
    print(
        f"  one of {len(spread)} files edited: median {median:.2f} s; {peer.wall / median:.0f} times faster"
    )
    edits = {"a line added": with_a_last_line}
    for function in ast.parse((folder / MOST_IMPORTED).read_text()).body:
        if isinstance(function, ast.FunctionDef):
            edits[function.name] = partial(with_a_statement_in, function.name)
    times = {name: hook(folder, folder / MOST_IMPORTED, edit) for name, edit in edits.items()}
    median, worst = statistics.median(times.values()), max(times, key=times.get)
    print(f"  {len(times)} edits of utils.py: median {median:.2f} s; {peer.wall / median:.0f} times faster")
    print(f"    worst, {worst}: {times[worst]:.2f} s; {peer.wall / times[worst]:.0f} times faster")


def hook(folder, path, edit):
    path.write_text(edit(path.read_text()))
    return measure([*GRADLINT, "--force-exclude", path], folder).wall


def with_a_last_line(text):
    return text + "\nedited = True\n"


def with_a_statement_in(name, text):
    function = next(each for each in ast.parse(text).body if getattr(each, "name", None) == name)
    lines = text.splitlines(keepends=True)
    lines.insert(function.body[-1].lineno - 1, "    edited = True\n")
    return "".join(lines)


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


def large_script(kilobytes):
    loop = "for batch in loader:\n" + indent(STEP, "    ")
    function = "def train{n}(loader):\n" + indent(SETUP + loop, "    ")
    count = kilobytes * 1000 // len(function.format(n=10_000))
    return {"train.py": "".join(function.format(n=n) for n in range(10_000, 10_000 + count))}


def scaling(options, folder):
    for make, size in ((many_files, 100), (long_function, 100), (many_cells, 100), (large_script, 500)):
        projects = {count: folder / f"{make.__name__}{count}" for count in (size, 10 * size)}
        for count, project in projects.items():
            project.mkdir()
            for name, text in make(count).items():
                (project / name).write_text(text)
        small, large = in_turns([(COLD, each) for each in projects.values()], options.rounds)
        ratios = ", ".join(f"{b / a:.1f}" for a, b in zip(small, large, strict=True))
        print(f"{make.__name__}, {size}: {small}; ten times that: {large}; ratios {ratios}")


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
