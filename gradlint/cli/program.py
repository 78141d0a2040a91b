"""A script, module or notebook, run in this process as Python or a kernel would run it."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from pathlib import Path
from types import FrameType, ModuleType

import click

from gradlint.cli.job import Terminated
from gradlint.core.data import PACKAGE
from gradlint.sources.documents import Unreadable
from gradlint.trace.lines.frames import CellSource, package_of
from gradlint.trace.lines.stacks import drop_our_frames
from gradlint.trace.startup import Stop

# What `accelerate launch` exports, as the options that it was given.
EXPORTS = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "--zero_stage",
    "ACCELERATE_DEEPSPEED_ZERO3_INIT": "--zero3_init_flag",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "--deepspeed_config_file",
}


class CannotRun(Exception):
    pass


class Program:
    def __init__(self, name: str, args: tuple[str, ...], is_module: bool) -> None:
        self.name, self.args, self.is_module = name, args, is_module
        self.source = self._find_source()
        self._real_path, self._notebook = os.path.realpath(name), None
        if not is_module and name.lower().endswith(".ipynb"):
            from gradlint.jupyter.headless import NotebookRunner

            try:
                self._notebook = NotebookRunner(Path(name))
            except Unreadable as error:
                raise CannotRun(f"cannot run {name}: {error}") from error

    def _find_source(self) -> Path | None:
        """Its file, found without importing anything. A module that is not below this folder has none."""
        if self.is_module:
            stem = Path(*self.name.split("."))
            return next(filter(Path.is_file, (stem / "__main__.py", Path(f"{stem}.py"))), None)
        if not os.path.isfile(self.name):
            raise CannotRun(f"cannot run {self.name}: no such file")
        return Path(self.name)

    def find_cell(self, filename: str) -> CellSource | None:
        return self._notebook.find(filename) if self._notebook else None

    def command(self) -> list[str]:
        if os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() != "true":
            return list(self.args)
        exported = [f"{option}={os.environ[name]}" for name, option in EXPORTS.items() if name in os.environ]
        return ["--use_deepspeed", *exported, *self.args]

    def run(self) -> None:
        sys.argv = [self.name, *self.args]
        if self._notebook:
            sys.path[0] = str(self._notebook.path.parent)
            self._notebook.run(self.show_traceback)
        elif self.is_module:
            sys.path[0] = os.getcwd()
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(self.name))
            # `runpy.run_path` cannot keep `sys.argv[0]` as typed while making `__file__` absolute.
            main = sys.modules["__main__"] = ModuleType("__main__")
            main.__file__ = os.path.abspath(self.name)
            exec(compile(Path(self.name).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))

    def show_ending(self, error: BaseException | None) -> bool:
        """Say how it ended, as Python would, and whether that is a failure."""
        if error is None:
            return False
        if isinstance(error, Stop | Terminated):
            click.echo(f"gradlint: stopped {error if isinstance(error, Stop) else 'by SIGTERM'}", err=True)
            return isinstance(error, Terminated)
        if isinstance(error, SystemExit):
            if not isinstance(error.code, int | None):
                click.echo(error.code, err=True)
            return bool(error.code)
        self.show_traceback(error)
        return True

    def is_started_by(self, args: list[str]) -> bool:
        """Whether Python would run it, given these arguments."""
        if self.is_module:
            return args[:2] in (["-m", self.name], ["-m", f"{self.name}.__main__"])
        return bool(args) and os.path.realpath(args[0]) == self._real_path

    def show_traceback(self, error: BaseException) -> None:
        """As Python would, so without the frames that only run the program. This shortens the traceback."""
        drop_our_frames(error)
        entries = []
        entry = error.__traceback__
        while entry:
            if not _is_scaffolding(entry.tb_frame):
                entries.append(entry)
            entry = entry.tb_next
        for outer, inner in zip(entries, [*entries[1:], None], strict=False):
            outer.tb_next = inner
        # Python's own hook reads lines from files only.
        show = traceback.print_exception if self._notebook else sys.excepthook
        show(type(error), error.with_traceback(entries[0] if entries else None), error.__traceback__)


def _is_scaffolding(frame: FrameType) -> bool:
    is_own = frame.f_code.co_filename.startswith(str(PACKAGE) + os.sep)
    return is_own or package_of(frame) in ("runpy", "IPython")
