"""`gradlint run`: the program runs as under Python, and each suspicion gets a verdict."""

import json
import subprocess
import sys

import pytest
from support import CASES, gradlint, traced, write

from gradlint.core.catalog import rule

LOOP = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(10):
    optimizer.zero_grad()
    model(torch.ones(2)).backward()
    optimizer.step()
    print("finished", step)
"""


def verdicts(findings):
    return [(f["code"], f["severity"], f["verdict"]) for f in findings]


@pytest.mark.parametrize("program", [["pkg/main.py"], ["-m", "pkg.main"]])
def test_the_program_sees_what_python_would_show_it(program, tmp_path):
    text = """
    import os, pickle, sys
    os.environ["OMP_NUM_THREADS"] = "2"
    import torch
    class Local: ...
    pickle.dumps(Local())
    print(sys.argv, sys.path[0], __name__, __file__, torch.get_num_threads())
    """
    write(tmp_path, {"pkg/main.py": text})
    args = [*program, "--steps", "1", "-o"]
    plain = subprocess.check_output([sys.executable, *args], cwd=tmp_path, text=True)
    assert gradlint("run", *args, cwd=tmp_path).stdout.startswith(plain)


def test_steps(tmp_path):
    write(tmp_path, {"a.py": LOOP})
    done = gradlint("run", "--steps", "2", "--output-format", "concise", "a.py", cwd=tmp_path)
    assert done.stdout == "finished 0\nTraced 2 backward passes and 2 optimizer steps. No fault found.\n"
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("ending", "status", "says"),
    [
        ("raise SystemExit(0)", 0, ""),
        ("raise SystemExit('no data')", 1, "no data"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("import signal; signal.raise_signal(signal.SIGINT)", 1, "KeyboardInterrupt"),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 1, "SIGTERM"),
    ],
)
def test_a_report_follows_any_ending(ending, status, says, tmp_path):
    write(tmp_path, {"a.py": LOOP + ending})
    done = gradlint("run", "--no-lint", "a.py", cwd=tmp_path)
    assert (done.returncode, says in done.stderr, "runpy" in done.stderr) == (status, True, False)
    assert "Traced 10 backward passes" in done.stdout


def test_suspicions_are_refuted_confirmed_or_not_run(tmp_path):
    text = """
    def present():
        return [p.grad.norm() for p in globals()["model"].parameters()]
    def never_called(other):
        return [p.grad.norm() for p in other.parameters()]
    def cleared():
        return [p.grad.norm() for p in globals()["model"].parameters()]
    present()
    optimizer.zero_grad()
    cleared()
    """
    write(tmp_path, {"a.py": LOOP + text.replace("\n    ", "\n")})
    assert verdicts(traced(tmp_path, "a.py")[1]) == [
        ("GL401", "possible", "refuted"),
        ("GL401", "possible", "not-run"),
        ("GL404", "warning", "confirmed"),
    ]


EXACT_CAUSES = {
    "GL102": LOOP.replace(").backward()", ").round().detach().backward()"),
    "GL203": rule("GL203").flagged[0],
    "GL404": LOOP + "optimizer.zero_grad()\n[p.grad.norm() for p in model.parameters()]",
    "GL702": rule("GL702").flagged[0],
}


@pytest.mark.parametrize("code", EXACT_CAUSES)
def test_an_exact_cause_claims_the_symptom_that_the_run_sees(code, tmp_path):
    write(tmp_path, {"train.py": EXACT_CAUSES[code]})
    _, findings = traced(tmp_path, "train.py")
    assert [(each["code"], each["verdict"]) for each in findings] == [(code, "confirmed")]


def test_a_run_without_the_flag_does_not_refute_a_conditional_freeze(tmp_path):
    text = "import os\nif os.getenv('FREEZE'):\n    model.requires_grad_(False)\n"
    setup, loop = LOOP.split("optimizer =")
    write(tmp_path, {"a.py": f"{setup}{text}optimizer ={loop}[p.grad.norm() for p in model.parameters()]"})
    assert verdicts(traced(tmp_path, "a.py")[1]) == [("GL401", "warning", "inconclusive")]


def test_a_late_term_through_python_numbers_is_confirmed(tmp_path):
    text = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel
    model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2))
    optimizer, ids = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(1, 3, dtype=torch.long)
    for step in range(7):
        loss = model(ids, labels=ids).loss
        if step > 4:
            tokens = model.generate(ids, max_new_tokens=2)[0].tolist()
            loss = loss + 0.01 * sum(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    write(tmp_path, {"a.py": text})
    assert verdicts(traced(tmp_path, "a.py")[1]) == [("GL201", "warning", "confirmed")]


def test_a_run_without_deepspeed_does_not_refute_its_launch(tmp_path):
    folder = CASES / "zero3-embedding/broken"
    write(tmp_path, {path.name: path.read_text() for path in folder.glob("*.*")})
    _, findings = traced(tmp_path, "train.py", "--max_steps", "1", "--report_to", "none", "--use_cpu")
    assert verdicts(findings) == [("GL801", "error", "inconclusive")]


@pytest.mark.slow
def test_two_ranks_each_write_a_report(tmp_path):
    pytest.importorskip("deepspeed")
    text = """
    import deepspeed, torch
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    view = model.weight.data
    rows = view.shape[0]
    for _ in range(50):
        engine.backward(engine(torch.ones(1, 4)).sum())
        engine.step()
    """
    write(tmp_path, {"a.py": text})
    _, findings = traced(tmp_path, "--steps", "2", "a.py", ranks=2)
    other = json.loads((tmp_path / "report.rank1.json").read_text())
    assert verdicts(findings) == verdicts(other) == [("GL801", "error", "confirmed")]
