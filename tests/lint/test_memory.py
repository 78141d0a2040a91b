"""In a large project the bodies of functions are dropped between entries, and unpacked again when needed."""

from gradlint.flow import entries
from lint.programs import read_cases
from support import lint, write

NESTED = """\
import torch
def fit(model, objective):
    def step(x):
        objective(model(x)).backward()
    return step
def first(x):
    fit(torch.nn.Linear(2, 2), torch.sum)
def second(x):
    fit(torch.nn.Linear(2, 2), torch.sum)(x)
"""


def test_dropping_bodies_changes_no_finding(tmp_path, monkeypatch):
    for number, (_, files) in enumerate(read_cases()):
        write(tmp_path / str(number), files)
    kept = {folder: lint(folder) for folder in tmp_path.iterdir()}
    monkeypatch.setattr(entries, "MOST_BODIES", 0)
    assert any(kept.values())
    assert [folder for folder in kept if lint(folder) != kept[folder]] == []


def test_a_nested_function_that_was_called_is_not_judged_alone(tmp_path, monkeypatch):
    alone, run = [], entries._run
    monkeypatch.setattr(entries, "_run", lambda m, f, holder: alone.append(f.node.name) or run(m, f, holder))
    monkeypatch.setattr(entries, "MOST_BODIES", 0)
    write(tmp_path, {"train.py": NESTED})
    lint(tmp_path)
    assert alone == ["first", "second"]
