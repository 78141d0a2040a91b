"""`gradlint run`: a program run as Python would run it, under the tracer."""

from __future__ import annotations

import os
import runpy
import signal
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING

import click

from gradlint.cli.output import Output
from gradlint.confirm import judge
from gradlint.core.data import PACKAGE
from gradlint.core.finding import Span
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey
from gradlint.lint import isolated
from gradlint.lint.request import Request
from gradlint.trace import require_torch
from gradlint.trace.startup import Stop, after_torch_is_imported

if TYPE_CHECKING:
    from gradlint.trace.tracer import Tracer

# What `accelerate launch` exports, as the options that it was given.
EXPORTS = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "--zero_stage",
    "ACCELERATE_DEEPSPEED_ZERO3_INIT": "--zero3_init_flag",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "--deepspeed_config_file",
}


class CannotRun(Exception):
    pass


class Terminated(BaseException):
    """SIGTERM, as a scheduler or launcher sends it."""


@dataclass(frozen=True)
class Program:
    name: str
    args: tuple[str, ...]
    is_module: bool

    def source(self) -> Path | None:
        """Its file, found without importing anything. A module that is not below this folder has none."""
        if self.is_module:
            stem = Path(*self.name.split("."))
            return next(filter(Path.is_file, (stem / "__main__.py", Path(f"{stem}.py"))), None)
        if self.name.endswith(".ipynb"):
            raise CannotRun(f"{self.name} is a notebook; open it and use `%gradcheck`")
        if not os.path.isfile(self.name):
            raise CannotRun(f"cannot run {self.name}: no such file")
        return Path(self.name)

    def command(self) -> list[str]:
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() != "true":
            return list(self.args)
        exported = [f"{option}={os.environ[name]}" for name, option in EXPORTS.items() if name in os.environ]
        return ["--use_deepspeed", *exported, *self.args]

    def run(self) -> None:
        sys.argv = [self.name, *self.args]
        sys.path[0] = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name))
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            # `runpy.run_path` cannot keep `sys.argv[0]` as typed while making `__file__` absolute.
            main = sys.modules["__main__"] = ModuleType("__main__")
            main.__file__ = os.path.abspath(self.name)
            exec(compile(Path(self.name).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


def trace(program: Program, lint: bool, steps: int | None, output: Output) -> int:
    require_torch()
    source = program.source()
    rank = int(os.environ.get("RANK") or 0)
    survey = _lint(source, program) if source and lint and not rank else Survey()
    start = Span(os.path.abspath(source or program.name))
    tracers: list[Tracer] = []

    def begin() -> None:
        from gradlint.trace.tracer import Tracer

        tracers.append(Tracer(survey.findings, stop_after=steps, start=start))
        tracers[0].start()

    error: BaseException | None = None
    signal.signal(signal.SIGTERM, _terminate)
    try:
        with after_torch_is_imported(begin):
            program.run()
    except BaseException as raised:
        error = raised
    # When one rank exits, the launcher terminates the others, which have reports to write too.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for tracer in tracers:
        tracer.stop(error)
    failed = _show_ending(error)
    seen = tracers[0].trace if tracers else Trace()
    findings = judge(survey, seen)
    has_faults = any(finding.fails for finding in findings)
    if rank and output.file:
        output = replace(output, file=output.file.with_stem(f"{output.file.stem}.rank{rank}"))
    if not rank or output.file or has_faults:
        output.write(findings, seen)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    return int(failed or has_faults)


def _lint(source: Path, program: Program) -> Survey:
    try:
        return isolated.lint(Request([source], command=program.command()))
    except isolated.LinterFailed as error:
        click.echo(f"gradlint: tracing without the linter, because {error}", err=True)
        return Survey()


def _terminate(number: int, frame: FrameType | None) -> None:
    raise Terminated


def _show_ending(error: BaseException | None) -> bool:
    """Say how the program ended, as Python would, and whether that is a failure."""
    if error is None:
        return False
    if isinstance(error, Stop | Terminated):
        click.echo(f"gradlint: stopped {error if isinstance(error, Stop) else 'by SIGTERM'}", err=True)
        return isinstance(error, Terminated)
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            click.echo(error.code, err=True)
        return bool(error.code)
    entries = []
    entry = error.__traceback__
    while entry:
        frame = entry.tb_frame
        if not (frame.f_code.co_filename.startswith(str(PACKAGE) + os.sep) or frame.f_globals is vars(runpy)):
            entries.append(entry)
        entry = entry.tb_next
    for outer, inner in zip(entries, [*entries[1:], None], strict=False):
        outer.tb_next = inner
    sys.excepthook(type(error), error.with_traceback(entries[0] if entries else None), error.__traceback__)
    return True
