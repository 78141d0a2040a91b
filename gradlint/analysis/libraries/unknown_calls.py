"""Calls that are not followed: unknown ones, and those known only by a summary.

A call into the project may do what its summary says. An unknown one is taken to be ordinary code, as
docs/libraries.md spells out.
"""

from __future__ import annotations

import sys
from functools import partial

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.marks import Skipped
from gradlint.analysis.domain.structure import carried
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import (
    NONE,
    Class,
    Const,
    Func,
    Obj,
    Param,
    Partial,
    Source,
    Tensor,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.libraries import exposure, optimizers, parsers, sections, tensors
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import outline

MOST_CANDIDATES = 30
COMPUTES = Does.CUT | Does.LOSS | Does.REDUCE | Does.SUM | Does.OVERWRITE


def opaque(
    m: Machine,
    args: Arguments,
    receiver: Obj | None = None,
    callee: Obj | None = None,
    is_exposing: bool = True,
) -> Value:
    """A call of which nothing is known but its arguments. It keeps their graph."""
    values = args.values
    parsers.hand_over(values)
    is_forward = args.keywords and not facts.keywords("forward").isdisjoint(args.keywords)
    if is_forward and carried(values):
        return tensors.through_module(m, callee or receiver or Obj(Source.COMPUTED), values, args.site)
    for value in values:
        if not isinstance(value, Param):  # a helper may gather its argument
            tensors.shown(m, value, args.site)
    operands = [*values, *([receiver] if receiver and not callee else [])]
    if not callee and carried(values) and any(_may_run_layers(each) for each in values):
        callee = unknown()  # as a solver or a renderer, whose result has the graph of its callback's
    result = tensors.through_unknown(m, operands, args.site, callee)
    if is_exposing and exposure.expose(m, values, args.site) and isinstance(result, Obj):
        result.attrs[structure.HOLDS] = sequence(values)
        optimizers.presume(m, result, args)
    return result


def _may_run_layers(value: Value) -> bool:
    """A function that has an object of its own, or one in the variables around it."""
    return isinstance(value, Func) and (value.receiver is not None or value.scope.parent is not None)


def member(m: Machine, module: Obj, name: str, args: Arguments) -> Value:
    """A submodule, if it is given data; else a method that could do anything."""
    if not args.values:
        for each in structure.candidates(module, name)[:MOST_CANDIDATES]:
            m.either(partial(m.method, each, name, args), data)
    gets_data = any(not isinstance(option, Const) for value in args.values for option in options(value))
    if gets_data and not exposure.expose(m, args.values, args.site):
        return tensors.through_module(m, module.part(f"(){name}"), args.values, args.site)
    exposure.expose(m, [module], args.site)
    return module.part(f"(){name}")


def summarised(m: Machine, function: Func, args: Arguments, does: Does) -> Value:
    """A call into the project, known by its summary alone. It keeps the graph of its arguments."""
    receiver = function.receiver
    sections.hand_over(function, args)
    parsers.hand_over(args.values)
    if does:
        m.record(Skipped(args.site, m.path, does))
    if isinstance(receiver, Obj) and m.is_training:
        _forget_tensors(m, receiver, function, args)
    if function.node.name == "forward" or m.forward_began:
        does &= ~Does.UNKNOWN  # what a forward pass calls only computes
    if isinstance(receiver, Obj) and receiver.is_module and function.node.name == "forward":
        exposure.hand_over(m, [receiver], args.site, does)
        return tensors.through_module(m, receiver, args.values, args.site)
    exposure.hand_over(m, [*_within_reach(function), *args.values], args.site, does)
    callee = None if _only_computes(function, args, does) else unknown()
    return tensors.through_unknown(m, args.values, args.site, callee)


def _only_computes(function: Func, args: Arguments, does: Does) -> bool:
    """Whether its result can have no graph but that of its arguments."""
    has_state = function.receiver is not None or function.scope.parent is not None
    runs_code = any(isinstance(each, (Func, Partial, Class)) for each in structure.flattened(args.values))
    return does != Does.NOTHING and does in COMPUTES and not (has_state or runs_code)


def _within_reach(method: Func) -> list[Value]:
    """Its object; or only the attributes that it names, if it calls no other method and passes nothing on."""
    holder, later = method.receiver, method.node.later
    if isinstance(holder, Obj) and later:
        named = [holder.attrs.get(name) for name in later.outline.mentions.members]
        if all(each and not isinstance(each, (Func, Partial)) for each in named):
            return list(filter(None, named))
    return [holder or NONE]


def _forget_tensors(m: Machine, holder: Obj, method: Func, args: Arguments) -> None:
    """Those that the method assigns to its object are others now."""
    for name, value in list(holder.attrs.items()):
        if type(value) is Tensor and f"{name}{outline.SET}" in method.node.words:
            m.state.set(holder.attrs, name, tensors.through_unknown(m, [], args.site, unknown()))


RUN_CODE = (
    "atexit",
    "asyncio",
    "concurrent",
    "functools",
    "multiprocessing",
    "operator",
    "threading",
    "weakref",
)


def is_harmless(qualified: str) -> bool:
    package = qualified.partition(".")[0]
    return package in sys.stdlib_module_names and package not in RUN_CODE
