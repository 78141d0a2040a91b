"""A file that is parsed piece by piece gives the tree and the places that it gives whole."""

import sysconfig
from pathlib import Path

import pytest
from lint.samples import found
from support import write

from gradlint.sources.documents import Chunk
from gradlint.syntax import outline, parsing, pieces, tree
from gradlint.syntax.places import Places

ODD = """\
import a; import b
def one(x): return x  # on one row
def é(ü="ß"): y = ü; return (y,
    1)
class C:
\tdef tabs(self):
\t\ttext = '''
def inside(): pass
'''
\t\treturn text
\tclass D:
\t\t@staticmethod
\t\tasync def deep(): yield 1
def broken \\
        (a,  # (
   b: int = 1,
) -> "(":
    return a
def outer():
    @wraps(
        outer)
    def inner(): pass
    return inner
try:
    def first(): return 1
except E:
    def second(): return 2
else:
    def third(): return 3
match x:
    case 1:
        def fourth(): return 4
    case _:
        def fifth(): return 5
"""
NEWER = """\
type Pair[
    T] = tuple[T, T]
class Box[T,
          Ü: int](Base):
    type Key = str
    def get[K](self, key: K, spare=None): return f"{self.items["é"]}"
    def show[K](self, key: K):
        return ("a"
            f"{key
            }" "b")
def last(): return t"{x}", f"{y}"
"""
STANDARD = Path(sysconfig.get_path("stdlib"))


def described(block):
    return [
        (type(node), getattr(node, "name", None), getattr(node, "is_generator", None), node.span())
        for node in tree.descend(block)
        if not isinstance(node, tree.Opaque)  # a docstring at the top is no statement of the outline
    ]


@pytest.mark.parametrize("name", ["odd", "newer", "contextlib.py", "textwrap.py"])
def test_pieces_add_up_to_the_whole(name):
    text = {"odd": ODD, "newer": NEWER}.get(name) or (STANDARD / name).read_text(encoding="utf-8")
    chunk = Chunk(name, None, text, text)
    whole = parsing.lowered(text, Places(chunk, text, [*range(1, len(chunk.rows) + 1)]), [])
    statements = (outline.outline(text) or pieces.outline_by_libcst(chunk)).statements
    assert len(statements) > 1
    assert described(pieces.top_level(chunk, statements)) == described(whole)
    assert described([node for each in statements for node in pieces.top_level(chunk, [each])]) == described(
        whole
    )


def test_an_indent_may_mix_tabs_and_spaces(tmp_path):
    body = "for x in loader:\n\t\t     model(x).sum().backward()\n\t\t     optimizer.step()\n"
    (tmp_path / "a.py").write_text(
        f"class A:\n    def train(self, model, optimizer, loader):\n\t\t    {body}"
    )
    assert found(tmp_path) == ["a.py:5 GL501"]


@pytest.mark.parametrize("tail", ["", "try: pass\nexcept A, B: pass\n"], ids=["blanked", "whole"])
def test_syntax_of_a_newer_python_is_read(tail, tmp_path):
    steps = "def train[T](model: T, optimizer, loader):\n    for x in loader:\n"
    steps += "        model(x).sum().backward()\n        optimizer.step()\n"
    cuts = "type Pair = tuple[int, int]\ndef cut(x):\n    return x.detach()\n"
    script = "import torch, cuts\ncuts.cut(torch.nn.Linear(2, 2)(x)).sum().backward()\n"
    write(tmp_path, {"steps.py": steps + tail, "cuts.py": cuts + tail, "train.py": script})
    assert found(tmp_path) == ["cuts.py:3 GL101", "steps.py:4 GL501"]
