"""Library calls whose result has no graph: samples, metrics, pipelines and new tensors made of old ones."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.marks import Scored
from gradlint.analysis.domain.structure import carried
from gradlint.analysis.domain.values import (
    NONE,
    Cut,
    Func,
    Generated,
    Graph,
    Node,
    Obj,
    Seq,
    Tensor,
    Value,
    data,
)
from gradlint.analysis.libraries import kinds, partitions, tensors
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.syntax import tree

PARAMETERS = object()  # of a distribution
MODEL = object()  # of a pipeline


@effect("rewrap")
def _rewrap(m: Machine, call: LibraryCall) -> Value:
    """Some constructors keep the graph of one tensor, but none keeps that of a list of them."""
    given = call.args.values[0] if call.args.values else NONE
    keeps = "keeps-one-tensor" in call.fact.traits and not isinstance(given, Seq)
    result = tensors.operate(m, "contiguous" if keeps else "tensor", [given], call.site)
    is_leaf = call.is_set("trainable")
    return tensors.made_leaf(m, result, call.site) if is_leaf else result


@effect("sever")
def _sever(m: Machine, call: LibraryCall) -> Value:
    return tensors.operate(m, "numpy", call.args.values[:1], call.site)


@constructor("distribution")
def _distribution(m: Machine, call: LibraryCall) -> None:
    call.receiver.attrs[PARAMETERS] = tensors.operate(m, "distribution", call.args.values, call.site)
    call.receiver.node = tensors.node_of(m, call.receiver.attrs[PARAMETERS], call.site)


@effect("sample")
def _sample(m: Machine, call: LibraryCall) -> Value | None:
    if PARAMETERS not in call.receiver.attrs:
        return None
    is_smooth = facts.has_trait(call.receiver.type, "rsample")
    cut = Cut(CutKind.SAMPLE if is_smooth else CutKind.NO_DERIVATIVE, call.site)
    return tensors.severed(m, [call.receiver.attrs[PARAMETERS]], call.name, m.ambient.off or cut, call.site)


@effect("score")
def _score(m: Machine, call: LibraryCall) -> Value | None:
    if PARAMETERS not in call.receiver.attrs:
        return None
    if call.args.values:
        m.record(Scored(call.site, m.path, call.receiver.node))
    score = tensors.operate(m, call.name, [call.receiver.attrs[PARAMETERS], *call.args.values], call.site)
    if isinstance(score, Tensor) and score.node:
        score.node.maker = call.receiver
    return score


@effect("metric")
def metric(m: Machine, call: LibraryCall) -> Value:
    result = tensors.severed(m, call.args.values, call.name, Cut(CutKind.METRIC, call.site), call.site)
    return replace(result, scalar=True)


@constructor("metric-class", "pipeline")
def _callable(m: Machine, call: LibraryCall) -> None:
    call.receiver.attrs.update(call.args.keywords)
    if modules := [each for each in call.objects("model") if each.is_module]:
        call.receiver.attrs[MODEL] = modules[0]


@effect("inference-call")
def inference_call(m: Machine, call: LibraryCall) -> Value | None:
    """A call that switches grad mode off for itself, and for the callbacks that it is given."""
    fact, args = call.fact, call.args
    if fact.keywords and not (call.receiver.type or any(name in fact.keywords for name in args.keywords)):
        return None
    says = "this call runs with gradients off"
    cut = Cut(CutKind.INFERENCE_CALL, call.site, "inference" in fact.traits, says)
    if isinstance(callback := call.given("callback"), Func):
        with m.under(replace(m.ambient, off=replace(cut, kind=CutKind.NO_GRAD))):
            m.call(callback, Arguments(call.site, spread=data()))
    inputs = tensors.nodes_in(m, args.values, call.site)
    source = call.receiver.attrs.get(MODEL, call.receiver)
    if not (isinstance(source, Obj) and (source.is_module or source.cls)):
        source = Obj(type=call.receiver.type)
    generated = tuple(replace(c, sure=False) for each in carried(args.values) for c in each.cuts)
    node = Node("layer", inputs, call.site, call.name, m.path, source, cut)
    return Tensor(Graph.NONE, generated, node=node)


@effect("generate")
def _generate(m: Machine, call: LibraryCall) -> Value:
    """Anything may have a method of this name, so it takes a library's model or keywords to be sure."""
    args = call.args
    recognised = kinds.is_pretrained(call.receiver) or any(n in call.fact.keywords for n in args.keywords)
    site = args.site.function if isinstance(args.site, tree.Call) else args.site
    partitions.call(m, call.receiver, site)
    if not recognised and any(tensor.graph is Graph.LIVE for tensor in carried(args.values)):
        return tensors.through_unknown(m, args.values, args.site, call.receiver)
    node = None if recognised else tensors.node_of(m, call.receiver, args.site)
    return Tensor(Graph.NONE, (Generated(site, m.path, recognised),), node=node)


@effect("to-text")
def _to_text(m: Machine, call: LibraryCall) -> Value:
    tokens = carried(call.args.values)
    text = tensors.severed(m, tokens, call.name, Cut(CutKind.NO_DERIVATIVE, call.site), call.site)
    return Tensor(Graph.NONE, tuple(cut for each in tokens for cut in each.cuts), node=text.node)
