"""A bare `%gradcheck`: choose the cells to replay, replay them, and show the verdicts."""

from __future__ import annotations

import inspect
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

from gradlint.confirm import judge
from gradlint.core.finding import KERNEL, Span
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey
from gradlint.core.text import counted
from gradlint.jupyter.answer import show
from gradlint.jupyter.history import History, RunCell, has_code
from gradlint.trace.startup import Stop

MOST_REPLAYS = 3
OTHER_FORM = "Put `%gradcheck` at the top of the cell, to trace it as it really runs."


class Replays:
    def __init__(self, history: History) -> None:
        self.history = history

    def run(self, chosen: int | None, steps: int) -> None:
        cells = self.history.current()
        survey = self.history.lint()
        shown = replace(survey, findings=self.history.sift(survey.findings))
        drivers = [self._chosen(chosen)] if chosen is not None else self._drivers(shown, cells)
        if not drivers:
            print("gradcheck: linting only, because no cell has trained or failed. `--cell N` replays In[N].")
            show(shown.findings, None)
            return
        names = " and ".join(f"In[{cell.number}]" for cell in drivers)
        print(f"gradcheck: replaying {names} for up to {counted(steps, 'step')}, then rolling back.")
        traces, remarks = [], []
        for cell in drivers:
            trace, said = self._replay_cell(cell, survey, steps)
            traces += [trace] if trace else []
            remarks += said
        trace = Trace.of_all(traces) if traces else None
        show(self.history.sift(judge(survey, trace)) if trace else shown.findings, trace, remarks)

    def _replay_cell(self, cell: RunCell, survey: Survey, steps: int) -> tuple[Trace | None, list[str]]:
        from gradlint.trace.intercept import wrap
        from gradlint.trace.replay import replay
        from gradlint.trace.snapshot import CannotReplay

        name, shell = f"In[{cell.number}]", self.history.shell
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

    def _chosen(self, number: int) -> RunCell:
        cell = self.history.cell(number)
        if cell is None or not has_code(cell.text):
            raise UsageError(f"In[{number}] is not a cell that this kernel has run, or has no code to replay")
        return cell

    def _drivers(self, survey: Survey, cells: list[RunCell]) -> list[RunCell]:
        """The cell that failed, and those that drive the findings; else the last that trained."""
        by_number = {cell.number: cell for cell in cells}
        trained = by_number.keys() & survey.training_cells
        last_trained, failed = max(trained, default=0), self.history.failed
        if failed not in by_number or failed < last_trained:  # it was run again, or the work went on
            failed = 0
        fallback = failed if failed == max(by_number, default=0) else last_trained
        drivers = set()
        for finding in survey.findings:
            on_its_way = trained & {span.cell for span in finding.spans if span.filename == KERNEL}
            driver = survey.driving_cells.get(finding.span) or max(on_its_way, default=0)
            # An adapter is injected in one cell, but only a backward pass shows that it is dead.
            is_telling = driver in (trained if finding.code == "GL701" else by_number)
            drivers.add(driver if is_telling else fallback)
        chosen = ({*drivers, failed} if drivers else {fallback, failed}) - {0}
        first = sorted(chosen, key=lambda number: (number == failed, number))[-MOST_REPLAYS:]
        return [by_number[number] for number in sorted(first)]


def _stop_shell(*_: Any, **__: Any) -> None:
    raise Stop("before a shell command")


def _stop_cell_magic(run: Any, name: str, *args: Any) -> None:
    raise Stop(f"before `%%{name}`")
