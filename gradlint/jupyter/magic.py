"""`%gradcheck`: choose what to trace, trace it, and show the verdicts."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from click import unstyle
from IPython.core import magic_arguments
from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_magic, magics_class
from IPython.display import display
from IPython.utils.capture import capture_output

from gradlint.confirm import judge
from gradlint.core.finding import KERNEL, Finding, Span
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey
from gradlint.core.text import counted
from gradlint.jupyter.history import History, RunCell, has_code, without_outdated_definitions
from gradlint.lint import isolated
from gradlint.lint.request import Request
from gradlint.report import html, terminal
from gradlint.trace import TorchMissing, require_torch
from gradlint.trace.startup import Stop

if TYPE_CHECKING:
    from gradlint.trace.tracer import Tracer

REPLAY_STEPS = 3
MOST_REPLAYS = 3
OTHER_FORM = "Put `%gradcheck` at the top of the cell, to trace it as it really runs."


@magics_class
class GradCheck(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.kernel = shell
        self.history = History(shell)
        self._live: tuple[Tracer, Survey] | None = None

    @magic_arguments.magic_arguments()
    @magic_arguments.argument("--cell", type=int, metavar="N", help="replay In[N]")
    @magic_arguments.argument("--steps", type=int, metavar="N", help=f"replay N steps, not {REPLAY_STEPS}")
    @line_magic
    def gradcheck(self, line: str) -> None:
        """Find why a gradient does not reach what you mean to train.

        Alone in a cell, it lints the cells run so far, replays the flagged ones under the tracer, and
        rolls back. Above code, or as %%gradcheck, it traces that cell as it really runs.
        """
        options = magic_arguments.parse_argstring(self.gradcheck, line.partition("#")[0])
        try:
            require_torch()
        except TorchMissing as error:
            raise UsageError(str(error)) from None
        number, text = max(self.history.texts().items(), default=(0, ""))
        if options.steps is not None and options.steps < 1:
            raise UsageError("--steps must be at least 1")
        if not has_code(text.partition("%gradcheck")[2].partition("\n")[2]):
            self._replay(options.cell, options.steps or REPLAY_STEPS)
        elif options.cell or options.steps:
            raise UsageError(
                "--cell and --steps choose a replay, so they need `%gradcheck` alone in its cell"
            )
        elif not self._live:
            self._trace_this_cell(number)

    def after_cell(self, result: Any) -> None:
        if result and result.execution_count and (cell_id := getattr(result.info, "cell_id", None)):
            self.history.ids[result.execution_count] = cell_id
        if self._live:
            (tracer, survey), self._live = self._live, None
            tracer.stop(result.error_in_exec if result else None)
            _show(judge(survey, tracer.trace), tracer.trace)

    def _trace_this_cell(self, number: int) -> None:
        from gradlint.trace.tracer import Tracer

        print("gradcheck: tracing this cell as it runs; nothing is replayed or rolled back.")
        survey = self._lint(self.history.current())
        tracer = Tracer(survey.findings, find_cell=self.history.find, start=Span(KERNEL, number))
        self._live = tracer, survey
        tracer.start()

    def _replay(self, chosen: int | None, steps: int) -> None:
        cells = self.history.current()
        survey = self._lint(cells)
        drivers = [self._chosen(chosen)] if chosen is not None else self._drivers(survey, cells)
        if not drivers:
            print("gradcheck: linting only, because no cell has trained or failed. `--cell N` replays In[N].")
            _show(survey.findings, None)
            return
        names = " and ".join(f"In[{cell.number}]" for cell in drivers)
        print(f"gradcheck: replaying {names} for up to {counted(steps, 'step')}, then rolling back.")
        traces, remarks = [], []
        for cell in drivers:
            trace, said = self._replay_cell(cell, survey, steps)
            traces += [trace] if trace else []
            remarks += said
        trace = Trace.of_all(traces) if traces else None
        _show(judge(survey, trace) if trace else survey.findings, trace, remarks)

    def _replay_cell(self, cell: RunCell, survey: Survey, steps: int) -> tuple[Trace | None, list[str]]:
        from gradlint.trace.intercept import wrap
        from gradlint.trace.replay import replay
        from gradlint.trace.snapshot import CannotReplay

        name, shell = f"In[{cell.number}]", self.kernel
        try:
            if not cell.code or cell.code.co_flags & inspect.CO_COROUTINE:
                raise CannotReplay("it uses top-level `await`" if cell.code else "it is not valid Python")
            with capture_output(), ExitStack() as stack:
                for escape in ("system", "getoutput"):
                    wrap(stack, shell, escape, _stop_shell)
                wrap(stack, shell, "run_cell_magic", _stop_cell_magic)
                start = Span(KERNEL, cell.number)
                done = replay(
                    cell.code,
                    shell.user_ns,
                    shell.user_ns_hidden,
                    survey.findings,
                    steps,
                    self.history.find,
                    start,
                )
        except CannotReplay as cause:
            return None, [f"{name} was not replayed, because {cause}. {OTHER_FORM}"]
        remarks = [f"The replay of {name} {done.ending.rstrip('.')}. It has been rolled back."]
        return done.trace, remarks + [f"Not undone: {what}." for what in done.not_undone]

    def _lint(self, cells: list[RunCell]) -> Survey:
        if not cells:
            return Survey()
        try:
            return isolated.lint(Request(cells=without_outdated_definitions(cells)))
        except isolated.LinterFailed as error:
            print(f"gradcheck: going on without the linter, because {error}")
            return Survey()

    def _chosen(self, number: int) -> RunCell:
        cell = self.history.cell(number)
        if cell is None or not has_code(cell.text):
            raise UsageError(f"In[{number}] is not a cell that this kernel has run, or has no code to replay")
        return cell

    def _drivers(self, survey: Survey, cells: list[RunCell]) -> list[RunCell]:
        """The cells that drive the findings; else the one that just failed; else the last that trained."""
        trained = [cell for cell in cells if cell.number in survey.training_cells]
        failed = self.history.just_failed(cells)
        fallback = failed or max(trained, key=lambda cell: cell.number, default=None)
        by_number = {cell.number: cell for cell in cells}
        drivers = {}
        for finding in survey.findings:
            driver = by_number.get(survey.driving_cells.get(finding.span, 0))
            # An adapter is injected in one cell, but only a backward pass shows that it is dead.
            if driver is None or (finding.code == "GL701" and driver not in trained):
                driver = fallback
            if driver:
                drivers[driver.number] = driver
        return [drivers[number] for number in sorted(drivers)[-MOST_REPLAYS:]] or (
            [fallback] if fallback else []
        )


def _stop_shell(*_: Any, **__: Any) -> None:
    raise Stop("before a shell command")


def _stop_cell_magic(run: Any, name: str, *args: Any) -> None:
    raise Stop(f"before `%%{name}`")


def _show(findings: Sequence[Finding], trace: Trace | None, remarks: Sequence[str] = ()) -> None:
    text = "\n".join([unstyle(terminal.full(findings, trace)), *remarks])
    display({"text/plain": text, "text/html": html.render(findings, trace, remarks)}, raw=True)


def _cell_form_as_line_form(lines: list[str]) -> list[str]:
    """`%%gradcheck` becomes `%gradcheck`, so that the body runs as an ordinary cell, `await` and all."""
    if not lines or lines[0].split()[:1] != ["%%gradcheck"]:
        return lines
    other_magic = [line for line in lines[1:2] if line.startswith("%%")]  # it must stay first
    return [*other_magic, lines[0][1:], *lines[1 + len(other_magic) :]]


def load(shell: Any) -> None:
    magics = GradCheck(shell)
    shell.register_magics(magics)
    shell.events.register("post_run_cell", magics.after_cell)
    shell.input_transformers_cleanup.append(_cell_form_as_line_form)


def unload(shell: Any) -> None:
    magics = shell.magics_manager.registry.pop(GradCheck.__name__)
    del shell.magics_manager.magics["line"]["gradcheck"]
    shell.events.unregister("post_run_cell", magics.after_cell)
    shell.input_transformers_cleanup.remove(_cell_form_as_line_form)
