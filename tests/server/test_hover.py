"""A hover tells what happened to a value, whatever it is called."""

import re

import pytest
from lint.samples import FROZEN
from markdown_it import MarkdownIt
from support import write

from gradlint.core.catalog import rules
from gradlint.server import hover

pytestmark = pytest.mark.xdist_group("server")
NET = """\
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(2, 2)
        self.head = torch.nn.Linear(2, 1)
    def forward(self, x):
        hidden = self.encoder(x)
        return self.head(hidden)
"""
TRAIN = """\
import torch
from net import Net
model, teacher = Net(), torch.nn.Linear(2, 1)
for p in model.encoder.parameters():
    p.requires_grad = False
teacher.eval()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(3, 2):
    with torch.no_grad():
        target = teacher(x)
    detached = model(x)
    loss = detached.detach() * 2
    total = ("🙂", (detached - target).sum())[1]
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
model.encoder.requires_grad_(True)
frozen_model = 3
print(model.encoder, frozen_model, "total")  # total
def unused(a, flag, lm):
    if flag:
        a = a.detach()
    tokens = lm.generate(input_ids=a, max_new_tokens=3)
    return a * 2
"""
IN_OPTIMIZER, THAWED = "in the optimizer made at line 7", "later unfrozen at line 17"
FROM_ENCODER = "computed with `encoder`, frozen at line 5"
OFF = "cut, with gradients switched off at line 9"


def remarks(text):
    """Without the quoted code."""
    return re.findall(r"^- (.*?)(?:: `.*)?$", text or "", re.MULTILINE)


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ("loss =", ["cut at line 12"]),
        ("detached.detach", ["attached to `head`", FROM_ENCODER, "back-propagated at line 15"]),
        ("- |target", [OFF]),
        (
            "total.back",
            [f"a part of it is {OFF}", "attached to `head`", FROM_ENCODER, "back-propagated at line 15"],
        ),
        ("teacher(x)", ["put in eval mode at line 6", "in no optimizer"]),
        ("model.|encoder.parameters", ["later frozen at line 5", THAWED, IN_OPTIMIZER]),
        ("model.|encoder, ", ["unfrozen at line 17", IN_OPTIMIZER]),
        (
            "model(x)",
            ["its part `encoder` is frozen at line 5", f"its part `encoder` is {THAWED}", IN_OPTIMIZER],
        ),
        ("optimizer.step", ["holds parameters of `model`", "stepped at line 16"]),
        ("return |a * 2", ["sometimes cut at line 22"]),
        ("tokens =", ["cut by generation at line 23"]),
        *((at, []) for at in ("frozen_model,", '"|total"', "# |total", "import", "flag:", "teacher(|x)")),
    ],
)
def test_what_is_known(at, expected, editor, tmp_path):
    write(tmp_path, {"net.py": NET})
    assert remarks(editor.hover(editor.open(tmp_path / "train.py", TRAIN), at)) == expected


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ("print(|model", ["a part of it is frozen at line 4", "partly in the optimizer made at line 5"]),
        (", |first", ["frozen at line 4"]),
        ("model, first, |second", ["in the optimizer made at line 5"]),
        (", |late", []),
    ],
)
def test_an_optimizer_holds_only_what_it_was_given(at, expected, editor, tmp_path):
    text = """\
from torch import nn, optim
first, second = nn.Linear(2, 2), nn.Linear(2, 2)
model = nn.Sequential(first, second, nn.Linear(2, 2))
model[0].requires_grad_(False), model[2].requires_grad_(False)
optimizer = optim.SGD(p for p in model.parameters() if p.requires_grad)
model.head = late = nn.Linear(2, 2)
print(model, first, second, late)
"""
    found = remarks(editor.hover(editor.open(tmp_path / "a.py", text), at))
    assert [each for each in found if not each.startswith("its part `first`")] == expected


def test_what_a_caller_in_another_file_has_done(editor, tmp_path):
    write(tmp_path, {"train.py": TRAIN})
    uri = editor.open(tmp_path / "net.py", NET)
    assert remarks(editor.hover(uri, "encoder(x)"))[0] == "frozen at line 5 of `train.py`"
    assert remarks(editor.hover(uri, "encoder ="))[0] == "later frozen at line 5 of `train.py`"
    assert remarks(editor.hover(uri, "head(|hidden")) == [f"{FROM_ENCODER} of `train.py`"]
    assert remarks(editor.hover(uri, "head(hidden")) == [f"{IN_OPTIMIZER} of `train.py`"]


def test_a_rules_page(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", FROZEN + "x = 1  # noqa: GL501\n")
    assert editor.hover(uri, "p.|grad").endswith(hover.of_rule(rules()["GL401"]))
    assert editor.hover(uri, "GL501") == hover.of_rule(rules()["GL501"])
    assert editor.hover(uri, "norms") is None


def test_every_page_keeps_its_words():
    for rule in rules().values():
        tokens = MarkdownIt().parse(hover.of_rule(rule))
        shown = "".join(part.content for token in tokens for part in token.children or [token])
        for text in (rule.summary, rule.explanation, rule.deliberate, *rule.flagged[:1], *rule.accepted[:1]):
            assert re.sub(r"[\s`-]", "", text) in re.sub(r"[\s`-]", "", shown), rule.code


def test_the_users_text_stays_text(editor, tmp_path):
    line = "b = a.detach()  # ``<b>[x](y)*z*`"
    uri = editor.open(tmp_path / "a.py", f"def f(a):\n    {line}\n")
    shown = MarkdownIt().render(editor.hover(uri, "b ="))
    assert "<code>b = a.detach()  # ``&lt;b&gt;[x](y)*z*`</code>" in shown
