"""The callbacks in several processes, and under `gradlint run`."""

import json
import os
import subprocess
import sys

import pytest
from support import ON_CPU_RANKS, ROOT, TORCHRUN, traced, write

from .jobs import DEAD_TERM, NAN, tensorboard

ENVIRONMENT = {**ON_CPU_RANKS, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
each_framework = pytest.mark.parametrize("on", ["on_trainer", "on_lightning"])
in_the_launch = pytest.mark.xdist_group("callbacks-on-ranks")


def run(*command, cwd):
    env = os.environ | ENVIRONMENT
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    done = run(*TORCHRUN, "--nproc-per-node=2", "-m", "tests.integrations.on_ranks", folder, cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)], done.stderr


@in_the_launch
@each_framework
def test_healthy_ranks_end_with_the_same_weights(on, launched):
    _, ranks, said = launched
    for outcomes in ranks:
        assert outcomes[f"{on}-healthy"] == outcomes[f"{on}-plain"]
    assert said.count("No fault found") == 2 * 3  # only by rank 0, in the jobs that begin well


@in_the_launch
@each_framework
@pytest.mark.parametrize(
    ("name", "finding", "step"),
    [
        ("dead-term", ["GL101", DEAD_TERM, [1]], 3),
        ("late-dead-term", ["GL101", DEAD_TERM, [1]], 48),
        ("nan", ["GL111", NAN, [1]], 8),
    ],
)
def test_all_ranks_stop_for_the_fault_of_one(on, name, finding, step, launched):
    folder, ranks, _ = launched
    for findings, passes, _ in (outcomes[f"{on}-{name}"] for outcomes in ranks):
        assert finding in findings and passes == step
    logged = {tag.removeprefix("train/"): each for tag, each in tensorboard(folder / f"{on}-{name}").items()}
    assert "on rank 1, " in logged["gradlint/findings"][step]


SPAWNED = """
    import sys
    import lightning.pytorch as pl
    from gradlint.integrations.lightning import GradlintCallback
    from tests.integrations import jobs

    if __name__ == "__main__":
        logger = pl.loggers.TensorBoardLogger("out")
        trainer = jobs.fitter(pl, GradlintCallback(), devices=2, strategy=sys.argv[1], logger=logger)
        trainer.fit(jobs.Module(jobs.Net(getattr(jobs, sys.argv[2]))))
        print("finished")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "fault", "code"),
    [("ddp_spawn", "NAN", "GL111"), ("ddp_spawn", "NO_GRAPH", "GL101"), ("ddp", "NAN", "GL111")],
)
def test_processes_that_lightning_starts(strategy, fault, code, tmp_path):
    write(tmp_path, {"train.py": SPAWNED})
    done = run(sys.executable, "train.py", strategy, fault, cwd=tmp_path)
    assert done.returncode == 1 and "finished" not in done.stdout
    assert f"{code} error, confirmed" in done.stderr.rpartition("Traceback")[2]
    assert fault == "NO_GRAPH" or list(tensorboard(tmp_path)[f"gradlint/{code}"].values()) == [1]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "failed"), [([], True), (["--steps", "2"], False)])
def test_under_gradlint_run(options, failed, tmp_path):
    program = """
        from gradlint.integrations.transformers import GradlintCallback
        from tests.integrations import jobs

        jobs.trainer(jobs.Net(jobs.DEAD_TERM), GradlintCallback("warning")).train()
    """
    write(tmp_path, {"train.py": program})
    done, findings = traced(tmp_path, "--no-lint", *options, "train.py", env=ENVIRONMENT)
    assert (done.returncode, [each["code"] for each in findings]) == (1, ["GL101"])
    assert ("TrainingStopped: gradlint stopped the job after step 3" in done.stderr) == failed
