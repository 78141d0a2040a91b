"""Data-parallel wrappers, and the calls that ranks make together."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.joins import items, join_all, sequence, unwrapped
from gradlint.analysis.domain.marks import Collective, Replaced, Setup, Unwrapped, Wrapped
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    NONE,
    REST,
    Const,
    Cut,
    Grad,
    Graph,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Value,
    data,
    options,
)
from gradlint.analysis.libraries import kinds, optimizers, partitions, tensors, zero_stage
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python import aliases, containers
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core.events import CutKind
from gradlint.syntax import tree

PREFIXES = {"DataParallel": "module.", "torch.compile": "_orig_mod."}


@effect("rank")
def rank(m: Machine, call: LibraryCall) -> Value:
    return Obj(graph=Graph.NONE, label=kinds.RANK)


@effect("data-parallel")
def _data_parallel(m: Machine, call: LibraryCall) -> Value | None:
    finds_unused = call.flag("finds-unused", default=False) is not False or call.is_set("static")
    # On a plain class of the project's it raises, so no run takes this branch.
    modules = [
        each for each in call.objects("model") if each.is_module or not each.cls or each.cls.is_foreign
    ]
    for module in modules:
        module.is_module = True
        m.mark(module, Wrapped(call.site, m.path, "ddp", finds_unused))
    return join_all(_wrapper(module, call.name) for module in modules) if modules else None


@effect("wrap")
def _wrap(m: Machine, call: LibraryCall) -> Value | None:
    """One that renames the parameters is an object of its own. Any other goes on standing for its module."""
    model = call.given("model")
    for module in call.objects("model"):
        m.mark(module, Wrapped(call.site, m.path))
    if isinstance(model, Obj) and model.is_module and not model.wraps and _prefix(call.name):
        return _wrapper(model, call.name)
    return model


def prefix_of(m: Machine, wrapper: Obj) -> str | None:
    """What it puts before each name. That is not known if its module may be in another wrapper too."""
    is_the_only_one = wrapper.wraps and len(m.marks(wrapper.wraps, Wrapped)) == 1
    return _prefix(wrapper.type) if is_the_only_one else None


def _prefix(type_name: str) -> str | None:
    return next((prefix for end, prefix in PREFIXES.items() if type_name.endswith(end)), None)


def _wrapper(module: Obj, type_name: str = "") -> Obj:
    return Obj(Source.BUILT, type=type_name, is_module=True, wraps=module)


@effect("shard")
def _shard(m: Machine, call: LibraryCall) -> Value | None:
    strategy = call.given("strategy")
    is_sharded = not (isinstance(strategy, Ref) and strategy.name.endswith("NO_SHARD"))
    keeps = call.flag("keeps-parameters", default=False) is not False or call.is_set("ignored")
    kind = "fsdp" if is_sharded and "flattens" in call.fact.traits else ""
    for module in call.objects("model"):
        module.is_module = True
        m.mark(module, Wrapped(call.site, m.path, kind, keeps_parameters=keeps))
        if not keeps:
            m.record(Replaced(call.site, m.path, "sharding"), module)
    return call.given("model")


@constructor("accelerator")
def _accelerator(m: Machine, call: LibraryCall) -> None:
    setups = [setup for plugin in call.objects("plugin") for setup in m.marks(plugin, Setup)]
    zero_stage.turn_on(m, call.receiver, setups or zero_stage.from_launch(m, call.site, "accelerate"))
    if call.given("accumulation") not in (None, NONE, Const(1)):
        call.receiver.attrs[optimizers.ACCUMULATES] = call.value("accumulation")
    if call.given("precision") == Const("fp16"):
        call.receiver.attrs[optimizers.SCALES] = NONE


@effect("spawn")
def _spawn(m: Machine, call: LibraryCall) -> Value:
    """The function's arguments come in a tuple, or else after it."""
    first = [rank(m, call)] if "passes-rank" in call.fact.traits else []
    first += [call.receiver] if "passes-receiver" in call.fact.traits else []
    if "arguments" in call.fact.roles:
        given = containers.concatenate(m, [call.given("arguments") or sequence([])]).items
        args = Arguments(call.site, [*given.values]) if given.exact else Arguments(call.site, spread=Obj())
    else:
        args = call.rest()
    m.call(call.value("function"), replace(args, positional=[*first, *args.positional]))
    return data()


@effect("prepare")
def _prepare(m: Machine, call: LibraryCall) -> Value:
    def prepared(value: Value) -> Value:
        if not (isinstance(value, Obj) and value.is_module):
            return value
        module = value.wraps or value
        m.mark(module, Wrapped(call.site, m.path, "accelerate"))
        partitions.wrap_in_engine(m, module, m.marks(call.receiver, Setup), call.site)
        return _wrapper(module)

    given = [call.value("model")] if "model" in call.fact.roles else call.args.positional
    given = [*given, *([call.value("last")] if call.is_set("last") else [])]
    results = [join_all(map(prepared, options(value))) for value in given]
    return results[0] if len(results) == 1 else sequence(results, exact=not call.args.spread)


@effect("unwrap-call")
def _unwrap(m: Machine, call: LibraryCall) -> Value:
    for module in call.objects("value"):
        m.record(Unwrapped(call.site, m.path), module)
    return unwrapped(call.value("value"))


@effect("collective")
def _collective(m: Machine, call: LibraryCall) -> Value:
    if not call.is_set("group"):
        is_on_weights = any(isinstance(each, (Param, Grad)) for each in flattened(call.args.values))
        m.record(Collective(call.site, m.path, call.name.rpartition(".")[2], is_on_weights))
    return _gathered(m, call) if "gathers-tensors" in call.fact.traits else data()


def _gathered(m: Machine, call: LibraryCall) -> Value:
    if call.flag("differentiable", default="differentiable" in call.fact.traits) is not False:
        return tensors.operate(m, "gather", [call.value("tensor")], call.site)
    gathered = tensors.severed(m, [call.value("tensor")], "gather", Cut(CutKind.GATHER, call.site), call.site)
    into = call.given("into")
    if isinstance(into, Seq):
        m.state.set(into.cells, REST, items([gathered], exact=False))
    elif into and isinstance(call.site, tree.Call):
        by_keyword = [place for name, place in call.site.keywords if name in call.fact.roles["into"]]
        for place in (by_keyword or call.site.positional)[:1]:
            aliases.rebind(m, place, into, gathered)
    return data() if into else gathered if gathered.node else call.value("tensor")
