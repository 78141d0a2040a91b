"""Loss functions."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Assessed
from gradlint.analysis.domain.values import Const, Graph, Node, Value, unknown
from gradlint.analysis.libraries import building, generation, tensors
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core.facts import Fact

UNREDUCED = " of each"  # ends the name of such a loss's node


@effect("loss")
def _loss(m: Machine, call: LibraryCall) -> Value:
    return loss(m, call.fact, call.name, call.args, reduced=reduces(call))


@constructor("loss-around-model")
def _around_model(m: Machine, call: LibraryCall) -> None:
    """It holds the model that it is given, and layers of its own."""
    call.receiver.is_module = True
    building.add_library_children(m, call.receiver, call.site)
    for model in call.objects("model")[:1]:
        model.is_module = True
        building.attach(m, call.receiver, "model", model, call.site)


@effect("call-loss-around-model")
def _call_around_model(m: Machine, call: LibraryCall) -> Value:
    parts = dict(structure.children(call.receiver))
    value = m.call(parts.pop("model", unknown()), Arguments(call.site, call.args.values[:1]))
    for layer in parts.values():
        value = m.call(layer, Arguments(call.site, [value]))
    result = tensors.combine(m, "loss", [tensors.of(m, value, call.site)], call.site)
    return replace(result, scalar=True, is_loss=True)


def reduces(call: LibraryCall) -> bool:
    """The flag has another position in each loss function, but no other argument is a string."""
    return Const("none") not in call.args.values and call.given("reduction") != Const(False)


def loss(m: Machine, fact: Fact, name: str, args: Arguments, reduced: bool) -> Value:
    """A loss function. A cut in its target is no fault while the prediction may have a graph."""
    site, prediction = args.site, args.at(fact.places("prediction")) or unknown()
    first = tensors.of(m, prediction, site)
    rest = [tensors.of(m, each, site) for each in args.values if each is not prediction]
    if "labels" in fact.roles:  # class labels have no graph, unless they are known to
        rest = [each for each in rest if each.graph is not Graph.UNKNOWN]
    rest = [replace(each, node=each.node and Node("target", (each.node,))) for each in rest]
    name = name if reduced else name + UNREDUCED
    result = tensors.combine(m, "loss", [first, *(replace(each, cuts=()) for each in rest)], site, name)
    if m.ambient.off and m.is_training and result.node:
        m.record(Assessed(site, m.path, result.node.inputs))
    if first.graph is Graph.NONE and not first.cuts:
        result = tensors.combine(m, "loss", [first, *rest], site, name)
    elif max((each.graph for each in rest), default=Graph.NONE) is Graph.UNKNOWN:
        result = replace(result, cuts=tuple(replace(cut, sure=False) for cut in first.cuts))
    cuts = generation.stepped(result.cuts, site, "becomes a loss here")
    fed = generation.fed([first, *rest])
    return tensors.under_grad_mode(m, replace(result, cuts=cuts, fed=fed, scalar=reduced, is_loss=True), site)
