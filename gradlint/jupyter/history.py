"""The notebook as it now stands, worked out from the cells that the kernel has run."""

from __future__ import annotations

import ast
import dis
import linecache
import re
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from traceback import walk_tb
from types import CodeType, FunctionType, TracebackType
from typing import Any

from gradlint.core.data import BadFile
from gradlint.core.finding import KERNEL, Finding
from gradlint.core.observation import Trace
from gradlint.core.survey import Survey
from gradlint.lint import isolated
from gradlint.lint.policy import Policy
from gradlint.lint.request import Request
from gradlint.sources import documents
from gradlint.trace.lines.frames import CellSource, mentions

OWN_LINES = re.compile(r"^[ \t]*%(gradcheck|(re|un)?load_ext[ \t]+gradlint)\b.*", re.MULTILINE)
TRAINING_WORDS = frozenset({"backward", "grad", "zero_grad"})  # torch's names
LIKENESS = 0.5  # the share of its words that an edit leaves
REPLAYED = re.compile(r"<replay of In\[(\d+)\]>")


def has_code(text: str) -> bool:
    return any(line.strip()[:1] not in ("", "#") for line in OWN_LINES.sub("", text).splitlines())


@dataclass
class ExecutedCell:
    number: int
    text: str
    id: str | None
    earlier: tuple[int, ...] = ()  # the numbers of its earlier versions

    @cached_property
    def python(self) -> str:
        return documents.cell(KERNEL, self.number, OWN_LINES.sub("", self.text)).python

    @cached_property
    def code(self) -> CodeType | None:
        """Compiled with its rows as the user sees them; None if it is not valid Python."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                name = f"<replay of In[{self.number}]>"
                # The tracer reads how a line is written.
                linecache.cache[name] = len(self.python), None, self.python.splitlines(True), name
                code: CodeType = compile(self.python, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
                return code
        except (SyntaxError, ValueError):
            return None

    @cached_property
    def names(self) -> tuple[set[str], set[str]]:
        """The variables that it needs from earlier cells, and those that it sets other than by import."""
        if not self.code:
            return set(), set()
        needs: set[str] = set()
        sets: set[str] = set()
        imports: set[str] = set()
        previous = ""
        for each in dis.get_instructions(self.code):
            if each.opname == "STORE_NAME":
                (imports if previous.startswith("IMPORT") else sets).add(each.argval)
            elif each.opname == "LOAD_NAME" and each.argval not in sets | imports:
                needs.add(each.argval)
            previous = each.opname
        return needs, sets

    @cached_property
    def statements(self) -> list[ast.stmt]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(self.python).body if self.code else []

    @cached_property
    def definitions(self) -> dict[str, range]:
        kinds = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
        return {
            node.name: range([*node.decorator_list, node][0].lineno, (node.end_lineno or 0) + 1)
            for node in self.statements
            if isinstance(node, kinds)
        }

    @cached_property
    def trains(self) -> bool:
        return bool(self.code and not TRAINING_WORDS.isdisjoint(self.code.co_names))

    def replaces(self, older: ExecutedCell, is_subject: Callable[[str], bool]) -> bool:
        """Whether it is an edit of the older cell. Not every client sends the ids that settle this.

        Without them, an edit sets the same variables anew. But all training cells do that, so one must
        also be like the older one, and keep its subject: the models, and what drives them.
        """
        if self.id and older.id:
            return self.id == older.id
        (needs, sets), (needed, were_set) = self.names, older.names
        if self.text == older.text:
            return True
        if not sets or sets != were_set or needs & sets:
            return False
        if any(map(is_subject, needs - needed)) and any(map(is_subject, needed - needs)):
            return False
        new, old = (re.findall(r"\w+", each.text) for each in (self, older))
        return not older.trains or SequenceMatcher(None, new, old, autojunk=False).ratio() >= LIKENESS


class CellHistory:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.ids: dict[int, str] = {}  # known for the cells run since the extension was loaded
        self._bodies: dict[str, CellSource] = {}  # what `%%capture` has run, by its file name
        self._running: int | None = self.latest()[0]
        self.failed = self._last_traceback()  # the latest cell that raised; 0 for none
        self.failed_in_training = _passes_through_training(getattr(sys, "last_traceback", None))
        self._verdicts: dict[int, bool] = {}  # whether a cell's latest trace showed a fault
        self._deleted: set[str] = set()  # ids

    @property
    def is_in_a_cell(self) -> bool:
        return self._running is not None

    def before_cell(self, info: Any) -> None:
        number, text = self.latest()
        if info.store_history:
            self._running = self.upcoming()
            if cell_id := getattr(info, "cell_id", None):
                self.ids[self._running] = cell_id
                # JupyterLab says which cells have been deleted since the last request. One may come back.
                request = self.shell.get_parent() if hasattr(self.shell, "get_parent") else {}
                self._deleted |= set(request.get("metadata", {}).get("deletedCells") or ())
                self._deleted.discard(cell_id)
        elif text.lstrip().startswith("%%") and (body := info.raw_cell.strip()) in text:
            python = self.shell.transform_cell(info.raw_cell)
            name = self.shell.compile.get_code_name(info.raw_cell, python, self.shell.execution_count)
            self._bodies[name] = CellSource(number, text, text[: text.rindex(body)].count("\n"))

    def after_cell(self, result: Any) -> None:
        if result and result.error_in_exec is not None and self._running and has_code(result.info.raw_cell):
            self.failed = self._running
            self.failed_in_training = _passes_through_training(result.error_in_exec.__traceback__)
        if not result or result.info.store_history:
            self._running = None

    def note(self, trace: Trace) -> None:
        """The linter may not see what a run has shown, and a later check must not forget it."""
        found = [each.finding for each in trace.observations if each.finding and each.finding.fails]
        if trace.start.cell and trace.has_verdict:
            self._verdicts[trace.start.cell] = bool(found and self.sift(found))

    def was_faulty(self, cell: ExecutedCell) -> bool:
        """When it, or the latest of its earlier versions, was last traced."""
        traced = [number for number in (*cell.earlier, cell.number) if number in self._verdicts]
        return bool(traced) and self._verdicts[traced[-1]]

    def upcoming(self) -> int:
        """The number that the next cell will get."""
        return len(self.shell.history_manager.input_hist_raw)

    def latest(self) -> tuple[int, str]:
        return self.upcoming() - 1, self.shell.history_manager.input_hist_raw[-1]

    def texts(self) -> dict[int, str]:
        return {number: text for _, number, text in self.shell.history_manager.get_range(raw=True)}

    def cell(self, number: int) -> ExecutedCell | None:
        text = self.texts().get(number)
        return None if text is None else ExecutedCell(number, text, self.ids.get(number))

    def current(self) -> list[ExecutedCell]:
        """Each cell as it last ran. A new version takes the old one's place, if what it needs is above."""
        cells: list[ExecutedCell] = []
        for number, text in self.texts().items():
            cell = ExecutedCell(number, text, self.ids.get(number))
            place = next((n for n, older in enumerate(cells) if cell.id and cell.id == older.id), None)
            if not has_code(text):
                if place is not None and not OWN_LINES.search(text):  # it was commented out
                    del cells[place]
                continue
            if place is None:
                latest_first = reversed(range(len(cells)))
                place = next((n for n in latest_first if cell.replaces(cells[n], self._is_subject)), None)
            if place is not None:
                cell.earlier = (*cells[place].earlier, cells[place].number)
                del cells[place]
            if place is None or any(cell.names[0] & later.names[1] for later in cells[place:]):
                place = len(cells)
            cells.insert(place, cell)
        return [cell for cell in cells if not self._is_gone(cell)]

    def _is_gone(self, cell: ExecutedCell) -> bool:
        """A deleted cell's models and functions live on in the kernel, but its training is over."""
        return cell.id in self._deleted and cell.trains

    def _is_subject(self, name: str) -> bool:
        value = self.shell.user_ns.get(name)
        classes = {kind.__name__ for kind in type(value).__mro__ if kind.__module__.startswith("torch.")}
        is_own_function = type(value) is FunctionType and value.__globals__ is self.shell.user_ns
        return is_own_function or not classes.isdisjoint(("Module", "Optimizer"))

    def lint(self) -> Survey:
        cells = self.current()
        try:
            return isolated.lint(Request(cells=_without_outdated_definitions(cells))) if cells else Survey()
        except isolated.LinterFailed as error:
            print(f"gradcheck: going on without the linter, because {error}")
            return Survey()

    def sift(self, findings: list[Finding]) -> list[Finding]:
        """Less what the project's settings, the cells' comments and the baseline switch off."""
        try:
            return Policy(Request(cells=self.texts())).sift(findings)
        except BadFile as error:
            print(f"gradcheck: showing every finding, because {error}")
            return findings

    def _last_traceback(self) -> int:
        """The cell that failed before the extension was loaded."""
        entry = getattr(sys, "last_traceback", None)
        while entry:
            if found := self.find(entry.tb_frame.f_code.co_filename):
                return found.number
            entry = entry.tb_next
        return 0

    def find(self, filename: str) -> CellSource | None:
        """The cell that code with this file name came from."""
        if filename in self._bodies:
            return self._bodies[filename]
        if filename in ("<timed exec>", "<timed eval>"):  # all that `%%time` compiles has these names
            timed = [CellSource(number, text, 1) for number, text in self.texts().items() if "%%time" in text]
            return timed[-1] if timed else None
        replayed = REPLAYED.fullmatch(filename)
        named = self.shell.compile.format_code_name(filename)
        found = replayed or (named and re.fullmatch(r"In\[(\d+)\]", named[1]))
        if not found or (text := self.texts().get(int(found[1]))) is None:
            return None
        return CellSource(int(found[1]), text, 0 if replayed else documents.leading_blank_rows(text))


def _passes_through_training(traceback: TracebackType | None) -> bool:
    """Whether the error came up in code that handles gradients, the user's or a trainer's."""
    return any(mentions(frame, TRAINING_WORDS) for frame, _ in walk_tb(traceback))


def _without_outdated_definitions(cells: list[ExecutedCell]) -> dict[int, str]:
    """Each cell's text, blank where it defines a function or class that a later cell defines again."""
    latest = {name: cell for cell in sorted(cells, key=lambda cell: cell.number) for name in cell.definitions}
    texts = {}
    for cell in cells:
        gone = {row for name, rows in cell.definitions.items() if latest[name] is not cell for row in rows}
        lines = enumerate(cell.text.split("\n"), 1)
        texts[cell.number] = "\n".join("" if row in gone else line for row, line in lines)
    return texts
