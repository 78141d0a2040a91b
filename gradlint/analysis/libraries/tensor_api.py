"""A tensor's attributes and methods, and torch's functions of the same names."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.marks import Altered, FieldRead, Zeroed
from gradlint.analysis.domain.values import (
    NONE,
    PLAIN,
    Const,
    Grad,
    Graph,
    Node,
    Obj,
    Param,
    Ref,
    Seq,
    Tensor,
    Value,
    unknown,
)
from gradlint.analysis.libraries import autograd, freezing, gradients, in_place, kinds, rebinding, tensors
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python import conditions
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import tree


def attribute(m: Machine, holder: Tensor | Param | Grad, name: str, site: tree.Node) -> Value:
    if isinstance(holder, Param):
        if name == "grad":
            return Grad(holder, site)
        if name == "requires_grad":
            return conditions.about(paths.Guard(holder.identity, "requires_grad"))
        if facts.of_attribute(name) == "partition-metadata":
            return kinds.about_deepspeed()
        if facts.of_operation(name) == "compute" and name not in ("T", "mT"):
            return unknown()  # something that a library or the user has hung on it
    if isinstance(holder, Grad) and name == "data":
        return holder
    if isinstance(holder, Tensor):
        if holder.node and name in facts.words("model-output"):
            m.record(FieldRead(site, m.path, holder.node, name))
        if facts.of_attribute(name) == "model-output":
            return _output(holder, name)
        if name == "data" and _is_packed(holder.node):
            return tensors.operate(m, "contiguous", [holder], site)
        if name == "grad":
            return gradients.of_tensor(m, holder.node, site, is_constant=holder == PLAIN)
        if name in ("requires_grad", "grad_fn") and m.ambient.off and holder.node and holder.node.cut:
            return NONE if name == "grad_fn" else Const(False)
        if name == "requires_grad":
            return conditions.about(paths.TermFilter(object()))
    if name != "data" and facts.of_operation(name) in tensors.CUTTING:
        name = "index"  # a field of a record, such as `images.tensor`
    return tensors.operate(m, name, [holder], site)


def _is_packed(node: Node | None, depth: int = 4) -> bool:
    """Whether it may be a `PackedSequence`, whose `data` is a field. A recurrent layer passes one on."""
    if not (node and depth):
        return False
    passes_it_on = node.effect in ("layer", "unknown", "join") or node.name == "index"
    return facts.has_trait(f"torch.nn.utils.rnn.{node.name}", "packs") or (
        passes_it_on and any(_is_packed(each, depth - 1) for each in node.inputs)
    )


def method(m: Machine, receiver: Tensor | Param | Grad | Obj, name: str, args: Arguments) -> Value:
    site = args.site
    if name == "backward" and (fact := facts.for_method(name)):
        return autograd.called_backward(m, receiver, fact, args)
    if isinstance(receiver, Param) and facts.of_attribute(name) == "gather-by-hand":
        m.ambient = replace(m.ambient, gathered=(*m.ambient.gathered, receiver))
        return NONE
    if isinstance(receiver, Grad) and name == "zero_":  # clearing what is already gone loses nothing
        gradients.use(m, receiver, site, only_clears=True)
        m.record(Zeroed(site, m.path, None))
        return receiver
    if name in ("retain_grad", "detach_") and not isinstance(receiver, (Param, Grad)):
        for node in tensors.nodes_in(m, [receiver], site):
            if not (node.cut and name == "retain_grad" and m.is_in_a_try):  # the program expects it to raise
                m.record(Altered(site, m.path, node, name.partition("_")[0], m.ambient.off))
    if name == "detach_" and not isinstance(receiver, (Param, Grad)):
        return tensors.operate(m, "detach", [receiver], site)
    if name == "requires_grad_":
        wanted = args.values[0] if args.values else Const(True)
        if isinstance(receiver, Param):
            freezing.set_trainable(m, receiver, wanted, site)
            return receiver
        return (
            tensors.released(m, receiver, site)
            if wanted == Const(False)
            else tensors.made_leaf(m, receiver, site)
        )
    if name == "type" and casts_to_integers(args):
        return tensors.operate(m, "long", [receiver], site)
    if facts.of_operation(name) == "convert":  # the other arguments give only a type or shape
        if casts_to_integers(args):
            name = "long"
        elif isinstance(receiver, Param) and _converts_nothing(receiver, name, args):
            return receiver
        return tensors.operate(m, name, [receiver], site)
    return function(m, name, Arguments(site, [receiver, *args.positional], args.keywords, args.spread))


def casts_to_integers(args: Arguments) -> bool:
    types = (value.name.rpartition(".")[2] for value in args.values if isinstance(value, Ref))
    return any(facts.of_attribute(name) == "integer-type" for name in types)


def _converts_nothing(parameter: Param, name: str, args: Arguments) -> bool:
    """A new parameter is made of single-precision floats, on the CPU unless it is given a device."""
    made = tree.descend([parameter.site]) if isinstance(parameter.site, tree.Call) else ()
    calls = (each for each in made if isinstance(each, tree.Call))
    if any(each.method in ("to", "cuda") or "device" in dict(each.keywords) for each in calls):
        return name in ("to", "cuda", "float", "contiguous")
    return name in ("cpu", "float", "contiguous") or (name == "to" and args.values == [Const("cpu")])


@effect("operation")
def _operation(m: Machine, call: LibraryCall) -> Value:
    args = call.args
    if call.name.endswith(".load"):  # a file may hold a whole model
        return rebinding.unshared()
    if flag := call.given("in-place"):
        args = replace(args, keywords=args.keywords | {"inplace": flag})
    return function(m, call.name.rpartition(".")[2], args)


def function(m: Machine, name: str, args: Arguments) -> Value:
    operands, kind = args.values, facts.of_operation(name)
    if kind == "metadata" and (fact := facts.for_operation(name)):
        m.history.traits.update(fact.traits)
    match kind, args.positional:
        case "stack", [Seq() as stacked, *_] if stacked.items.values:
            operands = list(stacked.items.values)
        case "metadata", [Grad() as tested] if name == "is_tensor":
            return conditions.has_grad(tested.parameter)
        case "detach", [first, *_]:
            operands = [first]
    result = tensors.operate(m, name, operands, args.site)
    if args.keywords.get("inplace") == Const(True) and operands:
        in_place.write(m, name, operands[0], result, args.site)
    is_numbered = any(isinstance(each, Const) for each in args.positional[1:2])
    along_an_axis = is_numbered or "dim" in args.keywords or "axis" in args.keywords
    if kind == "sort" or (kind == "extreme" and along_an_axis):
        return sequence([result, tensors.operate(m, "argsort", operands[:1], args.site)])
    is_leaf = args.keywords.get("requires_grad", Const(False)) != Const(False)
    return tensors.made_leaf(m, result, args.site) if is_leaf else result


def _output(holder: Tensor, name: str) -> Tensor:
    """A field of a model's output."""
    is_loss = name == "loss"
    node = (
        holder.node and Node("loss", (holder.node,), holder.node.site, is_term=True)
        if is_loss
        else holder.node
    )
    if holder.graph is Graph.UNKNOWN and not any(cut.sure for cut in holder.cuts):
        # Only a model's output has such a field, so the unknown call was a forward pass.
        return Tensor(
            Graph.LIVE if holder.cuts else Graph.UNKNOWN, scalar=is_loss, is_loss=is_loss, node=node
        )
    cuts = tuple(replace(cut, floats=True) for cut in holder.cuts)
    return replace(holder, cuts=cuts, scalar=is_loss, is_loss=is_loss, node=node)
