"""Calling a module."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import structure, windows
from gradlint.analysis.domain.marks import ShiftedLabels, WrapperCalled
from gradlint.analysis.domain.values import Obj, Seq, Tensor, Value, data, options
from gradlint.analysis.libraries import (
    building,
    hooks,
    in_place,
    losses,
    outputs,
    partitions,
    releases,
    severing,
    tensors,
    unknown_calls,
)
from gradlint.analysis.libraries.effects import CALLS, LibraryCall
from gradlint.analysis.python import members
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts


def call(m: Machine, module: Obj, args: Arguments) -> Value:
    """`module(...)`, or the call of any other object of a library's class."""
    output = _forward(m, module, args)
    hooks.run_forward(m, module, args, output)
    return output


def _forward(m: Machine, module: Obj, args: Arguments) -> Value:
    if forward := members.own(m, module, "forward", args.site):
        with m.under(replace(m.ambient, in_forward=True)):
            return outputs.call_forward(m, module, forward, args)
    fact = facts.for_call(module.type) if module.type else None
    match fact.meaning if fact else "":
        case "loss-module" if fact:
            output = losses.loss(m, fact, module.type, args, reduced=building.REDUCES in module.attrs)
            if isinstance(output, Tensor) and output.node:
                output.node.maker = module
            return output
        case "stateless-module" if fact and "returns-input" in fact.traits and args.values:
            return args.values[0]
        case "stateless-module":
            output = tensors.operate(m, module.type, args.values, args.site)
            if isinstance(output, Tensor) and output.node and output.node.name == module.type:
                output.node.maker = module
            if building.IN_PLACE in module.attrs and args.values:
                in_place.write(m, module.type, args.values[0], output, args.site)
            return output
        case "metric-class" if fact:
            return severing.metric(m, LibraryCall(fact, module.type, args, module))
    if (fact := releases.fact_for(m, f"{module.type}.__call__")) and fact.meaning in CALLS:
        result = CALLS[fact.meaning](m, LibraryCall(fact, "__call__", args, module))
        return result or unknown_calls.opaque(m, args)
    if not module.is_module:
        return unknown_calls.opaque(m, args, callee=module)
    if not isinstance(structure.contents(module), Seq):
        partitions.call(m, module, args.site)
    return call_layers(m, module, args)


def call_layers(m: Machine, module: Obj, args: Arguments) -> Value:
    """A library's own `forward`."""
    if not isinstance(held := structure.contents(module), Seq):
        _note_labels(m, module, args)
        return tensors.through_module(m, module, args.values, args.site)
    value: Value = args.values[0] if args.values else data()
    with m.under(replace(m.ambient, in_forward=True)):
        for layer in held.items.values if held.items.values else [structure.some_submodule(module)]:
            if set(options(layer)).isdisjoint(
                structure.above(module)
            ):  # one that holds itself would never end
                value = m.call(layer, Arguments(args.site, [value]))
            if not held.items.exact and len(held.items.values) > 1 and isinstance(value, Tensor):
                value = tensors.operate(m, "clone", [value], args.site)  # any of the layers may come next
    return value


def _note_labels(m: Machine, model: Obj, args: Arguments) -> None:
    if (labels := windows.window_of(args.keywords.get("labels"))) and labels.starts_one_later:
        inputs = windows.window_of(args.at([0, "input_ids"]))
        shifts = facts.property_of(model.type, "shifts-labels")
        if inputs and not inputs.starts_one_later and shifts and not m.ambient.off:
            m.record(ShiftedLabels(args.site, m.path, labels))


def call_wrapper(m: Machine, module: Obj, args: Arguments) -> Value:
    if not m.ambient.off:
        m.record(WrapperCalled(args.site, m.path), module)
    return m.call(module, args)
