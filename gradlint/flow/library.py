"""Calls that leave the source: each fact's effect is applied, and the rest is unknown."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module

from gradlint.core import facts
from gradlint.flow import (
    calls,
    conditions,
    containers,
    frameworks,
    gradients,
    managers,
    models,
    optimizers,
    releases,
    sharding,
    tensors,
    trainers,
)
from gradlint.flow.effects import CALLS, CONSTRUCTORS, Call, constructor, effect
from gradlint.flow.joins import sequence
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.marks import Loaded, Zeroed
from gradlint.flow.values import (
    NONE,
    Cells,
    Class,
    Const,
    Graph,
    Map,
    Obj,
    Param,
    Seq,
    Source,
    Value,
    data,
    options,
)

MOST_CANDIDATES = 30
HOLDS = object()  # on an unknown result: the arguments it was made from, whose modules it may hold or gather

for subject in ("adapters", "autograd", "checkpointing", "cuts", "distributed", "generation", "layers"):
    import_module(f"gradlint.flow.{subject}")  # for the effects that it registers


def call(m: Machine, name: str, args: Arguments) -> Value:
    owner, _, last = name.rpartition(".")
    _note_assertion(m, last, args)
    first = args.positional[0] if args.positional else None
    if isinstance(first, Obj) and first.cls and first.type == owner:  # as in `Trainer.train(self)`
        return method(m, first, last, replace(args, positional=args.positional[1:]))
    if fact := releases.fact_for(m, name):
        described = Call(fact, name, args, Obj(Source.BUILT, type=name, site=args.site))
        if fact.effect in CONSTRUCTORS:
            CONSTRUCTORS[fact.effect](m, described)
            return described.receiver
        if fact.effect in CALLS and (result := CALLS[fact.effect](m, described)):
            return result
    if name.partition(".")[0] == "torch":
        return tensors.through_unknown(m, args.values, args.site)
    result = opaque(m, args)
    if isinstance(result, Obj) and result.graph is Graph.UNKNOWN:
        result.type = name.removesuffix(".from_pretrained")
    return result


def method(m: Machine, receiver: Obj, name: str, args: Arguments) -> Value:
    """A method that the source does not define."""
    _note_assertion(m, name, args)
    if name == "__init__":
        if (fact := facts.for_call(receiver.type)) and fact.effect in CONSTRUCTORS:
            CONSTRUCTORS[fact.effect](m, Call(fact, receiver.type, args, receiver))
        else:
            models.escape(m, args.values, args.site)
        return NONE
    if stacked := managers.stack_method(m, receiver, name, args):
        return stacked
    if name == "zero_" and not receiver.node:  # it may be a tensor's gradient
        m.record(Zeroed(args.site, m.path, None))
    if name in ("append", "extend", "insert"):
        optimizers.add_by_hand(m, receiver, sequence(args.positional), args.site)
    held = models.contents(receiver)
    if isinstance(held, (Seq, Map)) and name in ("append", "extend", "insert", "update", "values", "items"):
        models.adopt(m, receiver, sequence(args.positional), args.site)
        return containers.method(m, held, name, args)
    if name in ("forward", "__call__") and receiver.is_module:
        return models.call_layers(m, receiver, args)
    fact = releases.fact_for(m, f"{frameworks.type_of(receiver)}.{name}", name)
    if fact and fact.effect in CALLS and (result := CALLS[fact.effect](m, Call(fact, name, args, receiver))):
        return result
    if models.effect_of(receiver.type) == "trainer" and name in ("evaluate", "predict"):
        trainers.start_engine(m, receiver, args.site)
    if receiver.is_module and not receiver.cls:
        return _unknown_member(m, receiver, name, args)
    if _is_tensor_method(receiver, name):
        return tensors.method(m, receiver, name, args)
    if receiver.graph is Graph.NONE and not tensors.carried(args.values):
        return conditions.about(object()) if name in ("startswith", "endswith") else data()
    models.escape(m, [receiver], args.site)
    return opaque(m, args, receiver, callee=None if receiver.node else receiver.part(name))


def _note_assertion(m: Machine, name: str, args: Arguments) -> None:
    if name.startswith("assert"):  # as torch, NumPy and unittest name theirs
        gradients.asserted(m, args.site)


def _is_tensor_method(receiver: Obj, name: str) -> bool:
    """Names such as `log` and `split` are common, so they count only on what was computed from tensors."""
    if receiver.cls or not facts.for_operation(name):
        return False
    return receiver.node is not None or not (receiver.type or facts.of_operation(name) == "compute")


def class_method(m: Machine, cls: Class, name: str, args: Arguments) -> Value:
    """A class method that one of the source's classes inherits from a library."""
    fact = facts.for_call(f"{cls.type}.{name}")
    if not fact or fact.effect != "load-model":
        return opaque(m, args)
    with m.under(sharding.while_loading(m, args.site)):
        model = calls.construct(m, cls, Arguments(args.site, [data()], spread=data()))
    m.record(Loaded(args.site, m.path), model)
    return model


def opaque(m: Machine, args: Arguments, receiver: Obj | None = None, callee: Obj | None = None) -> Value:
    """A call of which nothing is known but its arguments."""
    values = args.values
    is_forward = args.keywords and not facts.keywords("forward").isdisjoint(args.keywords)
    if is_forward and tensors.carried(values):
        return tensors.through_module(m, callee or receiver or Obj(Source.COMPUTED), values, args.site)
    for value in values:
        if not isinstance(value, Param):  # a helper may gather its argument
            tensors.shown(m, value, args.site)
    operands = [*values, *([receiver] if receiver and not callee else [])]
    result = tensors.through_unknown(m, operands, args.site, callee)
    if models.escape(m, values, args.site) and isinstance(result, Obj):
        result.attrs[HOLDS] = sequence(values)
        optimizers.presume(m, result, args)
    return result


def _unknown_member(m: Machine, module: Obj, name: str, args: Arguments) -> Value:
    """A submodule, if it is given data; else a method that could do anything."""
    for each in models.candidates(module, name)[:MOST_CANDIDATES] if not args.values else ():
        m.either(partial(calls.method, m, each, name, args), data)
    gets_data = any(not isinstance(option, Const) for value in args.values for option in options(value))
    if gets_data and not models.escape(m, args.values, args.site):
        return tensors.through_module(m, module.part(f"(){name}"), args.values, args.site)
    models.escape(m, [module], args.site)
    return module.part(f"(){name}")


@constructor("object")
def _object(m: Machine, call: Call) -> None:
    """Only its type matters."""


@effect("pass-through")
def _pass_through(m: Machine, call: Call) -> Value:
    return call.value("value")


@effect("same")
def _same(m: Machine, call: Call) -> Value | None:
    is_cast = call.name == "to" and not call.receiver.is_module and tensors.casts_to_integers(call.args)
    return None if is_cast else call.receiver


@effect("record")
def _record(m: Machine, call: Call) -> Value | None:
    """The order of the fields differs from class to class."""
    if call.args.positional or call.args.spread:
        return None
    return Map(Cells(call.args.keywords.items()), is_record=True)


@effect("data")
def _data(m: Machine, call: Call) -> Value:
    return data()


@effect("inert")
def _inert(m: Machine, call: Call) -> Value:
    return Obj(Source.BUILT, type=call.name)
