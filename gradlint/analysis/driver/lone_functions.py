"""Calling a function whose caller is out of sight.

Its arguments are unknown, and their kind comes from use and annotations: what has its `parameters()` read is
a module, and what is stepped after a backward pass is an optimizer. A method runs on an instance that its
class's `__init__` has made. So a fault within one function is found whatever the rest of the project does.
"""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.marks import Returned
from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.values import NONE, Class, Const, Func, Obj, RanEarly, Source, Tensor, Value
from gradlint.analysis.libraries import frameworks, generation, hooks, outputs, tensors
from gradlint.analysis.python import calls, generators
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import Certainty, Step
from gradlint.syntax import tree


def is_hook(function: Func) -> bool:
    return function.owner is not None and function.node.name in facts.words(*frameworks.HOOKS)


def instance(m: Machine, cls: Class, site: tree.Node) -> Obj:
    holder = calls.construct(m, cls, Arguments(site, spread=Obj()))
    if isinstance(initialiser := cls.cells.get("__init__"), Func):
        m.history.visits.pop(initialiser.node, None)
    for name, value in list(holder.attrs.items()):
        if isinstance(name, str) and value == NONE:  # another method, or the caller, fills it in
            m.state.set(holder.attrs, name, Obj(parent=holder, label=name))
    m.history.instance = holder
    holder.source = Source.GIVEN
    m.ambient = replace(m.ambient, in_forward=holder.is_module)
    return holder


def run(m: Machine, function: Func, holder: Obj | None) -> None:
    node = function.node
    m.last_return, m.history.is_closed, m.history.function = None, False, node
    m.history.begin_repeated_call()
    if holder and frameworks.hook(holder, node.name):
        frameworks.start_engine(m, holder, node)
        frameworks.run_hook(m, holder, node.name, node)
    else:
        if holder and node.name == "backward":
            hooks.try_backward(m, function, holder)
        receiver = {"staticmethod": None, "classmethod": function.owner}.get(function.kind, holder)
        bound, args = replace(function, receiver=receiver), Arguments(node, spread=Obj())
        if holder and holder.is_module and node.name == "forward":
            result = outputs.call_forward(m, holder, bound, args)
        else:
            result = m.call(bound, args)
        _note_result(m, node, holder, result)
    if node.is_generator and m.history.passes:  # its reader may clear, step or switch between its turns
        early = RanEarly.ANYTHING if generators.depends_on_time(node) else RanEarly.ACTIONS
        m.history.ran_early = max(m.history.ran_early, early)


def _note_result(m: Machine, function: tree.FunctionDef, holder: Obj | None, result: Value) -> None:
    """What a function returns is taken for a loss if a loss function made it, or a hook's name says so."""
    is_plain = not (holder or function.later is None or generators.depends_on_time(function))
    m.history.is_closed = is_plain and all(isinstance(each, (Const, Tensor)) for each in flattened([result]))
    loss = frameworks.loss_in(m, result, function)
    is_named_hook = function.name in facts.words("compute-loss", "loss-hook")
    is_loss = is_named_hook or any(tensor.is_loss for tensor in carried([loss]))
    if not m.last_return:
        return
    says = f"returned from `{function.name}` as a loss"
    if is_loss:
        generation.report(m, tensors.of(m, loss, function), Step(m.last_return, says), Certainty.UNSETTLED)
    is_hook = is_named_hook or (function.name == "forward" and bool(holder and holder.is_module))
    for each in tensors.nodes_in(m, [loss if is_loss else result], function):
        m.record(Returned(m.last_return, m.path, each, says, is_loss=is_loss, is_hook=is_hook))
