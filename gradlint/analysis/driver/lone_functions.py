"""Calling a function whose caller is out of sight.

Its arguments are unknown, and their kind comes from use and annotations: what has its `parameters()` read is
a module, and what is stepped after a backward pass is an optimizer. A method runs on an instance that its
class's `__init__` has made. So a fault within one function is found whatever the rest of the project does.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from operator import itemgetter

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Returned
from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.summary import Does, may_train
from gradlint.analysis.domain.values import NONE, Class, Const, Func, Obj, RanEarly, Source, Tensor, Value
from gradlint.analysis.libraries import (
    closures,
    frameworks,
    generation,
    hooks,
    kept_leaves,
    kinds,
    outputs,
    tensors,
)
from gradlint.analysis.python import calls, following, generators
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import Certainty, Step
from gradlint.syntax import outline, tree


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
    m.history.set_up.update(node for node, each in m.history.visits.items() if not each.is_cut_short)
    holder.source = Source.GIVEN
    m.ambient = replace(m.ambient, in_forward=holder.is_module)
    return holder


def set_up(m: Machine, holder: Obj) -> None:
    """Run the methods that make the models and optimizers which `__init__` has left to them.

    Each must be the only one that sets its attributes, so that it has run before any that trains.
    """
    methods = [each for each in structure.functions_of(holder) if each.node.later and not each.kind]
    setters = Counter(word for each in methods if each.node.name != "__init__" for word in _set_by(each))
    due = []
    for method in methods:
        node, words = method.node, _set_by(method)
        does = following.summary(m, method)
        is_left = words and all(setters[each] == 1 for each in words) and node not in m.history.visits
        is_apart = node.name not in ("__init__", "forward") and not (is_hook(method) or may_train(does))
        if is_left and is_apart and does & (Does.BUILD | Does.OPTIMIZE) and _is_unset(holder, words):
            due.append((Does.OPTIMIZE in does, method))
    if any(makes_an_optimizer for makes_an_optimizer, _ in due):
        for _, method in sorted(due, key=itemgetter(0)):
            start, length, passes = m.state.checkpoint(), len(m.history), m.history.passes
            m.method(holder, method.node.name, Arguments(method.node, spread=Obj()))
            if m.history.passes > passes:  # it also trains, by way of what a subclass overrides
                m.state.undo(start)
                m.history.rewind(length)
            elif (visits := m.history.visits.pop(method.node, None)) and not visits.is_cut_short:
                m.history.set_up.add(method.node)


def _set_by(method: Func) -> list[str]:
    return [word for word in method.node.words if word.endswith(outline.SET)]


def _is_unset(holder: Obj, words: list[str]) -> bool:
    held = (holder.attrs.get(each.removesuffix(outline.SET)) for each in words)
    return all(each is None or getattr(each, "parent", None) is holder for each in held)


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
        if holder and kinds.is_optimizer(holder) and node.name in facts.words("step") and node.parameters[1:]:
            closures.try_step(m, function, holder)
        receiver = {"staticmethod": None, "classmethod": function.owner}.get(function.kind, holder)
        bound, args = replace(function, receiver=receiver), Arguments(node, spread=Obj())
        if holder and holder.is_module and node.name == "forward":
            result = outputs.call_forward(m, holder, bound, args)
        else:
            result = m.call(bound, args)
        _note_result(m, node, holder, result)
        if holder and holder.is_module and node.name != "forward" and not m.history.passes:
            kept_leaves.try_out(m, holder, node)  # it may be there to set the module up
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
