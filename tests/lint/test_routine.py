"""Code that is called from everywhere is not followed each time, unless a finding may rest on it."""

import pytest
from gradlint.flow import calls, routine
from support import lint, write

CALLERS = 4 * routine.PROOF_ENTRIES
CHORES = "    print('nothing to do with gradients')\n" * (routine.PROOF_STEPS // routine.PROOF_ENTRIES)
CALLER = """
def train{n}(x):
    net = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    {last}
"""


def project(helper, last):
    callers = "".join(CALLER.format(n=n, last=last) for n in range(CALLERS))
    return {"train.py": f"import torch\ndef helper(given):\n{CHORES}    {helper}\n{callers}"}


def times_followed(folder, monkeypatch):
    followed, follow = [], calls._follow
    monkeypatch.setattr(calls, "_follow", lambda m, f, args: followed.append(f) or follow(m, f, args))
    findings = lint(folder)
    return sum(each.node.name == "helper" for each in followed), findings


def test_the_callers_of_a_routine_helper_are_still_checked(tmp_path, monkeypatch):
    write(tmp_path, project("return given * 2", "net(helper(x)).detach().sum().backward()"))
    count, findings = times_followed(tmp_path, monkeypatch)
    assert count < CALLERS / 2
    assert [finding.code for finding in findings] == ["GL101"] * CALLERS


@pytest.mark.parametrize(
    ("helper", "last"),
    [
        ("return given.detach()", "helper(net(x)).sum().backward()"),
        ("given.backward()", "helper(net(x).sum())"),
        ("given.requires_grad_(False)", "helper(net)"),
        ("return torch.no_grad()", "helper(x)"),
        ("print(given)", "helper(net.weight)"),
        ("return given()", "helper(lambda: x)"),
    ],
)
def test_what_bears_on_gradients_is_always_followed(helper, last, tmp_path, monkeypatch):
    write(tmp_path, project(helper, last))
    assert times_followed(tmp_path, monkeypatch)[0] == CALLERS


def test_a_script_follows_everything(tmp_path, monkeypatch):
    scripts = {f"train{n}.py": "from chores import helper\nhelper(1)" for n in range(CALLERS)}
    write(tmp_path, {"chores.py": f"def helper(given):\n{CHORES}", **scripts})
    assert times_followed(tmp_path, monkeypatch)[0] == CALLERS
