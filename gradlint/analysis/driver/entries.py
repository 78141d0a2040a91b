"""What to run: each file's top level, then framework hooks, then the functions that nothing has called."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path as File
from typing import NamedTuple

from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.marks import Returned
from gradlint.analysis.domain.state import Changes
from gradlint.analysis.domain.structure import carried
from gradlint.analysis.domain.values import Class, Const, Func, Namespace, Obj, Source
from gradlint.analysis.libraries import frameworks, generation, hooks, tensors
from gradlint.analysis.libraries.semantics import LibrarySemantics
from gradlint.analysis.python import calls
from gradlint.analysis.python.interpreter import Interpreter
from gradlint.analysis.python.machine import Arguments, Frame, Machine, Program
from gradlint.core import facts
from gradlint.core.events import Certainty, Step
from gradlint.core.survey import Progress
from gradlint.sources.launch import Zero
from gradlint.syntax import tree

COSTLY_INSTANCE = 60  # steps
MOST_INSTANCES = 100
MOST_BODIES = 6_000


class Instance(NamedTuple):
    holder: Obj
    world: Obj
    history: History
    changes: Changes


@dataclass
class Explorer:
    program: Program
    progress: Progress
    enters_imports: bool  # whether the functions of files that are only imported are entries too
    failures: dict[File, Exception] = field(default_factory=dict)
    unfinished: list[File] = field(default_factory=list)  # top levels that ran out of steps
    _instances: dict[Class, Instance] = field(default_factory=dict)

    def explore(self, files: list[File]) -> None:
        plain = Interpreter(self.program, LibrarySemantics())
        machines: dict[tuple[Zero | None, bool], Machine] = {}
        for number, file in enumerate(files):
            self.progress("following files", number, len(files))
            launches = self.program.launches.of_script(file)
            kinds = {zero and (zero.stage, zero.init, zero.via): zero for zero in reversed(launches)}
            for zero in kinds.values():
                launch = zero, len(kinds) == 1
                machine = (
                    machines.setdefault(launch, Interpreter(self.program, LibrarySemantics(), *launch))
                    if zero
                    else plain
                )
                self._attempt(machine, file, partial(self._top_level, machine, file))
        called = set(self.program.called)
        for machine in (*reversed(machines.values()), plain):
            self._uncalled(machine, {*files}, set(called) if machine.launch else self.program.called)

    def _attempt(self, m: Machine, file: File, entry: Callable[[], None]) -> None:
        """Run one entry and forget what it did. A fault of the interpreter's costs only this entry."""
        m.begin(file)
        start = m.state.checkpoint()
        try:
            entry()
        except Exception as error:
            self.failures.setdefault(file, error)
        m.state.undo(start)
        if len(self.program.unpacked) > MOST_BODIES:
            while self.program.unpacked:
                self.program.unpacked.pop().drop_body()

    def _top_level(self, m: Machine, file: File) -> None:
        source = self.program.load(file)
        m.is_in_a_script = file.name != "__init__.py"
        module = Namespace(file, source.body, source.words)
        module.scope.cells["__name__"] = Const("__main__")
        with m.entering(Frame(module.scope, m.state.checkpoint())) as frame:
            for m.cell, block in source.cells:  # a cell that raises does not stop the next
                m.run(block)
        m.state.keep(module.scope.cells, frame.start)
        if m.exhausted:
            self.unfinished.append(file)
        m.history.is_script = True
        m.history.modules = m.modules | {file: module}
        self._review(m)

    def _review(self, m: Machine) -> None:
        self.program.events += [(fault, None) for fault in self.program.review(m.history)]

    def _uncalled(self, m: Machine, files: set[File], done: set[tree.FunctionDef]) -> None:
        """Callers go first, so that a function is judged alone only if nothing leads to it."""
        while pending := [
            function
            for node, function in m.functions.items()
            if node not in done and (self.enters_imports or function.scope.module.file in files)
        ]:
            mentions = Counter(word for each in pending for word in each.node.words if word != each.node.name)
            ready = [each for each in pending if not mentions[each.node.name] or _is_hook(each)] or pending
            groups: dict[Class | Func, list[Func]] = {}
            for function in sorted(ready, key=lambda each: not _is_hook(each)):
                groups.setdefault(function.owner or function, []).append(function)
            before = set(self.program.called)
            for number, group in enumerate(groups.values(), len(m.functions) - len(pending)):
                self.progress("following functions", number, len(m.functions))
                self._attempt(m, group[0].scope.module.file, partial(self._alone, m, group))
            done |= {function.node for function in ready} | (self.program.called - before)

    def _alone(self, m: Machine, functions: list[Func]) -> None:
        """Run a function, or some methods of one class, on unknown arguments."""
        first = functions[0]
        with m.entering(Frame(first.scope, m.state.checkpoint())):
            holder = self._instance(m, first.owner, first) if first.owner else None
            for function in functions:
                if m.launch or function.node not in self.program.called:
                    start, marks, m.steps = m.state.checkpoint(), len(m.history), 0
                    _run(m, function, holder)
                    self._review(m)
                    m.state.undo(start)
                    m.history.rewind(marks)

    def _instance(self, m: Machine, cls: Class, method: Func) -> Obj:
        """A class's methods become entries in several rounds, so a costly instance is kept for the next."""
        start = m.state.checkpoint()
        if kept := self._instances.get(cls):
            m.world, m.history = kept.world, kept.history
            m.state.merge(start, [kept.changes])
            return kept.holder
        holder = calls.construct(m, cls, _unknown(method))
        holder.source = Source.GIVEN
        m.ambient = replace(m.ambient, in_forward=holder.is_module)
        if m.steps > COSTLY_INSTANCE and len(self._instances) < MOST_INSTANCES:
            self._instances[cls] = Instance(holder, m.world, m.history, m.state.changes(start))
        return holder


def _is_hook(function: Func) -> bool:
    return function.owner is not None and function.node.name in facts.words(*frameworks.HOOKS)


def _unknown(function: Func) -> Arguments:
    return Arguments(function.node, spread=Obj())


def _run(m: Machine, function: Func, holder: Obj | None) -> None:
    node = function.node
    m.history.begin_repeated_call()
    if holder and frameworks.hook(holder, node.name):
        frameworks.start_engine(m, holder, node)
        frameworks.run_hook(m, holder, node.name, node)
        return
    if holder and node.name == "backward":
        hooks.try_backward(m, function, holder)
    receiver = {"staticmethod": None, "classmethod": function.owner}.get(function.kind, holder)
    result = m.call(replace(function, receiver=receiver), _unknown(function))
    # What a function returns is taken for a loss if a loss function made it, or a hook's name says so.
    loss = frameworks.loss_in(m, result, node)
    is_named_hook = node.name in facts.words("compute-loss", "loss-hook")
    is_loss = is_named_hook or any(tensor.is_loss for tensor in carried([loss]))
    if not m.last_return:
        return
    says = f"returned from `{node.name}` as a loss"
    if is_loss:
        generation.report(m, tensors.of(m, loss, node), Step(m.last_return, says), Certainty.UNSETTLED)
    is_hook = is_named_hook or (node.name == "forward" and bool(holder and holder.is_module))
    for each in tensors.nodes_in(m, [loss if is_loss else result], node):
        m.record(Returned(m.last_return, m.path, each, says, is_loss=is_loss, is_hook=is_hook))
