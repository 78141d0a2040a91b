"""Calls that leave the source: each fact's effect is applied, and the rest is unknown."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.marks import Loaded, Mode, Reshaped, Unresolved, Zeroed
from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.values import (
    NONE,
    Cells,
    Class,
    Const,
    Grad,
    Graph,
    Map,
    Obj,
    Param,
    Seq,
    Source,
    Tensor,
    Value,
    data,
)
from gradlint.analysis.libraries import (
    building,
    checkpointing,
    exposure,
    frameworks,
    in_place,
    kinds,
    modules,
    optimizers,
    partitions,
    releases,
    schedules,
    tensor_api,
    tensors,
    unknown_calls,
)
from gradlint.analysis.libraries.effects import CALLS, CONSTRUCTORS, LibraryCall, constructor, effect
from gradlint.analysis.python import calls, conditions, containers
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts

RESPELLINGS = ("lower", "upper", "casefold", "strip")


def call(m: Machine, name: str, args: Arguments) -> Value:
    owner, _, last = name.rpartition(".")
    _note_assertion(m, last, args)
    first = args.positional[0] if args.positional else None
    if name.startswith("torch.nn.utils.") and isinstance(first, Obj) and not first.node:
        m.record(Reshaped(args.site, m.path), first)  # as pruning and `weight_norm` do
    if isinstance(first, Obj) and first.cls and first.type == owner:  # as in `Trainer.train(self)`
        return method(m, first, last, replace(args, positional=args.positional[1:]))
    if fact := releases.fact_for(m, name):
        m.history.traits.update(fact.traits)
        described = LibraryCall(fact, name, args, Obj(Source.BUILT, type=name, site=args.site))
        if fact.meaning in CONSTRUCTORS:
            CONSTRUCTORS[fact.meaning](m, described)
            return described.receiver
        if fact.meaning in CALLS and (result := CALLS[fact.meaning](m, described)):
            return result
    if name.partition(".")[0] == "torch" and not _may_run_a_model(name, args):
        if last.endswith("_") and any(isinstance(each, Grad) for each in flattened(args.positional[:1])):
            m.record(Zeroed(args.site, m.path, None))  # as `_foreach_zero_` and `_foreach_copy_` do
        if last.startswith("_foreach_") and last.endswith("_"):
            for each in flattened(args.positional[:1]):
                in_place.write(m, last, each, NONE, args.site)
        return tensors.through_unknown(m, args.values, args.site)
    result = unknown_calls.opaque(m, args, is_exposing=not unknown_calls.is_harmless(name))
    if isinstance(result, Obj) and result.graph is Graph.UNKNOWN:
        result.type = name.removesuffix(".from_pretrained")
    return result


def _may_run_a_model(name: str, args: Arguments) -> bool:
    """A class for distributed training that has no fact, such as a pipeline's stage, is given one."""
    is_a_class = name.startswith("torch.distributed.") and name.rpartition(".")[2][:1].isupper()
    given = (each for each in flattened(args.values) if isinstance(each, Obj))
    return is_a_class and any(each.is_module or structure.HOLDS in each.attrs for each in given)


def method(m: Machine, receiver: Obj, name: str, args: Arguments) -> Value:
    """A method that the source does not define."""
    _note_assertion(m, name, args)
    if name == "__init__":
        if (fact := facts.for_call(receiver.type)) and fact.meaning in CONSTRUCTORS:
            CONSTRUCTORS[fact.meaning](m, LibraryCall(fact, receiver.type, args, receiver))
        else:
            exposure.expose(m, args.values, args.site)
        return NONE
    if name == "zero_" and not receiver.node:  # it may be a tensor's gradient
        m.record(Zeroed(args.site, m.path, None))
    if name in ("append", "extend", "insert"):
        optimizers.add_by_hand(m, receiver, sequence(args.positional), args.site)
    held = structure.contents(receiver)
    if isinstance(held, (Seq, Map)) and name in ("append", "extend", "insert", "update", "values", "items"):
        building.adopt(m, receiver, sequence(args.positional), args.site)
        return containers.method(m, held, name, args)
    if name == "get" and (found := _looked_up(receiver, args)):
        return found
    if isinstance(part := receiver.parts.get(name), Obj) and m.marks(part, Mode):
        return m.call(part, args)
    if name in ("forward", "__call__") and receiver.is_module:
        return modules.call_layers(m, receiver, args)
    if name == "forward" and kinds.effect_of(receiver.type) in ("loss-module", "stateless-module"):
        return modules.call(m, receiver, args)
    fact = releases.fact_for(m, f"{frameworks.type_of(receiver)}.{name}", name)
    m.history.traits.update(fact.traits if fact else ())
    if (
        fact
        and fact.meaning in CALLS
        and (result := CALLS[fact.meaning](m, LibraryCall(fact, name, args, receiver)))
    ):
        return result
    if kinds.effect_of(receiver.type) == "trainer" and name in ("evaluate", "predict"):
        frameworks.start_engine(m, receiver, args.site)
    if facts.of_attribute(name) == "asks-deepspeed" and not args.values:
        return kinds.about_deepspeed()
    if m.is_training and not (fact or receiver.type or receiver.node):
        m.record(Unresolved(args.site, m.path, name))
    if receiver.is_module and not receiver.cls:
        return unknown_calls.member(m, receiver, name, args)
    if _is_tensor_method(receiver, name, args):
        return tensor_api.method(m, receiver, name, args)
    if name in RESPELLINGS and not args.values:  # the same each time, so that tests of it can be compared
        return receiver.parts.setdefault(f"(){name}", data())
    if receiver.graph is Graph.NONE and not carried(args.values):
        return conditions.about(object()) if name in ("startswith", "endswith") else data()
    is_exposing = not (
        (fact and fact.meaning == "step" and all(map(_is_number, args.values)))
        or unknown_calls.is_harmless(receiver.type)
    )
    # Calling one item of a result, or one part of a module, leaves the rest alone.
    if is_exposing and not (name.startswith("[") or _is_a_part(receiver, name, args)):
        exposure.expose(m, [receiver], args.site)
    return unknown_calls.opaque(
        m, args, receiver, None if receiver.node else receiver.part(name), is_exposing
    )


def _looked_up(mapping: Obj, args: Arguments) -> Value | None:
    """`get` on an unknown is the same each time, so that tests of it can be compared."""
    match args.values:
        case [Const(str() as key)] | [Const(str() as key), Const()]:
            is_an_output = mapping.node and mapping.node.inputs
            if mapping.source is not Source.BUILT and not (mapping.cls or mapping.is_module or is_an_output):
                return mapping.attrs.get(f"[{key}]") or mapping.part(f"[{key}]")
    return None


def _is_a_part(module: Obj, name: str, args: Arguments) -> bool:
    """Its class has no base out of sight that could define this, and the call is given a tensor."""
    is_plain = module.cls is not None and module.type == "torch.nn.Module"
    return is_plain and not facts.for_method(name) and bool(carried(args.values))


def _note_assertion(m: Machine, name: str, args: Arguments) -> None:
    if name.startswith("assert"):  # as torch, NumPy and unittest name theirs
        m.note_assertion(args.site)


def _is_number(value: Value) -> bool:
    """As a scheduler is given."""
    return isinstance(value, (Const, Tensor)) or (isinstance(value, Obj) and value.graph is not Graph.UNKNOWN)


def _is_tensor_method(receiver: Obj, name: str, args: Arguments) -> bool:
    """Names such as `log` and `norm` are common. On an unknown they count only with numbers for arguments."""
    if receiver.cls or not facts.for_operation(name):
        return False
    if receiver.node or receiver.type:
        return receiver.node is not None
    has_numbers = all(isinstance(each, Const) and not isinstance(each.value, str) for each in args.values)
    return facts.of_operation(name) != "compute" or (has_numbers and not hasattr(str, name))


def class_method(m: Machine, cls: Class, name: str, args: Arguments) -> Value:
    """A class method that one of the source's classes inherits from a library."""
    is_applied = name == "apply" and kinds.effect_of(cls.type) == "function"
    if is_applied and (result := checkpointing.by_hand(m, cls, args)):
        return result
    fact = facts.for_call(f"{cls.type}.{name}")
    if not fact or fact.meaning != "load-model":
        return unknown_calls.opaque(m, args)
    with m.under(partitions.while_loading(m, args.site)):
        model = calls.construct(m, cls, Arguments(args.site, [data()], spread=data()))
    m.record(Loaded(args.site, m.path), model)
    return model


@constructor("object")
def _object(m: Machine, call: LibraryCall) -> None:
    """Only its type matters."""


@effect("pass-through")
def _pass_through(m: Machine, call: LibraryCall) -> Value | None:
    if "returns-receiver" not in call.fact.traits:
        return call.value("value")
    is_cast = call.name == "to" and not call.receiver.is_module and tensor_api.casts_to_integers(call.args)
    return None if is_cast else call.receiver


@effect("record")
def _record(m: Machine, call: LibraryCall) -> Value | None:
    """The order of the fields differs from class to class."""
    if call.args.positional or call.args.spread:
        return None
    return Map(Cells(call.args.keywords.items()), is_record=True)


@effect("data")
def _data(m: Machine, call: LibraryCall) -> Value:
    if "shows" in call.fact.traits:
        for value in call.args.values:
            if not isinstance(value, Param):
                tensors.shown(m, value, call.site)
    return data()


@effect("inert")
def _inert(m: Machine, call: LibraryCall) -> Value:
    made = Obj(Source.BUILT, type=call.name)
    schedules.note(m, call, made)
    return made
