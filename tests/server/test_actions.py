"""Each code action, made as an editor makes it, ends its finding."""

import ast

import pytest
from lint.samples import FROZEN, NO_ZERO_GRAD, SETUP, invoke
from support import write

pytestmark = pytest.mark.xdist_group("server")
CLIP = SETUP + "'🙂'\nfor p in model.parameters():\n\tp.grad.clamp_(-1, 1)  # 🙂\n"
LAYERS = """\
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.name, self.layers = "🙂", None
        self.größe = [nn.Linear(2, 2) for _ in "🙂🙂"]
    def forward(self, x):
        for layer in self.größe:
            x = layer(x)
        return x
"""
IGNORE = "{}: ignore for this statement"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("text", "at", "is_safe"), [(CLIP, "clamp_", True), (LAYERS, "größe = ", False)])
def test_a_fix_is_the_one_of_the_command_line(text, at, is_safe, newline, editor, tmp_path):
    (path := tmp_path / "a.py").write_bytes(text.replace("\n", newline).encode())
    uri = editor.open(path)
    fix, _ = editor.actions(uri, at, only=["quickfix"]).values()
    assert [*fix.diagnostics] == editor.diagnostics(uri)
    assert fix.is_preferred == is_safe != fix.title.endswith("(may change gradients)")
    editor.apply(fix)
    assert editor.codes(uri) == []
    invoke(tmp_path, "--fix", "--unsafe-fixes")
    assert editor.texts[uri] == path.read_bytes().decode() != text.replace("\n", newline)


def test_all_safe_fixes_at_once(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", CLIP + CLIP + LAYERS)
    assert editor.actions(uri, "import torch", only=["quickfix"]) == {}
    (action,) = editor.actions(uri, "import torch", only=["source.fixAll"]).values()
    editor.apply(action)
    assert editor.codes(uri) == ["GL304"]


@pytest.mark.parametrize(
    "statement",
    [
        "print(1,\n      [p.grad.norm() for p in model.parameters()])",
        "x = 1 + \\\n    sum(p.grad.norm() for p in model.parameters()) + \\\n    2",
        "print('''\n''', [p.grad.norm() for p in model.parameters()], '''\n''')",
        "if model:\n\t# gradlint: ignore[GL101]\n\tx = [p.grad.norm() for p in model.parameters()]  # why",
    ],
)
def test_a_suppression(statement, editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", before := f"{SETUP}{statement}\n{NO_ZERO_GRAD}")
    editor.apply(editor.actions(uri, "p.grad")[IGNORE.format("GL401")])
    assert editor.codes(uri) == ["GL501"]
    assert ast.dump(ast.parse(editor.texts[uri])) == ast.dump(ast.parse(before))


def test_in_a_cell(editor, tmp_path):
    _, first, second = editor.open_notebook(
        tmp_path / "a.ipynb", "md:", "%%time\n" + CLIP, "!ls (\n" + FROZEN
    )
    editor.apply(next(iter(editor.actions(first, "clamp_").values())))
    editor.apply(editor.actions(second, "p.grad")[IGNORE.format("GL401")])
    assert "if p.grad is None:" in editor.texts[first]
    assert editor.texts[second].startswith(f"!ls (\n{SETUP}# gradlint: ignore[GL401]\n")
    assert editor.codes(first) == editor.codes(second) == []


def test_no_other_file_is_changed(editor, tmp_path):
    clip = "def clip(model):\n    for p in model.parameters():\n        p.grad.clamp_(-1, 1)\n"
    write(tmp_path, {"tools.py": clip, "a.py": f"from tools import clip\n{SETUP}clip(model)\n"})
    uri = editor.open(tmp_path / "a.py")
    (action,) = editor.actions(uri, "requires_grad_").values()
    assert action.title == IGNORE.format("GL401")
    editor.apply(action)
    assert editor.codes(uri) == []


def test_a_syntax_error_has_none(editor, tmp_path):
    uri = editor.open(tmp_path / "a.py", "x = (")
    assert editor.codes(uri) == ["GL002"]
    assert editor.actions(uri, "x") == {}
