"""The values that one name in the source has, in the runs of the analysis that come to it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gradlint import checks
from gradlint.analysis.domain import structure
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Mark, Obj, Value, options
from gradlint.analysis.driver.index import Index, Unit
from gradlint.analysis.driver.units import Judge
from gradlint.analysis.libraries.semantics import LibrarySemantics
from gradlint.analysis.python.interpreter import Interpreter
from gradlint.analysis.python.machine import Arguments
from gradlint.core.finding import Span
from gradlint.lint.tasks import Task
from gradlint.syntax import tree
from gradlint.syntax.places import Places


@dataclass
class Sighting:
    value: Value
    moment: Mark
    history: History


class Watcher(Interpreter):
    """It notes the values of one variable or attribute, at one place."""

    def __init__(self, index: Index, task: Task, word: Span) -> None:
        super().__init__(index, LibrarySemantics(), task.script, task.launches[0], len(task.launches) == 1)
        self.watched, self._word = word.excerpt, word
        self.sightings: list[Sighting] = []

    def saw(self, node: tree.Node, value: Value) -> None:
        word, piece = self._word, node.origin
        assert isinstance(piece, Places)
        if piece.chunk.filename == word.filename and (piece.chunk.appended or word.row in piece.rows):
            span = node.span()
            if (span.cell, span.end_row, span.end_column) == (word.cell, word.row, word.end_column):
                self.sightings.append(Sighting(value, Mark(node, self.path), self.history))

    def read(self, holder: Value, name: str, site: tree.Node, /) -> Value:
        value = super().read(holder, name, site)
        if name == self.watched and isinstance(site, tree.Attribute):
            self.saw(site, value)
        return value

    def assign(self, target: tree.Node, value: Value, /, is_rebinding: bool = False) -> None:
        super().assign(target, value, is_rebinding)
        if isinstance(target, tree.Attribute) and target.name == self.watched:
            self.saw(target, value)

    def method(self, receiver: Value, name: str, args: Arguments, /) -> Value:
        """As in `self.head(x)`, where the layer is called without being read."""
        result = super().method(receiver, name, args)
        if name == self.watched and isinstance(args.site, tree.Call) and args.site.method == name:
            for holder in options(receiver):
                held = isinstance(holder, Obj) and (holder.attrs.get(name) or holder.parts.get(name))
                for module in structure.modules_in(held, depth=0) if held else ():
                    self.saw(args.site.function, module)
        return result


def function_around(word: Span, index: Index) -> str:
    """The name of the outermost one; empty at the top level."""
    pieces = (each for each in index.source(Path(word.filename)).pieces if each.chunk.cell == word.cell)
    functions = (function for piece in pieces for function in piece.statement.functions)
    return next((f.name for f in functions if (f.head or f.start[0]) <= word.row <= f.end[0]), "")


def watch(
    task: Task, index: Index, word: Span, function: str, tell: Callable[[History, Unit, list[Sighting]], None]
) -> None:
    """Run the task's units, and the word's own even if no rule needs it. `tell` gets those that saw it."""
    m = Watcher(index, task, word)

    def concerns(unit: Unit) -> Does:
        is_wanted = unit.name in ("", function) or unit.name.startswith("<nested>")
        return ANYTHING if is_wanted and str(task.file).startswith(word.filename) else checks.concerns(unit)

    def review(history: History, unit: Unit) -> None:
        seen, m.sightings = [each for each in m.sightings if each.history is history], []
        if seen:
            tell(history, unit, seen)

    Judge(index, m, task.file, concerns, review).judge(as_script=True)
