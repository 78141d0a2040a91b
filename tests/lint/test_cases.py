"""Runs the programs of cases/*.txt. `# GL201 error` marks a finding's line; all others must be clean."""

import ast
import re
from pathlib import Path

import pytest
from support import lint, notebook, write

MARK = re.compile(r"# (GL\d{3} \w+)")
PRELUDE = (
    "import torch, deepspeed, transformers, torch.nn.functional as F; from torch import nn; "
    "from transformers import AutoModelForCausalLM, Trainer, TrainingArguments; "
    "from peft import LoraConfig, get_peft_model; from accelerate import Accelerator\n"
)


def read_cases():
    """A `[case name]` starts with train.py, and `[file name]` starts another. `...imports` is PRELUDE."""
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt")):
        parts = re.split(r"^\[case (.+)\]\n", path.read_text().replace("...imports\n", PRELUDE), flags=re.M)
        for name, text in zip(parts[1::2], parts[2::2], strict=True):
            pieces = ["train.py", *re.split(r"^\[file (.+)\]\n", text, flags=re.M)]
            yield pytest.param(dict(zip(pieces[::2], pieces[1::2], strict=True)), id=f"{path.stem}: {name}")


def marks(files):
    return sorted(
        (name, row, mark[1])
        for name, text in files.items()
        for row, line in enumerate(text.split("\n"), 1)
        if (mark := MARK.search(line))
    )


def reported(folder):
    return sorted(
        (Path(f.span.filename).relative_to(folder).as_posix(), f.span.row, f"{f.code} {f.severity.value}")
        for f in lint(folder)
    )


@pytest.mark.parametrize("files", list(read_cases()))
def test_case(files, tmp_path):
    write(tmp_path, files)
    assert reported(tmp_path) == marks(files)


@pytest.mark.parametrize("files", [case for case in read_cases() if len(case.values[0]) == 1])
def test_case_renamed_and_split_into_cells(files, tmp_path):
    module = ast.parse(files["train.py"])
    nodes = list(ast.walk(module))
    variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    fields = {
        ast.unparse(n).split()[0].rstrip(":") for c in nodes if isinstance(c, ast.ClassDef) for n in c.body
    }
    variables -= fields | {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id in variables:
            node.id = f"v{sorted(variables).index(node.id)}"
    write(tmp_path, {"train.ipynb": notebook(*map(ast.unparse, module.body))})
    assert sorted(found for *_, found in reported(tmp_path)) == sorted(mark for *_, mark in marks(files))
