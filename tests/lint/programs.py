"""Reads the programs of cases/*.txt. `# GL201 error` marks a finding's line; all others must be clean."""

import re
from pathlib import Path

MARK = re.compile(r"# (GL\d{3} \w+)")
PRELUDE = (
    "import torch, deepspeed, transformers, torch.nn.functional as F; from torch import nn; "
    "from transformers import AutoModelForCausalLM, Trainer, TrainingArguments; "
    "from peft import LoraConfig, get_peft_model; from accelerate import Accelerator\n"
)


def read_cases(folder=Path(__file__).parent, with_misses=False):
    """A `[case name]` starts with train.py, and `[file name]` starts another. `...imports` is PRELUDE."""
    for path in sorted((folder / "cases").glob("*.txt")):
        if path.stem == "misses" and not with_misses:
            continue
        parts = re.split(r"^\[case (.+)\]\n", path.read_text().replace("...imports\n", PRELUDE), flags=re.M)
        for name, text in zip(parts[1::2], parts[2::2], strict=True):
            pieces = ["train.py", *re.split(r"^\[file (.+)\]\n", text, flags=re.M)]
            yield f"{path.stem}: {name}", dict(zip(pieces[::2], pieces[1::2], strict=True))


def marks(files):
    return sorted(
        (name, row, mark[1])
        for name, text in files.items()
        for row, line in enumerate(text.split("\n"), 1)
        if (mark := MARK.search(line))
    )
