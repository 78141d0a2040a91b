"""Data-parallel wrappers, and the calls that ranks make together."""

from __future__ import annotations

from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.flow import calls, containers, in_place, optimizers, sharding, tensors, zero_stage
from gradlint.flow.effects import Call, constructor, effect
from gradlint.flow.joins import items, join_all, sequence, unwrapped
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.marks import Collective, Replaced, Unwrapped, Wrapped
from gradlint.flow.values import NONE, REST, Const, Cut, Graph, Obj, Ref, Seq, Source, Value, data, options
from gradlint.syntax import tree

RANK = "rank"  # the label of a value that tells the ranks apart


def is_rank(value: object) -> bool:
    return isinstance(value, Obj) and (value.label == RANK or facts.of_attribute(value.label) == "rank")


@effect("rank")
def rank(m: Machine, call: Call) -> Value:
    return Obj(graph=Graph.NONE, label=RANK)


@effect("data-parallel")
def _data_parallel(m: Machine, call: Call) -> Value | None:
    finds_unused = call.flag("finds-unused", default=False) is not False or call.is_set("static")
    modules = call.objects("model")
    for module in modules:
        module.is_module = True
        m.mark(module, Wrapped(call.site, m.path, "ddp", finds_unused))
    return join_all(_wrapper(module, call.name) for module in modules) if modules else None


def _wrapper(module: Obj, type_name: str = "") -> Obj:
    return Obj(Source.BUILT, type=type_name, is_module=True, wraps=module)


@effect("shard")
def _shard(m: Machine, call: Call) -> Value | None:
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
def _accelerator(m: Machine, call: Call) -> None:
    setups = [setup for plugin in call.objects("plugin") for setup in m.marks(plugin, zero_stage.Setup)]
    zero_stage.turn_on(m, call.receiver, setups or zero_stage.from_launch(m, call.site, "accelerate"))
    if call.given("accumulation") not in (None, NONE, Const(1)):
        call.receiver.attrs[optimizers.ACCUMULATES] = NONE
    if call.given("precision") == Const("fp16"):
        call.receiver.attrs[optimizers.SCALES] = NONE


@effect("spawn")
def _spawn(m: Machine, call: Call) -> Value:
    given = containers.concatenate(m, [call.given("arguments") or sequence([])]).items
    first = [Obj(graph=Graph.NONE, label=RANK)] if "passes-rank" in call.fact.traits else []
    known, rest = (given.values, None) if given.exact else ((), Obj())
    calls.call(m, call.value("function"), Arguments(call.site, [*first, *known], spread=rest))
    return data()


@effect("prepare")
def _prepare(m: Machine, call: Call) -> Value:
    def prepared(value: Value) -> Value:
        if not (isinstance(value, Obj) and value.is_module):
            return value
        module = value.wraps or value
        m.mark(module, Wrapped(call.site, m.path, "accelerate"))
        sharding.wrap_in_engine(m, module, m.marks(call.receiver, zero_stage.Setup), call.site)
        return _wrapper(module)

    given = [call.value("model")] if "model" in call.fact.roles else call.args.positional
    given = [*given, *([call.value("last")] if call.is_set("last") else [])]
    results = [join_all(map(prepared, options(value))) for value in given]
    return results[0] if len(results) == 1 else sequence(results, exact=not call.args.spread)


@effect("unwrap-call")
def _unwrap(m: Machine, call: Call) -> Value:
    for module in call.objects("value"):
        m.record(Unwrapped(call.site, m.path), module)
    return unwrapped(call.value("value"))


@effect("collective")
def collective(m: Machine, call: Call) -> Value:
    if not call.is_set("group"):
        m.record(Collective(call.site, m.path, call.name.rpartition(".")[2]))
    return data()


@effect("gather-tensors")
def _gather_tensors(m: Machine, call: Call) -> Value | None:
    collective(m, call)
    if call.flag("differentiable", default="differentiable" in call.fact.traits) is not False:
        return tensors.operate(m, "gather", [call.value("tensor")], call.site)
    gathered = tensors.severed(m, [call.value("tensor")], "gather", Cut(CutKind.GATHER, call.site), call.site)
    into = call.given("into")
    if isinstance(into, Seq):
        m.state.set(into.cells, REST, items([gathered], exact=False))
    elif into and isinstance(call.site, tree.Call):
        by_keyword = [place for name, place in call.site.keywords if name in call.fact.roles["into"]]
        for place in (by_keyword or call.site.positional)[:1]:
            in_place.rebind(m, place, into, gathered)
    return data() if into else gathered if gathered.node else call.value("tensor")
