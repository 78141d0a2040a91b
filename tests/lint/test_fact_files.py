"""The vocabulary of fact files, and the reading of files that use the former one."""

import ast
import re
from pathlib import Path

import pytest
from lint.samples import codes
from support import write

from gradlint.analysis.libraries import effects, frameworks, semantics, signs  # noqa: F401
from gradlint.core import data, facts, own_facts

FIRST = data.toml(Path(__file__).with_name("first_effects.toml"))
BUILT_IN = [fact for library in facts.built_in() for fact in library.facts]
MEANINGS = {fact.meaning for fact in BUILT_IN}
HEAD = 'format = 1\npackages = ["acme"]\n'
START = """import acme, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.ones(2)
"""
LOSS = "{}.sum().backward()\noptimizer.step()\n"


def fact_file(lines):
    return f'{HEAD}[[fact]]\ncalls = ["acme.f"]\n{lines}\n'


def read(tmp_path, text):
    write(tmp_path, {"acme.toml": text})
    return own_facts.read(tmp_path / "acme.toml").facts[0]


@pytest.mark.parametrize("effect", FIRST)
def test_a_first_effect_is_read_as_the_built_in_facts_that_had_it(effect, tmp_path):
    old = FIRST[effect]
    roles, traits, receives = (old.get(key, "").split() for key in ("roles", "traits", "receives"))
    lines = [f"effect = {effect!r}", f"traits = {traits}", f"receives = {receives}"]
    lines += [f"versions = {old.get('versions', '')!r}", *(f"roles.{role} = [0]" for role in roles)]
    fact = read(tmp_path, fact_file("\n".join(lines)))
    like = next(each for each in BUILT_IN if f"{each.library}/{each.id}" == old["like"])
    assert (fact.effect, fact.kind) == (like.effect, like.kind)
    assert (list(fact.roles), fact.receives) == (roles, receives)
    assert set(traits) <= set(fact.traits) <= {*traits, *like.traits}


@pytest.mark.parametrize(
    ("old", "new", "program", "expected"),
    [
        (
            'effect = "grad-set"\nroles.enabled = [0]',
            'effect = "grad-on"\ntraits = ["immediate"]\nroles.enabled = [0]',
            "acme.f(False)\n" + LOSS.format("model(x)"),
            ["GL202"],
        ),
        ('effect = "to-picture"', 'effect = "sever"', LOSS.format("acme.f(model(x))"), ["GL101"]),
        (
            'effect = "metric-class"',
            'effect = "metric"\nkind = "metric-class"',
            LOSS.format("acme.f()(model(x))"),
            ["GL104"],
        ),
        (
            'effect = "gather-tensors"\nroles.tensor = [0]',
            'effect = "collective"\ntraits = ["gathers-tensors"]\nroles.tensor = [0]',
            LOSS.format("acme.f(model(x))"),
            ["GL105"],
        ),
        (
            'effect = "freeze-all"\nroles.model = [0]',
            'effect = "freeze"\nkind = "freeze-all"\nroles.model = [0]',
            "acme.f(model)\n" + LOSS.format("model(x)"),
            ["GL704"],
        ),
    ],
)
def test_a_former_effect_gives_the_same_findings(old, new, program, expected, tmp_path):
    write(tmp_path, {"t.py": START + program, "old.toml": fact_file(old), "new.toml": fact_file(new)})
    assert codes(tmp_path) == []
    assert codes(tmp_path, "--facts", "old.toml") == codes(tmp_path, "--facts", "new.toml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (fact_file('effect = "parallel"'), "needs a `kind`, one of: fsdp-strategy, data-parallel"),
        (fact_file('effect = "parallel"\nkind = "shards"'), "kind of `parallel`; did you mean `shard`"),
        (fact_file('effect = "metric"\nkind = "shard"'), "`shard` is no known kind of `metric`"),
        (fact_file('effect = "metric"\nkind = 1'), "are strings"),
        (fact_file('effect = "container"\ntraits = "plain"'), "`traits` must be a list"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    with pytest.raises(data.BadFile, match=re.escape(message)):
        read(tmp_path, text)


def test_a_teams_own_helper(tmp_path):
    helper = fact_file('effect = "helper"\nkind = "numeric"').replace('["acme"]', "[]")
    write(tmp_path, {"t.py": START + LOSS.format("acme.f(model(x))"), "acme.toml": helper})
    assert codes(tmp_path, "--facts", "acme.toml") == ["GL101"]


@pytest.mark.parametrize(
    ("files", "imports", "call", "expected"),
    [
        ({}, "import cv2", "cv2.blur", ["GL101"]),
        ({}, "from PIL import Image", "Image.fromarray", ["GL101"]),
        ({"cv2.py": "def blur(x):\n    return x\n"}, "import cv2", "cv2.blur", []),
        ({}, "", "cv2.blur", []),
        ({}, "from numpy import *", "Blur", []),
    ],
)
def test_a_helper_counts_only_if_it_is_imported_from_outside(files, imports, call, expected, tmp_path):
    write(tmp_path, {"t.py": f"{imports}\n{START}" + LOSS.format(f"{call}(model(x))"), **files})
    assert codes(tmp_path) == expected


def test_no_two_effects_share_a_meaning():
    assert len({(fact.effect, fact.kind) for fact in BUILT_IN}) == len(MEANINGS)


def test_the_code_names_only_meanings_that_exist():
    """A lookup of any other word would silently find nothing."""
    lookups = re.compile(r"facts\.(?:words|with_effect|keywords)\(((?:\s*\"[\w-]+\",?)+)")
    named = {*effects.CALLS, *effects.CONSTRUCTORS, *frameworks.HOOKS}
    for path in data.PACKAGE.rglob("*.py"):
        for listed in lookups.findall(path.read_text(encoding="utf-8")):
            named.update(ast.literal_eval(f"[{listed}]"))
    assert named <= MEANINGS
    assert set(signs.BY_MEANING) <= MEANINGS | {fact.effect for fact in BUILT_IN}


def test_the_manual_has_every_effect_and_kind():
    manual = (data.RULES.parent / "docs" / "libraries.md").read_text(encoding="utf-8")
    table = manual.partition("## Effects")[2].partition("## ")[0]
    listed = set()
    for effect, text, roles, kinds in re.findall(r"^\| `([\w-]+)` \|(.*)\|(.*)\|(.*)\|$", table, re.M):
        plain = facts.with_effect(effect)
        assert set(re.findall(r"`([\w-]+)`", roles)) <= {role for fact in plain for role in fact.roles}
        assert ("needs a kind" in roles) == (not plain) and text.strip(), effect
        listed |= {(effect, kind) for kind in re.findall(r"`([\w-]+)`", kinds) + [""] * bool(plain)}
    assert listed == {(fact.effect, fact.kind) for fact in BUILT_IN}
