"""ignite's engines: a loop over one function, with handlers on its events."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    NONE,
    Const,
    Func,
    Obj,
    Partial,
    Ref,
    Source,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect, when
from gradlint.analysis.python import conditions, containers, loops
from gradlint.analysis.python.machine import Arguments, Machine

ENGINE = "ignite.engine.Engine"
MAKER, HANDLERS = object(), object()  # on an engine
EVENTS = (
    "STARTED",
    "EPOCH_STARTED",
    "ITERATION_STARTED",
    "ITERATION_COMPLETED",
    "EPOCH_COMPLETED",
    "COMPLETED",
)
ENDINGS = ("TERMINATE", "INTERRUPT", "EXCEPTION_RAISED")  # no iteration follows these


@dataclass(eq=False, slots=True)
class Kept(Value):
    """A call whose arguments an engine uses once it runs."""

    call: LibraryCall


@constructor("engine")
def _engine(m: Machine, call: LibraryCall) -> None:
    call.receiver.attrs.update({MAKER: Kept(call), HANDLERS: sequence([])})


@effect("supervised-engine")
def _supervised_engine(m: Machine, call: LibraryCall) -> Value:
    engine = Obj(Source.BUILT, type=ENGINE, site=call.site)
    _engine(m, replace(call, receiver=engine))
    return engine


@effect("add-handler")
def _add_handler(m: Machine, call: LibraryCall) -> Value | None:
    if not (handlers := call.receiver.attrs.get(HANDLERS)):
        return None
    m.method(handlers, "append", Arguments(call.site, [Kept(call)]))
    if "function" in call.fact.roles or call.rest().positional:
        return data()
    return Partial(call.receiver.part("add_event_handler"), (call.value("event"),), ())  # as `on(event)(f)`


@effect("run-engine")
def _run(m: Machine, call: LibraryCall) -> Value | None:
    engine = call.receiver
    if not isinstance(maker := engine.attrs.get(MAKER), Kept):
        return None

    def iteration(batch: Value) -> bool:
        _fire(m, engine, "ITERATION_STARTED")
        _process(m, engine, maker.call, batch)
        _fire(m, engine, "ITERATION_COMPLETED")
        return True

    def epoch(_: Value) -> bool:
        _fire(m, engine, "EPOCH_STARTED")
        loops.over(m, data(), iteration, call.site)
        _fire(m, engine, "EPOCH_COMPLETED")
        return True

    _fire(m, engine, "STARTED")
    loops.over(m, data(), epoch, call.site)
    _fire(m, engine, "COMPLETED")
    return data()


def _process(m: Machine, engine: Obj, maker: LibraryCall, batch: Value) -> None:
    site, model, optimizer = maker.site, maker.value("model"), maker.value("optimizer")
    if "function" in maker.fact.roles:
        m.call(maker.value("function"), Arguments(site, [engine, batch]))
        return

    def given(role: str, *values: Value) -> Value | None:
        return m.call(maker.value(role), Arguments(site, [*values])) if maker.is_set(role) else None

    m.method(optimizer, "zero_grad", Arguments(site))
    m.method(model, "train", Arguments(site))
    inputs, target = containers.unpack(m, given("prepare", batch) or batch, 2, None)
    output = given("forward", model, inputs) or m.call(model, Arguments(site, [inputs]))
    loss = given("criterion", given("transform", output) or output, target)
    m.method(loss or unknown(), "backward", Arguments(site))
    m.method(optimizer, "step", Arguments(site))


@effect("fire-event")
def _fire_event(m: Machine, call: LibraryCall) -> Value | None:
    if HANDLERS not in call.receiver.attrs:
        return None
    _fire(m, call.receiver, _name(call.value("event")))
    return NONE


def _fire(m: Machine, engine: Obj, event: Hashable) -> None:
    """The handler of a filtered event runs on some rounds only, as does that of an unknown one."""
    for kept in flattened([engine.attrs[HANDLERS]]):
        if isinstance(kept, Kept) and _name(awaited := kept.call.value("event")) == event:
            is_sure = isinstance(awaited, Const) or (
                isinstance(awaited, Ref) and awaited.name.endswith(f".{event}")
            )
            when(m, is_sure or conditions.about(awaited), partial(_handle, m, engine, kept.call))


def _name(event: Value) -> Hashable:
    """A project's own event is known by its value. An unknown one is taken to follow an iteration."""
    if isinstance(event, Const):
        return event
    name = (event.name if isinstance(event, Ref) else getattr(event, "type", "")).rpartition(".")[2]
    return name if name in EVENTS else "COMPLETED" if name in ENDINGS else "ITERATION_COMPLETED"


def _handle(m: Machine, engine: Obj, call: LibraryCall) -> None:
    """A handler gets the engine first, if it has a parameter to spare."""
    rest = call.rest()
    for handler in _handlers(m, call):
        if isinstance(handler, Func):
            kinds = [each.kind for each in handler.node.parameters if each.name not in rest.keywords]
            takes_engine = "*" in kinds or kinds.count("") > len(rest.positional) + bool(handler.receiver)
        else:
            takes_engine = not (isinstance(handler, Obj) and handler.parent)  # as `optimizer.zero_grad`
        m.call(handler, replace(rest, positional=[engine] * takes_engine + rest.positional))


def _handlers(m: Machine, call: LibraryCall) -> Iterator[Value]:
    if "function" in call.fact.roles:
        yield from (each for each in options(call.value("function")) if each != NONE)
    else:
        yield from [each for node, each in m.functions.items() if call.site in node.decorators]
