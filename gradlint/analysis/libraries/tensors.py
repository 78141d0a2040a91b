"""Tensor operations. Each gives its result a node, and so builds the graph that the checks walk."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradlint.analysis.domain import structure, windows
from gradlint.analysis.domain.joins import distinct_cuts, join, join_all
from gradlint.analysis.domain.marks import Accumulated, Altered, Called
from gradlint.analysis.domain.structure import carried, flattened
from gradlint.analysis.domain.values import (
    NONE,
    PLAIN,
    Cond,
    Const,
    Cut,
    Either,
    Grad,
    Graph,
    Map,
    Node,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.libraries import generation, gradients, in_place, partitions
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.events import CutKind
from gradlint.syntax import tree

CUTTING = {"detach": CutKind.DETACH, "step-function": CutKind.NO_DERIVATIVE, "draw": CutKind.SAMPLE}
LEAF = "torch.Tensor"  # the type of the source that stands for a tensor made to require grad

# Operands


def of(m: Machine, value: Value, site: tree.Node, depth: int = 3) -> Tensor:
    """A value as the operand of a computation. That is a use of any weight or `.grad` in it."""
    match value:
        case Tensor():
            return value
        case Const() | Cond():
            return PLAIN
        case Ref() if value.name.partition(".")[0] in ("torch", "math", "numpy"):  # a type, or a constant
            return PLAIN
        case Obj():
            return Tensor(value.graph, given=value.source is not Source.COMPUTED, node=_own_node(value, site))
        case Param():
            partitions.use(m, value, "compute", site)
            is_parameter = value.owner.is_module or not value.name or value.owner.parent is not None
            node = Node("weight", (), site, value.name, m.path, value.owner)
            return Tensor(Graph.LIVE if is_parameter else Graph.UNKNOWN, given=True, node=node)
        case Grad():
            gradients.use(m, value, site)
            return Tensor(Graph.UNKNOWN)
        case Either():
            joined = join_all(of(m, each, site, depth) for each in value.options if each != NONE)
            if isinstance(joined, Tensor):
                return joined
        case Seq() | Map() if depth:
            if held := structure.inside(value):
                return combine(m, "convert", [of(m, each, site, depth - 1) for each in held], site)
    return Tensor(Graph.UNKNOWN, node=Node("given", source=unknown()))


def node_of(m: Machine, value: Value, site: tree.Node) -> Node | None:
    return of(m, value, site).node


def nodes_in(m: Machine, values: Iterable[Value], site: tree.Node) -> tuple[Node, ...]:
    """The histories of some arguments, found without using them."""
    found: list[Node | None] = []
    # What may be None is not surely an input.
    for value in flattened([_maybe(each) if type(each) is Either else each for each in values]):
        if isinstance(value, Tensor):
            found.append(value.node)
        elif isinstance(value, Obj):
            found.append(_own_node(value.wraps or value, site))
        elif isinstance(value, Param):
            found.append(Node("weight", (), site, value.name, m.path, value.owner))
    return tuple(dict.fromkeys(filter(None, found)))


def _maybe(value: Either) -> Value:
    if NONE not in value.options:
        return value
    return Either(tuple(join(each, PLAIN) if isinstance(each, Tensor) else each for each in value.options))


def _own_node(value: Obj, site: tree.Node) -> Node | None:
    if value.node and not any(each.is_module for each in structure.lineage(value)):
        return value.node
    return None if value.graph is Graph.NONE else Node("given", site=site, source=value)


# Operations


def operate(m: Machine, name: str, operands: Sequence[Value], site: tree.Node) -> Value:
    kind = facts.of_operation(name)
    first = operands[0] if operands else NONE
    if kind in ("size", "metadata", "fresh"):
        for value in options(first):
            if isinstance(value, Grad):
                gradients.use(m, value, site)
            elif isinstance(value, Param) and kind == "size":
                partitions.use(m, value, "size", site)
        return PLAIN if kind == "fresh" else data()
    is_view = name in ("data", "detach") or (kind == "convert" and name != "clone")
    if is_view and isinstance(first, Param) and partitions.may_be_empty(m, first):
        # As empty as the weight, as in `p.data = p.data.float()`; it counts once the result is used.
        return replace(first, is_detached=True) if kind == "detach" else first
    if name in ("data", "detach") and isinstance(first, Param):  # one taken inside a gather stays whole
        weight = Tensor(Graph.LIVE, node=nodes_in(m, [first], site)[0])
        return severed(m, [weight], name, Cut(CutKind.DETACH, site), site)
    if kind in CUTTING and _is_of_an_empty_literal(site):
        return PLAIN
    if kind in CUTTING:
        cut = severed(m, operands, name, Cut(CUTTING[kind], site), site)
        return windows.passed_on(operands, cut) if kind == "detach" or name == "long" else cut
    inputs = [of(m, operand, site) for operand in operands]
    if facts.has_trait(name, "indexes"):  # an index has no graph, whatever unknown call has made it
        inputs[1:] = [each for each in inputs[1:] if each.graph is Graph.NONE]
    result = combine(m, kind, inputs, site, name, reduces=kind == "reduce" and len(operands) == 1)
    if kind in ("convert", "stack"):
        result = windows.passed_on(operands, result)
    if (name.endswith("_") and not name.endswith("__") and kind != "convert") or name == "setitem":
        in_place.write(m, name, first, result, site)
        # With gradients off, or through `.data`, a tensor keeps its place in the graph.
        return replace(result, node=inputs[0].node) if m.ambient.off and inputs else result
    # A conversion may return its operand itself.
    return result if kind == "convert" else under_grad_mode(m, result, site, facts.has_trait(name, "views"))


def with_item(m: Machine, holder: Value, item: Value, site: tree.Node) -> Value:
    """A new tensor that is filled with scalars is a stack of them."""
    result = operate(m, "setitem", [holder, item], site)
    if isinstance(holder, Tensor) and isinstance(item, Tensor) and isinstance(result, Tensor) and result.node:
        is_a_stack = not holder.node or (holder.node.effect, holder.node.name) == ("stack", "setitem")
        if is_a_stack and item.scalar and result.node is not holder.node:
            result.node.effect = "stack"
    return result


def _is_of_an_empty_literal(call: tree.Node) -> bool:
    """As `torch.tensor([])`. Any other list that looks empty may have been filled out of sight."""
    first = call.positional[0] if isinstance(call, tree.Call) and call.positional else None
    return isinstance(first, tree.Sequence) and not first.items


def severed(m: Machine, operands: Sequence[Value], name: str, cut: Cut, site: tree.Node) -> Tensor:
    """The result of an operation that passes no gradient."""
    result = combine(m, "convert", [of(m, each, site) for each in operands], site, name)
    cuts = tuple(replace(each, sure=True) for each in result.cuts)
    scalar = result.scalar or name == "item"
    node = result.node and replace(result.node, effect="cut", cut=cut, is_term=result.node.is_term or scalar)
    return Tensor(Graph.NONE, cuts, scalar=scalar, node=node)


def compared(m: Machine, operands: Sequence[Value], site: tree.Node) -> Value:
    inputs = [of(m, operand, site) for operand in operands]
    mask = severed(m, inputs, "compare", Cut(CutKind.NO_DERIVATIVE, site), site)
    cuts = distinct_cuts([cut for each in inputs for cut in each.cuts])
    return Tensor(Graph.NONE, cuts, node=mask.node) if cuts or mask.node else data()


def shown(m: Machine, value: Value, site: tree.Node) -> None:
    """A value is printed or formatted."""
    for option in options(value):
        if isinstance(option, Grad):
            gradients.use(m, option, site, bears_none=True)
        elif isinstance(option, Param):
            partitions.use(m, option, "compute", site)


def released(m: Machine, value: Value, site: tree.Node) -> Value:
    """`requires_grad` is switched off."""
    for node in nodes_in(m, [value], site):
        m.record(Altered(site, m.path, node, "detach"))
    return value


def made_leaf(m: Machine, value: Value, site: tree.Node) -> Tensor:
    """`requires_grad` is switched on: an input becomes live, but a finished loss stays cut off."""
    tensor = of(m, value, site)
    m.history.traits.add("makes-a-leaf")
    source = Obj(Source.BUILT, type=LEAF, site=site)
    is_term = tensor.scalar or tensor.is_loss or bool(tensor.node and tensor.node.is_term)
    node = Node("leaf", (tensor.node,) if tensor.node else (), site, "", m.path, source, is_term=is_term)
    if tensor.node or isinstance(site, tree.Attribute):  # else it has no other name yet
        m.record(Altered(site, m.path, tensor.node or node, "leaf", result=node))
    is_score = any(tensor.scalar or not cut.floats for cut in tensor.cuts)
    if tensor.terms or is_score or (tensor.cuts and tensor.is_loss):
        return replace(tensor, node=node)
    return Tensor(Graph.LIVE, node=node)


# Calls


def through_module(m: Machine, module: Obj, inputs: Sequence[Value], site: tree.Node) -> Value:
    """The output of a module that has parameters of its own."""
    node = Node("layer", nodes_in(m, inputs, site), site, module.type, m.path, module, m.ambient.off)
    m.record(Called(site, m.path, node, m.forward_began), module)
    if m.ambient.off:
        return Tensor(Graph.NONE, node=node)
    fed = generation.fed(carried(inputs))
    if fed or module.type.startswith("torch.nn."):
        return Tensor(Graph.LIVE, fed=fed, node=node)
    return Obj(Source.COMPUTED, Graph.LIVE, node=node)


def through_unknown(m: Machine, inputs: Sequence[Value], site: tree.Node, callee: Obj | None = None) -> Value:
    """The result of a call that may or may not add a graph of its own."""
    nodes, known = nodes_in(m, inputs, site), carried(inputs)
    node = None
    if callee or any(each.effect != "given" for each in nodes):
        node = Node("unknown", nodes, site, callee.label if callee else "", m.path, callee, m.ambient.off)
    if any(tensor.graph is Graph.LIVE for tensor in known):
        fed = generation.fed(known)
        return Tensor(Graph.LIVE, fed=fed, node=node) if fed else Obj(Source.COMPUTED, Graph.LIVE, node=node)
    cuts = distinct_cuts([replace(cut, sure=False) for tensor in known for cut in tensor.cuts])
    return Tensor(Graph.UNKNOWN, cuts, node=node) if cuts else Obj(Source.COMPUTED, node=node)


def under_grad_mode(m: Machine, result: Tensor, site: tree.Node, is_a_view: bool = False) -> Tensor:
    if not (off := m.ambient.off):
        return result
    if is_a_view and not any(each.cut for each in getattr(result.node, "inputs", ())):
        off = replace(off, is_inference=False)  # it is of the same sort as the tensor that it views
    node = result.node and replace(result.node, cut=off)
    if not node and off.is_inference:  # even a constant differs from others
        node = Node("fresh", (), site, path=m.path, cut=off)
    return Tensor(Graph.NONE, result.cuts, scalar=result.scalar, node=node)


def combine(
    m: Machine, kind: str, operands: Sequence[Tensor], site: tree.Node, name: str = "", reduces: bool = False
) -> Tensor:
    graph = max([Graph.NONE, *[operand.graph for operand in operands]])
    scalars = [each for each in operands if each.scalar]
    scalar = reduces or (
        bool(scalars)
        and (
            all(each.scalar or each.given or each == PLAIN for each in operands)
            or (kind in facts.SUMS and any(each.is_loss for each in scalars))
        )
    )
    is_loss = kind in facts.LINEAR and any(operand.is_loss for operand in operands)
    is_generated = any(each.cuts or each.terms or each.fed for each in operands)
    cuts, terms = generation.combined(m, kind, operands, site, name) if is_generated else ((), ())
    is_fed = is_generated and graph is Graph.LIVE
    fed = generation.fed(operands, kind not in facts.SUMS) if is_fed else frozenset()
    node = None
    if inputs := tuple([operand.node for operand in operands if operand.node]):
        node = Node(kind, inputs, site, name, m.path, is_term=scalar or is_loss or kind == "loss")
        if kind == "add" and not m.ambient.off and _adds_to_itself(inputs, site):
            m.record(Accumulated(site, m.path, node))
    return Tensor(graph, cuts, terms, fed, scalar, is_loss, node=node)


def _adds_to_itself(inputs: tuple[Node, ...], site: tree.Node) -> bool:
    """An entry of a dict whose key is not known may be any of them. An average is scaled first."""
    decayed = (
        node.inputs[0] if node.effect == "scale" and len(node.inputs) == 1 else node for node in inputs
    )
    earlier = (each for node in decayed for each in (node.inputs if node.effect == "join" else (node,)))
    return any(each.site is site and each.inputs for each in earlier)
