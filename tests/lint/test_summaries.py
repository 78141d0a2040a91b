"""Summaries save work, and cost no finding."""

from pathlib import Path

import pytest
from lint.programs import read_cases
from lint.samples import NO_ZERO_GRAD
from support import lint, lint_here, write

from gradlint import checks
from gradlint.analysis.domain.summary import ANYTHING
from gradlint.analysis.driver import units
from gradlint.analysis.python import calls, following
from gradlint.syntax import parsing

CHORES = "    print('nothing to do with gradients')\n"


def failing(findings):
    return [(f.span.filename, f.span.row, f.code, f.severity) for f in findings if f.fails]


def test_running_every_unit_and_following_every_call_finds_the_same(tmp_path, monkeypatch):
    for number, (_, files) in enumerate(read_cases()):
        write(tmp_path / str(number), files)
    write(tmp_path, {"gradlint.toml": "cache = false"})
    usual = failing(lint(tmp_path))
    monkeypatch.setattr(checks, "concerns", lambda unit: ANYTHING)
    monkeypatch.setattr(following, "_bears_on_gradients", lambda *_: True)
    assert usual and set(failing(lint_here(tmp_path))) ^ set(usual) == set()


def test_what_bears_on_nothing_is_neither_followed_nor_parsed(tmp_path, monkeypatch):
    parsed, parse = [], parsing.lowered
    monkeypatch.setattr(parsing, "lowered", lambda text, *rest: parsed.append(text) or parse(text, *rest))
    write(tmp_path, {"train.py": f"def chores(n):\n{CHORES * 20}{NO_ZERO_GRAD}    chores(1)\n"})
    assert [f.code for f in lint_here(tmp_path) if f.fails] == ["GL501"]
    assert parsed and not any(CHORES.strip() in text for text in parsed)


def test_a_helper_is_followed_only_within_its_budget(tmp_path, monkeypatch):
    followed, follow = [], calls._follow
    monkeypatch.setattr(
        calls, "_follow", lambda m, f, args: followed.append(f.node.name) or follow(m, f, args)
    )
    helper = f"def doubled(x):\n{CHORES * 20}    return x * 2\n"
    chain = "y = torch.nn.Linear(2, 2)(torch.ones(2)).detach()\n" + "y = doubled(y)\n" * 50
    write(tmp_path, {"train.py": f"import torch\n{helper}{chain}y.sum().backward()\n"})
    lint_here(tmp_path)
    assert 0 < followed.count("doubled") < 10


@pytest.mark.parametrize(("last", "expected"), [("pass", ["GL501"]), ("optimizer.zero_grad()", [])])
def test_a_call_over_budget_may_do_just_what_its_summary_says(last, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "limit_for", lambda *_: None)
    helpers = f"def inner(optimizer):\n    {last}\ndef finish(optimizer):\n    inner(optimizer)\n"
    write(tmp_path, {"train.py": f"{helpers}{NO_ZERO_GRAD}    finish(optimizer)\n"})
    assert [f.code for f in lint_here(tmp_path)] == expected


def test_a_costly_function_takes_no_finding_from_another(tmp_path):
    steps = "    layer.requires_grad_(True)\n" * 200
    costly = f"def thaw(layer):\n{steps}def costly(layer):\n" + "    thaw(layer)\n" * (
        units.SCRIPT_STEPS // 40
    )
    train = "def train(model, optimizer, loader):\n    for x in loader:\n"
    train += "        model(x).sum().backward()\n        optimizer.step()\n"
    write(tmp_path, {"train.py": f"{costly}{train}costly(model)\ntrain(model, optimizer, loader)\n"})
    assert [(f.code, f.fails) for f in lint(tmp_path)] == [("GL501", True)]


def test_a_thaw_that_is_too_deep_to_follow_may_have_happened(tmp_path):
    chain = "".join(f"def level{n}():\n    level{n + 1}()\n" for n in range(40))
    program = f"""import torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
{chain}def level40():
    model.requires_grad_(True)
model.requires_grad_(True)
loss = model(torch.ones(4))
model.requires_grad_(False)
level0()
loss.backward()
optimizer.step()
"""
    write(tmp_path, {"thawed.py": program, "frozen.py": program.replace("\nlevel0()", "")})
    assert [(Path(each.span.filename).name, each.code) for each in lint(tmp_path)] == [("frozen.py", "GL301")]
