"""Small faulty programs, and the command run in this process."""

import contextlib
import json
import os
from pathlib import Path

from click.testing import CliRunner

from gradlint.cli.commands import command

SETUP = "import torch\nmodel = torch.nn.Linear(2, 2)\nmodel.requires_grad_(False)\n"
USE = "norms = [p.grad.norm() for p in model.parameters()]\n"
FROZEN = SETUP + USE  # GL401 on row 4, frozen on row 3
UNSETTLED = "for p in model.parameters():\n    p.grad.zero_()\n"  # GL401, only possible
NO_ZERO_GRAD = """\
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(3, 2):
    model(x).sum().backward()
    optimizer.step()
"""  # GL501


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def invoke(folder, *args, **options):
    with inside(folder):
        return CliRunner().invoke(command, list(map(str, args)), catch_exceptions=False, **options)


def report(folder, *args, **options):
    done = invoke(folder, "--output-format=json", *args, **options)
    assert done.exit_code != 2, done.output
    return json.loads(done.stdout)


def found(folder, *args, **options):
    """Each finding as "path:row CODE", or "path:cell:row CODE"."""
    return [
        ":".join(
            str(part)
            for part in (
                Path(os.path.relpath(f["filename"], folder)).as_posix(),
                f["cell"],
                f["location"]["row"],
            )
            if part
        )
        + f" {f['code']}"
        for f in report(folder, *args, **options)
    ]


def codes(folder, *args, **options):
    return sorted(each["code"] for each in report(folder, *args, **options))
