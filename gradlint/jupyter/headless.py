"""A notebook file's cells, run in this process as a kernel would run them."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gradlint.sources import documents, notebooks, reading
from gradlint.sources.notebooks import CodeCell
from gradlint.sources.reading import Unreadable
from gradlint.trace.lines.frames import CellSource

IGNORED_MAGICS = frozenset({"gradcheck", "matplotlib", "autosave", "clear"})


class NotebookRunner:
    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        data = reading.read_bytes(self.path)
        reading.check(self.path, data)
        self._saved = notebooks.parse(data)
        if not self._saved.is_python:
            raise Unreadable(f"its kernel's language is {self._saved.language}, not Python")
        self._cells: dict[str, CellSource] = {}

    def find(self, filename: str) -> CellSource | None:
        """The cell that code with this file name came from."""
        return self._cells.get(filename)

    def run(self, show_tolerated: Callable[[BaseException], object]) -> None:
        """Raises what the first failing cell raised, unless its tags expect that."""
        before = os.getcwd()
        os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # `show()` must not wait
        with TemporaryDirectory(prefix="gradlint-ipython-") as profile:
            settings = Config(HistoryManager={"enabled": False})
            shell = _Shell.instance(config=settings, ipython_dir=profile, compiler_class=_Compiler)
            shell.set_custom_exc((Exception,), lambda *_, **__: [])  # the caller shows the traceback
            os.chdir(self.path.parent)
            try:
                for saved in self._saved.cells:
                    self._run_cell(shell, saved, show_tolerated)
            finally:
                os.chdir(before)

    def _run_cell(
        self, shell: Any, saved: CodeCell, show_tolerated: Callable[[BaseException], object]
    ) -> None:
        chunk, tags = documents.cell(str(self.path), saved.number, saved.source), saved.tags
        if "skip-execution" in tags or not chunk.python.strip():
            return
        name = shell.compile.next_name = f"<{self.path.name}, cell {saved.number}>"
        self._cells[name] = CellSource(saved.number, chunk.text, 0, chunk.filename)
        # The linter's text keeps the rows, and drops `%%time`, whose code could not be told from another's.
        magic, *options = chunk.text.lstrip().partition("\n")[0].split() or [""]
        if magic == "%%capture":
            shell.run_cell_magic("capture", " ".join(options), chunk.python)
        else:
            shell.run_cell(chunk.text if magic == "%%timeit" else chunk.python, store_history=True)
        result = shell.last_execution_result
        error = result.error_in_exec if result.error_before_exec is None else result.error_before_exec
        if isinstance(error, Exception) and "raises-exception" in tags:
            show_tolerated(error)
        elif error is not None:
            raise error


class _Compiler(CachingCompiler):
    next_name: str | None = None  # code that a cell runs in its turn keeps IPython's own name

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        name, self.next_name = self.next_name, None
        return name or super().get_code_name(raw_code, transformed_code, number)


class _Shell(InteractiveShell):
    """A shell with no front end, which lets through whatever ends a program."""

    def run_cell(self, *args: Any, **kwargs: Any) -> Any:
        """`%%capture` drops the result, and IPython keeps none for what `showtraceback` raises."""
        self.last_execution_result = super().run_cell(*args, **kwargs)
        return self.last_execution_result

    def transform_cell(self, raw_cell: str) -> str:
        return "\n" * documents.leading_blank_rows(raw_cell) + str(super().transform_cell(raw_cell))

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        is_own = magic_name.endswith("load_ext") and line.split()[:1] == ["gradlint"]
        if is_own or magic_name in IGNORED_MAGICS:
            return None
        return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def system(self, cmd: str) -> None:
        """IPython's own would swallow Ctrl-C."""
        sys.stdout.flush()
        command, program = self.var_expand(cmd, depth=1), os.environ.get("SHELL") or None
        self.user_ns["_exit_code"] = subprocess.call(command, shell=True, executable=program)

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        error = sys.exc_info()[1]
        if error is not None and not isinstance(error, Exception):
            raise error
        super().showtraceback(*args, **kwargs)

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        """There is no event loop to join."""

    def init_virtualenv(self) -> None:
        """The import path stays that of this interpreter."""
