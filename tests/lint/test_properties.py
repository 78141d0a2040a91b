"""Findings depend on what a program does, not on how it is written. All randomness is seeded."""

import ast
import copy
import os
import sysconfig
from pathlib import Path
from random import Random

import pytest
from lint.programs import marks, read_cases
from lint.rewrites import REWRITES, nodes
from support import lint, write

from gradlint.core.catalog import rules

SEED = os.environ.get("GRADLINT_SEED", "0")
ONLY_POSSIBLE = {"GL911", "GL912"}
# These are missed once their calls are spread over helpers, as docs/limits.md says.
WITHIN_ONE_FUNCTION = {
    "hand_steps: a bare weight is updated by hand and never cleared",
    "left_out: a loss with weights is left out, and its forward calls what is not known",
    "library_code: a block of the project's is called twice, and its twin never",
    "library_code: a function makes a new tensor of its terms, and sums that",
    "name_filters: a compiled pattern matches no name",
    "order: a counter picks the batches that call a method which steps, and each is cleared",
    "order: a counter picks the batches that step, and each is clipped",
    "parameters: the loop that makes the groups undoes a freeze",
    "parameters: a spent iterator is one of two values, and goes to an unknown optimizer",
}


def scripts():
    """Each faulty or correct program of one file, with the codes that fail it."""
    for name, files in read_cases():
        if len(files) == 1:
            found = [mark.split() for *_, mark in marks(files)]
            yield name, files["train.py"], {code for code, grade in found if grade in ("error", "warning")}
    for rule in (rule for rule in rules().values() if not rule.code.startswith("GL0")):
        yield from ((f"{rule.code} flagged", text, {rule.code} - ONLY_POSSIBLE) for text in rule.flagged)
        yield from ((f"{rule.code} accepted", text, set()) for text in rule.accepted)


SCRIPTS = list(scripts())


@pytest.mark.slow
@pytest.mark.parametrize("rewrite", REWRITES)
def test_findings_survive(rewrite, tmp_path):
    changed = {}
    for number, (name, text, expected) in enumerate(SCRIPTS):
        write(folder := tmp_path / str(number), rewrite(text, Random(SEED + name)))
        found = {finding.code for finding in lint(folder) if finding.fails}
        if found != expected and not (name in WITHIN_ONE_FUNCTION and found < expected):
            changed[name] = sorted(found ^ expected), folder
    assert not changed, "\n".join(f"{name}: {change}" for name, change in changed.items())


def crashes(folder):
    failures = (f for f in lint(folder) if f.code == "GL002" or "Error(" in f.message)
    return "\n".join(f"{f.span.filename}: {f.message}" for f in failures)


@pytest.mark.slow
def test_scrambled_programs_crash_nothing(tmp_path):
    """Any value may turn up where a loss, a module or an optimizer was."""
    random = Random(SEED)
    trees = [ast.parse(text) for _, text, _ in SCRIPTS]
    for number in range(600):
        tree = copy.deepcopy(random.choice(trees))
        tree.body += copy.deepcopy(random.choice(trees).body)
        pool = nodes(tree, ast.Name, ast.Call, ast.Constant, ast.List, ast.Dict, ast.BinOp, ast.Attribute)
        for node in random.sample(
            places := nodes(tree, ast.Call, ast.Attribute, ast.Assign), len(places) // 6
        ):
            other = ast.parse(ast.unparse(random.choice(pool)), mode="eval").body
            if not isinstance(node, ast.Call):
                node.value = other
            else:
                node.args = random.choice([[], [other], [*node.args, other], [ast.Starred(other)]])
        write(tmp_path, {f"{number}/train.py": ast.unparse(tree)})
    assert crashes(tmp_path) == ""


@pytest.mark.slow
def test_the_standard_library_crashes_nothing(tmp_path):
    modules = [
        path for path in Path(sysconfig.get_path("stdlib")).glob("*.py") if path.stat().st_size < 40_000
    ]
    for number, path in enumerate(Random(SEED).sample(sorted(modules), 30)):
        (tmp_path / f"module{number}.py").write_bytes(path.read_bytes() + b"\nimport torch\n")
    assert crashes(tmp_path) == ""
