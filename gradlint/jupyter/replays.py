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
from gradlint.jupyter import outdated
from gradlint.jupyter.answer import show
from gradlint.jupyter.history import CellHistory, ExecutedCell, has_code
from gradlint.report.words import place
from gradlint.trace.startup import Stop

MOST_REPLAYS = 3
READING_MAGICS = ("env", "pwd", "set_env", "who", "whos")  # the environment is restored
# These set up the notebook, and have done so when the cell first ran. They are skipped.
SETUP_MAGICS = ("aimport", "autoreload", "config", "load_ext", "matplotlib", "reload_ext", "tensorboard")
OTHER_FORM = "Put `%gradcheck` at the top of the cell (or `%%gradcheck`), to trace it as it really runs."


class CellReplayer:
    def __init__(self, history: CellHistory) -> None:
        self.history = history

    def run(self, chosen: int | None, steps: int) -> None:
        cells = self.history.current()
        survey = self.history.lint()
        shown = replace(survey, findings=self.history.sift(survey.findings))
        drivers = [self._chosen(chosen)] if chosen is not None else self._drivers(shown, cells)
        if not drivers:
            print("gradcheck: linting only, because no cell has trained. `--cell N` replays In[N].")
            show(shown.findings, None)
            return
        names = " and ".join(f"In[{cell.number}]" for cell in drivers)
        print(f"gradcheck: replaying {names} for up to {counted(steps, 'step')}, then rolling back.")
        traces, remarks = [], []
        for cell in drivers:
            trace, said = self._replay_cell(cell, survey, steps)
            traces.append(trace)
            remarks += said
        trace = Trace.of_all(traces)
        show(self.history.sift(judge(survey, trace)), trace, remarks, outdated.notices(self.history, traces))

    def _replay_cell(self, cell: ExecutedCell, survey: Survey, steps: int) -> tuple[Trace, list[str]]:
        from gradlint.trace.hooks.patches import wrap
        from gradlint.trace.replay.halt import CannotReplay
        from gradlint.trace.replay.run import replay

        name, shell, start = f"In[{cell.number}]", self.history.shell, Span(KERNEL, cell.number)
        try:
            if not cell.code or cell.code.co_flags & inspect.CO_COROUTINE:
                raise CannotReplay("it uses top-level `await`" if cell.code else "it is not valid Python")
            with capture_output(), ExitStack() as stack:
                for escape in ("system", "getoutput"):
                    wrap(stack, shell, escape, _stop_shell)
                wrap(stack, shell, "run_cell_magic", _stop_cell_magic)
                wrap(stack, shell, "run_line_magic", _line_magic)
                done = replay(
                    cell.code,
                    shell.user_ns,
                    [
                        name
                        for name, value in shell.user_ns_hidden.items()
                        if shell.user_ns.get(name) is value
                    ],
                    survey.findings,
                    steps,
                    self.history.find,
                    start,
                )
        except CannotReplay as cause:
            return Trace(start=start), [f"{name} was not replayed, because {cause}. {OTHER_FORM}"]
        self.history.note(done.trace)
        at = f", at {place(done.stopped_at)}" if done.stopped_at else ""
        undone = "It could not be rolled back in full" if done.not_undone else "It has been rolled back"
        remarks = [f"The replay of {name} {done.ending.rstrip('.')}{at}. {undone}."]
        remarks += [f"Not undone: {what}." for what in done.not_undone]
        return done.trace, [*remarks, OTHER_FORM] if done.is_held_back and not done.trace.steps else remarks

    def _chosen(self, number: int) -> ExecutedCell:
        cell = self.history.cell(number)
        if cell is None or not has_code(cell.text):
            raise UsageError(f"In[{number}] is not a cell that this kernel has run, or has no code to replay")
        return cell

    def _drivers(self, survey: Survey, cells: list[ExecutedCell]) -> list[ExecutedCell]:
        """Those that drive the findings, else the last that trained; and those seen to go wrong."""
        by_number = {cell.number: cell for cell in cells}
        trained = by_number.keys() & survey.training_cells
        last_trained, failed = max(trained, default=0), self.history.failed
        is_outdated = failed not in by_number or failed < last_trained  # it was run again, or work went on
        if is_outdated or not (failed in trained or self.history.failed_in_training):
            failed = 0
        fallback = failed if failed == max(by_number, default=0) else last_trained
        drivers = set()
        for finding in survey.findings:
            on_its_way = trained & {span.cell for span in finding.spans if span.filename == KERNEL}
            driver = survey.driving_cells.get(finding.span) or max(on_its_way, default=0)
            # An adapter is injected in one cell, but only a backward pass shows that it is dead.
            is_telling = driver in (trained if finding.code == "GL701" else by_number)
            drivers.add(driver if is_telling else fallback)
        faulty = {cell.number for cell in cells if self.history.was_faulty(cell)}
        chosen = {*(drivers or [fallback]), *faulty, failed} - {0}
        first = sorted(chosen, key=lambda number: (number == failed, number))[-MOST_REPLAYS:]
        return [by_number[number] for number in sorted(first)]


def _stop_shell(*_: Any, **__: Any) -> None:
    raise Stop("before a shell command")


def _line_magic(run: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if name in READING_MAGICS:
        return run(name, *args, **kwargs)
    if name not in SETUP_MAGICS:
        raise Stop(f"before `%{name}`")
    return None


def _stop_cell_magic(run: Any, name: str, *args: Any) -> None:
    raise Stop(f"before `%%{name}`")
