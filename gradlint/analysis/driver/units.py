"""The units of one file: its top level, and each function by itself, on unknown arguments.

A unit runs only if its summary says that it may back-propagate, or has what some rule needs. Its budget
counts statements and not seconds, so that results repeat.

A long unit gets a larger budget. Within one, all calls of a helper share 60 statements, and those of a
function that runs layers 1,000 (python/following.py). Once four units of a file have used up a training
budget and come to no backward pass, a function there gets such a budget only if one is within two calls.
In a file of tests, which often run one trainer again and again, any four that use it up do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path as File

from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.summary import ANYTHING, ON_TENSORS, SETS_UP, TRAINS, Does, may_train
from gradlint.analysis.domain.values import Class, Const, Func, Namespace, Obj, clock
from gradlint.analysis.driver import lone_functions
from gradlint.analysis.driver.index import NEAR, Index, Unit
from gradlint.analysis.driver.source import SourceFile
from gradlint.analysis.libraries import signs, zero_stage
from gradlint.analysis.python import imports
from gradlint.analysis.python.machine import Frame, Machine
from gradlint.core import facts
from gradlint.syntax import tree

SCRIPT_STEPS = 12_000
TRAINING_STEPS = 3_000  # for a function that trains
HAS_WEIGHTS = Does.WEIGHTS | Does.BUILD | Does.TRAINER
OTHER_STEPS = 150
MOST_FRUITLESS = 4  # units of one file that use up a training budget and come to no backward pass
STEPS_PER_OWN_STATEMENT = 4  # so that a long unit has enough for its own loops


@dataclass
class Judge:
    """Runs the units of a file under one launch, and shows each one's history to `review`."""

    index: Index
    m: Machine
    file: File
    concerns: Callable[[Unit], Does]
    review: Callable[[History, Unit], None]
    failures: list[Exception] = field(default_factory=list)
    followed: set[tree.FunctionDef] = field(default_factory=set)  # by a caller, to their end

    fruitless: int = 0

    def judge(self, as_script: bool) -> None:
        m, source = self.m, self.index.source(self.file)
        if source.is_for_another_framework:
            return
        units = self.index.units(self.file)
        due = [name for name in source.functions if self.concerns(self._in_its_surroundings(units[name]))]
        is_hidden = any(not source.needed_for(name.partition(".")[0]) for name in due)  # behind the guard
        top_level = self._unit("")
        if as_script and (is_hidden or self.concerns(top_level)):
            module = Namespace(self.file, is_script=True)
            self._attempt(partial(self._script, module, source, top_level))
        else:
            module = imports.load(m, self.file)
        for name in dict.fromkeys(name.partition(".")[0] for name in due):
            self._attempt(partial(imports.define, m, module, name))
        done: set[tree.FunctionDef] = set()
        while defined := [
            f for node, f in m.functions.items() if node not in done and f.scope.module is module
        ]:
            done.update(each.node for each in defined)  # running these may define nested ones
            for group in _callers_first([each for each in defined if self.concerns(self._unit_of(each))]):
                self._attempt(partial(self._alone, group))
        for name, methods in self.index.inherited_loops(self.file).items():
            self._attempt(partial(self._inherited, module, name, methods))

    def judge_top_level(self) -> None:
        module = Namespace(self.file, is_script=True)
        self._attempt(partial(self._script, module, self.index.source(self.file), self._unit("")))

    def _unit(self, name: str) -> Unit:
        return self._in_its_surroundings(self.index.units(self.file)[name])

    def _in_its_surroundings(self, unit: Unit) -> Unit:
        return unit._replace(does=unit.does | self._surroundings) if unit.does & HAS_WEIGHTS else unit

    def _unit_of(self, function: Func) -> Unit:
        node = function.node
        if node.later:
            return self._unit(node.later.outline.name)
        own = signs.of_words(node.words) | signs.of_method_name(node.name)
        return Unit(
            key_of(node), own, own | self._surroundings | (ON_TENSORS if function.scope.parent else ~TRAINS)
        )

    @cached_property
    def _surroundings(self) -> Does:
        return (
            Does.DEEPSPEED if self.m.launch or zero_stage.hints_at_zero3(self.m, self.file) else Does.NOTHING
        )

    def _attempt(self, work: Callable[[], None]) -> None:
        """Run it and forget what it did. A fault of the interpreter's costs only this unit."""
        self.m.begin(OTHER_STEPS)
        start = self.m.state.checkpoint()
        try:
            work()
        except Exception as error:
            self.failures.append(error)
        self.m.state.undo(start)

    def _script(self, module: Namespace, source: SourceFile, unit: Unit) -> None:
        m = self.m
        m.begin(SCRIPT_STEPS, self._cares(unit))
        module.scope.cells["__name__"] = Const("__main__")
        m.sets_up = True
        for file in self.index.imports(self.file, m.script):
            imports.run_once(m, imports.load(m, file), self.index.set_up(file))
        m.sets_up, stopped = False, []
        with m.entering(Frame(module.scope, m.state.checkpoint())) as frame:
            for cell, block in source.script():
                m.history.cells.append((next(clock), cell))
                m.limit += STEPS_PER_OWN_STATEMENT * len(block)
                if cell not in stopped and not m.run(block):  # a cell that raises does not stop the next
                    stopped.append(cell)
        m.state.keep(module.scope.cells, frame.start)
        m.history.is_script = m.history.is_closed = True
        self._review(unit)

    def _alone(self, functions: list[Func]) -> None:
        """Run a function, or some methods of one class on one instance."""
        m, holder = self.m, None
        with m.entering(Frame(functions[0].scope, m.state.checkpoint())):
            for function in functions:
                unit = self._unit_of(function)
                if not self._needs_a_run(function.node):
                    continue
                if function.owner and not holder:
                    holder = self._instance(function.owner, function, [*map(self._unit_of, functions)])
                if function.node.name != "__init__":
                    self._run(function, holder, unit)

    def _instance(self, cls: Class, method: Func, units: list[Unit]) -> Obj:
        m, name = self.m, f"{units[0].name.rpartition('.')[0]}.__init__"
        initialiser, concerns = cls.cells.get("__init__"), signs.union(map(self.concerns, units))
        trains = may_train(self.index.summary(self.file, name))
        cares_about = ANYTHING if trains else (concerns & SETS_UP) | Does.BUILD
        self._allow(cares_about, (initialiser if isinstance(initialiser, Func) else method).node)
        if has_a_pass := any(Does.BACKWARD in each.own for each in units):
            m.limit = m.budget = max(m.budget, TRAINING_STEPS)
        holder = lone_functions.instance(m, cls, method.node)
        if has_a_pass:
            lone_functions.set_up(m, holder)
        self._review(Unit(name, Does.NOTHING, Does.NOTHING))
        return holder

    def _needs_a_run(self, function: tree.FunctionDef) -> bool:
        """One that a caller has followed needs none, unless it trains or was not followed to its end.

        A `forward` that builds layers does too: its caller may only have tried it out.
        """
        if function not in self.followed:
            return True
        if not function.later:
            return False
        unit = self._unit(key_of(function))
        builds = function.name == "forward" and Does.BUILD in unit.does
        return builds or bool(self.index.own_summary(self.file, unit.name) & TRAINS)

    def _review(self, unit: Unit) -> None:
        history = self.m.history
        is_idle = not history.passes or self.index.has_tests(self.file)
        self.fruitless += self.m.steps > TRAINING_STEPS and is_idle
        self.review(history, unit)
        self.followed.update(
            function for function, visits in history.visits.items() if not visits.is_cut_short
        )
        history.visits = {}

    def _cares(self, unit: Unit) -> Does:
        concerns = self.concerns(unit) | (Does.NOTHING if unit.name else SETS_UP)
        return concerns | Does.GRAD_MODE if Does.CUT in concerns else concerns

    def _inherited(self, module: Namespace, name: str, methods: list[str]) -> None:
        """The subclass is the caller here, since what it overrides may supply what its base lacks."""
        m = self.m
        imports.define(m, module, name)
        if isinstance(cls := module.scope.cells.get(name), Class):
            found = (
                next((each.cells[n] for each in cls.ancestors if n in each.cells), None) for n in methods
            )
            functions = [each for each in found if isinstance(each, Func) and each.node.name != "__init__"]
            unit = Unit(f"{name}.<inherited>", Does.BACKWARD, ANYTHING)
            with m.entering(Frame(module.scope, m.state.checkpoint())):
                due = [each for group in _callers_first(functions) for each in group]
                holder = self._instance(cls, due[0], [unit]) if due else None
                for function in due:
                    if function.node not in self.followed:
                        self._run(function, holder, unit, has_a_caller=True)

    def _run(self, function: Func, holder: Obj | None, unit: Unit, has_a_caller: bool = False) -> None:
        m = self.m
        start, length = m.state.checkpoint(), len(m.history)
        self._allow(self._cares(unit), function.node)
        lone_functions.run(m, function, holder)
        if not has_a_caller:
            m.history.visits.pop(function.node, None)
        self._review(unit)
        m.state.undo(start)
        m.history.rewind(length)

    def _allow(self, cares_about: Does, function: tree.FunctionDef) -> None:
        m, size = self.m, function.later.outline.size if function.later else 0
        m.steps, m.cares_about = 0, cares_about
        trains = m.is_training and (self.fruitless < MOST_FRUITLESS or self._trains_nearby(function))
        m.limit = m.budget = TRAINING_STEPS + STEPS_PER_OWN_STATEMENT * size if trains else OTHER_STEPS + size

    def _trains_nearby(self, function: tree.FunctionDef) -> bool:
        """In a large library, nearly every function may come to a backward pass in the end."""
        return not function.later or may_train(self.index.near_summary(self.file, key_of(function), NEAR))


def key_of(function: tree.FunctionDef) -> str:
    """Its name within its file."""
    return function.later.outline.name if function.later else f"<nested>.{function.name}"


def _callers_first(functions: list[Func]) -> Iterable[list[Func]]:
    """In groups by class. One that a caller has followed seldom needs a run of its own."""
    mentioned = {word for each in functions for word in each.node.words if word != each.node.name}
    mentioned |= facts.words("compute-loss")  # the framework's `training_step` calls it
    groups: dict[Class | Func, list[Func]] = {}
    for function in sorted(
        functions, key=lambda f: (not lone_functions.is_hook(f), f.node.name in mentioned)
    ):
        groups.setdefault(function.owner or function, []).append(function)
    return groups.values()
