"""Whether a call is followed, or its summary applied.

A summary does not say in which order things are done, nor to which argument. So a call that bears on
gradients is followed while the budget lasts.
"""

from __future__ import annotations

from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.summary import ANYTHING, ON_TENSORS, TRAINS, Does
from gradlint.analysis.domain.values import (
    Class,
    Const,
    Func,
    Grad,
    Graph,
    Manager,
    Node,
    Obj,
    Param,
    Partial,
    Pending,
    Probe,
    Source,
    Tensor,
    Value,
)
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree

DEEPEST = 30
MOST_PASSES = 120  # in one history; more would tell nothing new
SHORT = 6  # statements
HELPER_STEPS, MODEL_STEPS = 60, 1_000
ON_MODELS, CUTS_OR_REDUCES = ~(ON_TENSORS | Does.UNKNOWN), Does.CUT | Does.REDUCE
RESERVE = 400  # statements for a call that trains, when its caller has none left


def summary(m: Machine, function: Func) -> Does:
    """A nested function has that of the one around it."""
    later = function.node.later or function.scope.outermost
    return m.code.summary(function.scope.module.file, later.outline.name) if later else ANYTHING


def is_abstract(m: Machine, function: Func) -> bool:
    """Whether it only stands for a subclass's method, and so may hold that one's backward pass."""
    if function.kind != "abstract" or function.receiver is not m.history.instance:
        return False
    return not any(tree.calls(function.node.body))


def limit_for(m: Machine, function: Func, args: Arguments) -> int | None:
    """The count of steps up to which the call may follow its own calls; None if it is not followed.

    It gets only a share of what is left, so that it cannot starve the calls after it.
    """
    node = function.node
    recurs = [frame.function.node for frame in m.frames if frame.function].count(node)
    is_wrapper = recurs and any(each.kind == "*" for each in node.parameters)  # one may wrap many functions
    if recurs > 2 * is_wrapper or len(m.frames) > DEEPEST:
        return None
    if node.later and not _is_short(m, function, args) and not _bears_on_gradients(m, function, args):
        return None
    visits = m.history.visits.get(node)
    if (
        node.later
        and visits
        and visits.steps > HELPER_STEPS
        and visits.steps > _budget(visits.did | summary(m, function) & ~(Does.LAYERS | Does.FREEZE))
    ):
        return None
    left = m.limit - m.steps if m.history.passes < MOST_PASSES else -1
    if left >= RESERVE:
        return m.limit - left // 4
    if (
        m.steps < 2 * m.budget
        and m.history.passes < MOST_PASSES
        and node.later
        and summary(m, function) & m.cares_about & TRAINS
    ):
        return m.steps + RESERVE
    if left >= 0:
        return m.limit
    for each in m.open_visits():
        each.is_cut_short = True
    return None


def _is_short(m: Machine, function: Func, args: Arguments) -> bool:
    """Then following is as quick, and tells more. But a large library's many small helpers add up."""
    later, file = function.node.later, function.scope.module.file
    if not later or later.outline.size > SHORT:
        return False
    if m.is_training or file == m.frames[0].scope.module.file or carried(args.values):
        return True
    has_work = (
        any(not isinstance(each, Const) for each in args.values) or summary(m, function) & ~Does.UNKNOWN
    )
    return bool(has_work) and m.code.is_small(file, later.outline.name)


def _budget(does: Does) -> float:
    """For all the calls of one function in one unit."""
    if does & (TRAINS | Does.FREEZE | Does.READ_GRAD):
        return float("inf")
    return MODEL_STEPS if does & (Does.LAYERS | Does.LOSS) else HELPER_STEPS


def _bears_on_gradients(m: Machine, function: Func, args: Arguments) -> bool:
    does, receiver = _concerns(m, function), function.receiver
    if does & ON_MODELS or (m.is_training and function.node.name == "__init__") or function.node.is_generator:
        return True
    if _may_keep_a_methods_result(m, function):
        return True
    if isinstance(receiver, Obj) and receiver.cls and receiver.cls is not function.owner:
        overrides = (
            f for name, f in receiver.cls.cells.items() if isinstance(f, Func) and name in function.node.words
        )
        if any(_matters(m, each, does) for each in overrides):
            return True
    held = (
        [receiver.attrs[n] for n in function.node.words if n in receiver.attrs]
        if isinstance(receiver, Obj)
        else []
    )
    is_module = isinstance(receiver, Obj) and receiver.is_module
    return (is_module and m.is_training) or any(
        _matters(m, each, does) for each in flattened([*args.values, *held])
    )


def _may_keep_a_methods_result(m: Machine, decorator: Func) -> bool:
    return m.frame.owner is not None and "setattr" in decorator.node.words


def _matters(m: Machine, value: Value, does: Does) -> bool:
    """Whether code that works only on what it is given may do something with this value."""
    works_on_tensors = bool(does & CUTS_OR_REDUCES)
    match value:
        case Func():
            return not value.node.later or bool(_concerns(m, value))
        case Param() | Grad() | Manager() | Partial() | Pending() | Probe():
            return True
        case Tensor() | Obj(node=Node()) | Obj(is_module=True):
            return m.is_training or bool(does & ON_TENSORS) or bool(getattr(value, "cuts", ()))
        case Obj(cls=Class() as cls) | (Class() as cls) if m.is_training:
            return (
                bool(m.code.summary(cls.file, cls.node.name) & ON_MODELS)
                or works_on_tensors
                or _holds_state(value)
            )
        case Obj(graph=Graph.UNKNOWN):
            return works_on_tensors or (m.is_training and value.source is Source.BUILT)
    return False


def _holds_state(value: Value) -> bool:
    held = flattened(value.attrs.values()) if isinstance(value, Obj) else ()
    return any(
        isinstance(each, (Func, Tensor)) or getattr(each, "source", None) is Source.BUILT for each in held
    )


def _concerns(m: Machine, function: Func) -> Does:
    """What it does of what the unit cares about. Where nothing trains, only what it does nearby counts."""
    later, file = function.node.later, function.scope.module.file
    if m.is_training or not later:
        return summary(m, function) & m.cares_about
    is_inherited = function.receiver is not None and function.receiver is m.frame.receiver
    calls = 2 if file == m.frames[0].scope.module.file else 0 if is_inherited else 1
    return m.code.near_summary(file, later.outline.name, calls) & m.cares_about


def leaves_gradients_alone(m: Machine, decorator: Func) -> bool:
    """Whether a decorator from another file can be left out, as one that documents, warns or times."""
    later, file = decorator.node.later, decorator.scope.module.file
    if not later or file == m.frame.scope.module.file or _may_keep_a_methods_result(m, decorator):
        return False
    return not m.code.near_summary(file, later.outline.name, 1) & (
        TRAINS | Does.GRAD_MODE | Does.FREEZE
    ) and Does.CUT not in m.code.own_summary(file, later.outline.name)
