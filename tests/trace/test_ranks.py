"""Several ranks give one report."""

import json
import os
import subprocess
import sys

import pytest
from support import gradlint, write

TRAIN = """
import contextlib, os, threading, time, torch
rank = int(os.environ["RANK"])
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        loss = loss.detach()
    with contextlib.suppress(RuntimeError):
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def scratch(tmp_path):
    """The ranks' temporary folder, in which gradlint must leave nothing."""
    (tmp_path / "tmp").mkdir()
    yield {"TMPDIR": str(tmp_path / "tmp")}
    assert not list(tmp_path.glob("tmp/gradlint*"))


def test_a_fault_of_rank_1_fails_the_launch_once_rank_0_has_saved(tmp_path, scratch):
    save = "if rank == 0:\n    time.sleep(1)\n    torch.save(model, 'first')\n"
    late = "else:\n    threading.Timer(3, torch.save, [model, 'second']).start()"
    write(tmp_path, {"a.py": TRAIN + save + late})
    done = gradlint("run", "--no-lint", "a.py", cwd=tmp_path, ranks=2, env=scratch)
    assert done.stdout.count("Traced") == done.stdout.count("error, confirmed") == 1
    assert "Traced 3 backward passes and 3 optimizer steps." in done.stdout
    assert "seen: on rank 1, " in done.stdout
    assert (tmp_path / "first").exists() and (tmp_path / "second").exists()
    assert done.returncode == 1


@pytest.mark.slow
def test_a_crashed_rank_reports_while_rank_0_is_stuck(tmp_path, scratch):
    ending = """torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
if rank == 1:
    raise OSError("disk full")
torch.distributed.barrier()"""
    write(tmp_path, {"a.py": TRAIN + ending})
    done = gradlint("run", "a.py", cwd=tmp_path, ranks=2, env=scratch)
    assert done.stdout.count("Traced") == 1
    assert done.stdout.count(", confirmed") == 1
    assert "rank 0 had not ended" in done.stdout
    assert done.returncode == 1


def by_hand(folder, env, *args):
    """Two ranks as DeepSpeed starts them: their exit statuses, and all that they print."""
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "gradlint", f"--local_rank={rank}", "run", "--no-lint", *args],
            cwd=folder,
            env={**os.environ, **env, "RANK": str(rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    said = "".join(rank.communicate(timeout=120)[0] for rank in ranks)
    return sorted(rank.returncode for rank in ranks), said


def test_with_deepspeeds_variables_a_fault_of_both_ranks_is_filed_once(tmp_path, scratch):
    write(tmp_path, {"a.py": TRAIN.replace("rank == 1", "True")})
    env = {**scratch, "LOCAL_SIZE": "2", "WORLD_SIZE": "4"}
    assert by_hand(tmp_path, env, "--output-format", "json", "-o", "r.json", "a.py") == ([0, 1], "")
    for name in ("r.json", "r.rank1.json"):
        assert [each["verdict"] for each in json.loads((tmp_path / name).read_text())] == ["confirmed"]


@pytest.mark.parametrize("dying", [None, "0", "1"])
def test_with_no_count_of_local_ranks_a_survivor_reports(dying, tmp_path, scratch):
    text = f"import os, time\ntime.sleep(1)\nif os.environ['RANK'] == {dying!r}:\n    os._exit(0)"
    write(tmp_path, {"a.py": text + "\ntime.sleep(1)"})
    statuses, said = by_hand(tmp_path, {**scratch, "WORLD_SIZE": "2"}, "a.py")
    assert (statuses, said.count("Traced")) == ([0, 0], 1)


def test_what_a_killed_rank_had_found_is_reported(tmp_path, scratch):
    write(tmp_path, {"a.py": TRAIN + "if rank == 1:\n    os.kill(os.getpid(), 9)"})
    statuses, said = by_hand(tmp_path, {**scratch, "WORLD_SIZE": "2"}, "a.py")
    assert statuses == [-9, 1]
    assert "seen: on rank 1, " in said and "rank 1 had not ended" in said
