"""Reads cases/*.txt, and fixes a folder as the command does.

`[case GL401 safe: name]` starts a program, whose rows with `-` give way to those with `+`. `none` in place of
the safety marks a near miss. After `[symptom WORDS]` come checks that run in the program's globals: the
broken program or its checks fail with these words, and the fixed one passes. `...name` is one of PRELUDES.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import lint

from gradlint.fixes.rewrite import rewrites

ROUNDS = 10
PRELUDES = {
    "torch": "import torch\nfrom torch import nn",
    "frozen": """import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
model[0].requires_grad_(False)
model(torch.randn(8, 4)).mean().backward()""",
    "layers": """import torch
from torch import nn
body, head = nn.Linear(4, 4), nn.Linear(4, 1)
model = nn.Sequential(body, nn.Tanh(), head)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(8, 4)""",
    "dropout": """import torch
from torch import nn
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.randn(8, 4)""",
    "classes": """import torch
import torch.nn.functional as F
model, x, y = torch.nn.Linear(4, 3), torch.randn(8, 4), torch.zeros(8).long()""",
    "players": """import torch
generator, critic = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)
for_generator, for_critic = (torch.optim.SGD(generator.parameters()), torch.optim.SGD(critic.parameters()))
first = critic.bias.detach().clone()""",
    "adapter": """import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
get_peft_model(nn.Sequential(nn.Linear(4, 1)), LoraConfig(target_modules=["0"])).save_pretrained("adapter")
base = nn.Sequential(nn.Linear(4, 1))""",
    "train": """optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(8, 4)).square().mean().backward()
optimizer.step()""",
    "sharded": """import deepspeed
import torch
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
with deepspeed.zero.Init(config_dict_or_path=config):
    table, head = torch.nn.Embedding(50, 8), torch.nn.Linear(8, 2)""",
}


@dataclass
class Case:
    code: str
    safety: str
    name: str
    broken: str
    fixed: str
    symptom: str
    checks: str


def cases():
    for path in sorted((Path(__file__).parent / "cases").glob("*.txt")):
        text = re.sub(r"^\.\.\.(\w+)$", lambda found: PRELUDES[found[1]], path.read_text(), flags=re.M)
        for code, safety, name, body in re.findall(
            r"(?ms)^\[case (\w+) (\w+): (.*?)\]\n(.*?)(?=^\[case |\Z)", text
        ):
            program, symptom, checks = [*re.split(r"(?m)^\[symptom (.*)\]\n", body), "", ""][:3]
            broken, fixed = (re.sub(rf"(?m)^\{a}.*\n|^\{b}", "", program) for a, b in ("+-", "-+"))
            yield Case(code, safety, name, broken, fixed, symptom, checks)


def each_case(condition):
    chosen = [pytest.param(case, id=f"{case.code}: {case.name}") for case in cases() if condition(case)]
    return pytest.mark.parametrize("case", chosen)


def fix(folder, unsafe=True):
    """The findings of each round. The last has nothing left to fix."""
    rounds = []
    while len(rounds) < ROUNDS:
        rounds.append(lint(folder))
        if not (found := rewrites(rounds[-1], unsafe, Path.read_bytes)):
            return rounds
        for each in found:
            each.save()
    pytest.fail("the fixes do not converge")
