"""Helpers that several test files share."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

import pytest

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d"),
    *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
ON_RANKS = {
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}
ON_CPU_RANKS = {**ON_RANKS, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def needs_fsdp2():
    import torch

    is_missing = not hasattr(torch.cpu.Stream, "record_event")
    return pytest.mark.skipif(is_missing, reason="this torch cannot run `fully_shard` on a CPU")


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"), encoding="utf-8")


def notebook(*sources, **metadata):
    """A notebook's JSON. A source that starts with "md:" is a Markdown cell."""
    code = {"cell_type": "code", "outputs": [], "execution_count": None}
    cells = [
        {**({"cell_type": "markdown"} if text.startswith("md:") else code), "metadata": {}, "source": text}
        for text in sources
    ]
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": metadata, "cells": cells})


def gradlint(*args, cwd, ranks=0, env=None):
    python = [*TORCHRUN, f"--nproc-per-node={ranks}"] if ranks else [sys.executable]
    return subprocess.run(
        [*python, "-m", "gradlint", *map(str, args)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **(ON_CPU_RANKS if ranks else {}), **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
    )


def in_a_terminal(folder, on_output=lambda process, text: None, args=(), **env):
    reader, writer = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | env
    with subprocess.Popen(
        [sys.executable, "-m", "gradlint", *args],
        cwd=folder,
        stdout=writer,
        stderr=writer,
        env=environment,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(writer)
        text = ""
        with suppress(OSError):
            while part := os.read(reader, 4096):
                text += part.decode()
                on_output(process, text)
    os.close(reader)
    return process.returncode, text


def traced(folder, *args, **options):
    """`gradlint run` in a folder: the finished process, and its findings."""
    done = gradlint("run", "--output-format", "json", "-o", "report.json", *args, cwd=folder, **options)
    assert (folder / "report.json").exists(), done.stderr
    return done, json.loads((folder / "report.json").read_text())


def lint(*paths):
    from gradlint.lint.request import Request
    from gradlint.lint.run import lint

    return lint(Request(list(paths))).findings


def lint_here(*paths):
    """With no worker, so that a test can watch or change the analysis."""
    from gradlint.lint.judging import Judging

    class Here:
        def prepare(self, files):
            pass

        def perform(self, setting, tasks, progress):
            return list(map(Judging(setting, announce=lambda _: None).perform, tasks))

    with patch("gradlint.lint.analysis.workers", lambda _: Here()):
        return lint(*paths)
