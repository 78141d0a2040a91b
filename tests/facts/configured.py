"""What the linter takes a program's settings to be, beside what they are when it really runs."""

import runpy
import shlex
import sys
from contextlib import ExitStack
from unittest.mock import patch

from support import lint_here, write

from gradlint.analysis.domain import configured
from gradlint.analysis.domain.values import Const
from gradlint.analysis.libraries import dispatch

OPEN = "open"
TRAINS = "\nimport torch\ntorch.ones(1, requires_grad=True).backward()\n"  # so that it is worth following
PROBE = "seen = []\ndef show(*values): seen.extend(values)"
DATACLASS = """import probe
from dataclasses import dataclass, field
from typing import List, Literal, Optional
@dataclass
class Base:
    model_name: str
    rank: int | None = None
@dataclass
class Options(Base):
    tied: bool = True
    frozen: Optional[bool] = field(default=False, metadata={"help": "whether it is"})
    amp: Optional[bool] = None
    targets: Optional[List[str]] = field(default_factory=lambda: ["q", "v"])
    mode: Literal["full", "lora"] = "full"
"""


def plain(value):
    found = configured.known(value)
    if not (found and found.is_sure):
        return OPEN
    return found.value.value if isinstance(found.value, Const) else [*map(plain, found.value.items.values)]


def linted(folder, program, arguments):
    """The values that the program passes to `probe.show` under its launch."""
    write(folder, {"train.py": program, "run.sh": f"python train.py {arguments}"})
    with (folder / "train.py").open("a") as file:
        file.write(TRAINS)
    seen, call = [], dispatch.call

    def watching(m, name, args):
        if name == "probe.show" and m.commands:
            seen.extend(map(plain, args.positional))
        return call(m, name, args)

    with patch.object(dispatch, "call", watching):
        assert not lint_here(folder)
    return seen


def really(folder, arguments, monkeypatch):
    write(folder, {"elsewhere/probe.py": PROBE})
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.syspath_prepend(folder / "elsewhere")
    monkeypatch.setattr(sys, "argv", ["train.py", *shlex.split(arguments)])
    with ExitStack() as stack:
        for name in ("probe", "parts"):
            stack.callback(sys.modules.pop, name, None)
        runpy.run_path(str(folder / "train.py"), run_name="__main__")
        return sys.modules["probe"].seen


def check(folder, monkeypatch, program, arguments="", files=None, left_open=0):
    """Every value that the linter is sure of is the real one, and so many are left open."""
    write(folder, files or {})
    assumed, real = linted(folder, program, arguments), really(folder, arguments, monkeypatch)
    assert assumed.count(OPEN) == left_open, assumed
    assert assumed and assumed == [
        OPEN if one == OPEN else each for one, each in zip(assumed, real, strict=True)
    ]
