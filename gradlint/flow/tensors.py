"""How graphs and cuts travel through tensor operations, up to the loss."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from gradlint.core import facts
from gradlint.core.events import CutKind, Site, Step
from gradlint.core.facts import Fact
from gradlint.flow import conditions, gradients, losses, models, paths, sharding
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.values import (
    NONE,
    PLAIN,
    Cond,
    Const,
    Cut,
    Either,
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
    distinct_cuts,
    join_all,
    options,
    unknown,
)
from gradlint.syntax import tree

LONGEST_WAY = 8
RETURNED = "returned from"


def of(m: Machine, value: Value, site: tree.Node, depth: int = 3) -> Tensor:
    """A value as the operand of a computation. That is a use of any weight or `.grad` in it."""
    match value:
        case Tensor():
            return value
        case Const() | Cond():
            return PLAIN
        case Obj():
            return Tensor(value.graph, given=value.source is not Source.COMPUTED)
        case Param():
            sharding.use(m, value, "compute", site)
            is_parameter = value.owner.is_module or not value.name or value.owner.parent is not None
            return Tensor(Graph.LIVE if is_parameter else Graph.UNKNOWN, given=True)
        case Grad():
            gradients.use(m, value, site)
            return Tensor(Graph.UNKNOWN)
        case Either():
            joined = join_all(of(m, each, site, depth) for each in value.options if each != NONE)
            return joined if isinstance(joined, Tensor) else Tensor(Graph.UNKNOWN)
        case Seq() | Map() if depth:
            inside = value.items.values if isinstance(value, Seq) else tuple(value.cells.values())
            if inside:
                return _combine(m, "convert", [of(m, each, site, depth - 1) for each in inside], site)
    return Tensor(Graph.UNKNOWN)


def carried(values: Iterable[Value], depth: int = 3) -> list[Tensor]:
    """The tensors among some values, found without using them."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, Obj) and value.graph is Graph.LIVE:
            found.append(Tensor(Graph.LIVE))
        elif isinstance(value, Either):
            found += carried(value.options, depth)
        elif isinstance(value, Seq | Map) and depth:
            found += carried(
                value.items.values if isinstance(value, Seq) else value.cells.values(), depth - 1
            )
    return found


def attribute(m: Machine, holder: Tensor | Param | Grad, name: str, site: tree.Node) -> Value:
    if isinstance(holder, Param):
        if name == "grad":
            return Grad(holder)
        if name == "requires_grad":
            return conditions.about(paths.Guard(holder.identity, "requires_grad"))
        if facts.of_attribute(name) == "partition-metadata":
            return conditions.about_deepspeed()
    if isinstance(holder, Tensor) and facts.of_attribute(name) == "model-output":
        return _output(holder, name)
    if isinstance(holder, Tensor) and name == "grad":
        return unknown()
    if isinstance(holder, Param) and facts.of_operation(name) == "compute" and name not in ("T", "mT"):
        return unknown()  # something that a library or the user has hung on it
    return operate(m, name, [holder], site)


def method(m: Machine, receiver: Tensor | Param | Grad | Obj, name: str, args: Arguments) -> Value:
    if name == "backward":
        return losses.backward(m, receiver, args.site)
    if isinstance(receiver, Param) and facts.of_attribute(name) == "gather-by-hand":
        m.ambient = replace(m.ambient, gathered=(*m.ambient.gathered, receiver))
        return NONE
    if isinstance(receiver, Grad) and name == "zero_":  # clearing what is already gone loses nothing
        gradients.use(m, receiver, args.site, only_clears=True)
        return receiver
    if name == "requires_grad_":
        wanted = args.values[0] if args.values else Const(True)
        if isinstance(receiver, Param):
            models.set_trainable(m, receiver, wanted, args.site)
            return receiver
        return receiver if wanted == Const(False) else made_leaf(of(m, receiver, args.site))
    if facts.of_operation(name) == "convert":  # the other arguments give only a type or shape
        return operate(m, name, [receiver], args.site)
    return function(m, name, replace(args, positional=[receiver, *args.positional]))


def function(m: Machine, name: str, args: Arguments) -> Value:
    operands = args.values
    match facts.of_operation(name), args.positional:
        case "stack", [Seq() as stacked, *_] if stacked.items.values:
            operands = list(stacked.items.values)
        case "metadata", [Grad() as tested] if name == "is_tensor":
            return conditions.has_grad(tested.parameter)
    result = operate(m, name, operands, args.site)
    is_leaf = args.keywords.get("requires_grad", Const(False)) != Const(False)
    return made_leaf(result) if is_leaf else result


def operate(m: Machine, name: str, operands: Sequence[Value], site: tree.Node) -> Value:
    effect = facts.of_operation(name)
    if effect in ("size", "metadata", "fresh"):
        for value in (option for operand in operands[:1] for option in options(operand)):
            if isinstance(value, Grad):
                gradients.use(m, value, site)
            elif isinstance(value, Param) and effect == "size":
                sharding.use(m, value, "size", site)
        return PLAIN if effect == "fresh" else data()
    if name in ("data", "detach") and isinstance(weight := operands[0] if operands else None, Param):
        return _weight_data(m, weight, site)
    is_cast = effect == "convert" and name != "clone"
    if is_cast and operands and isinstance(operands[0], Param) and sharding.may_be_empty(m, operands[0]):
        return operands[0]  # as in `p.data = p.data.float()`; it counts once the result is used
    tensors = [of(m, operand, site) for operand in operands]
    result = _combine(m, effect, tensors, site, name)
    if effect == "reduce":
        result = replace(result, scalar=len(operands) == 1 or result.scalar)
    if effect == "detach":
        return _detached(m, replace(result, scalar=name == "item" or result.scalar), site, CutKind.DETACH)
    if effect == "convert" or name.endswith("_") or name in ("forward", "setitem"):
        return result  # these may return their operand itself, graph and all, even with gradients off
    return result if m.ambient.grad else _detached(m, result, site, CutKind.NO_GRAD)


def compared(m: Machine, operands: Sequence[Value], site: tree.Node) -> Value:
    cuts = [cut for operand in operands for cut in of(m, operand, site).cuts if cut.kind is CutKind.GENERATE]
    return Tensor(Graph.NONE, distinct_cuts(cuts)) if cuts else data()


def shown(m: Machine, value: Value, site: tree.Node) -> None:
    """A value is printed or formatted."""
    for option in options(value):
        if isinstance(option, Grad):
            gradients.use(m, option, site, bears_none=True)
        elif isinstance(option, Param):
            sharding.use(m, option, "compute", site)


def through_module(m: Machine, inputs: Iterable[Value], site: tree.Node) -> Value:
    """The output of a module that has parameters of its own."""
    if not m.ambient.grad:
        return Tensor(Graph.NONE, (Cut(site, CutKind.NO_GRAD, m.path),))
    fed = _fed(carried(inputs))
    return Tensor(Graph.LIVE, fed=fed) if fed else Obj(Source.COMPUTED, Graph.LIVE)


def through_unknown(m: Machine, inputs: Iterable[Value]) -> Value:
    """The result of a call that may or may not add a graph of its own."""
    tensors = carried(inputs)
    if any(tensor.graph is Graph.LIVE for tensor in tensors):
        return Tensor(Graph.LIVE, fed=fed) if (fed := _fed(tensors)) else Obj(Source.COMPUTED, Graph.LIVE)
    cuts = [
        replace(cut, sure=False) for tensor in tensors for cut in tensor.cuts if cut.kind is CutKind.GENERATE
    ]
    return Tensor(Graph.UNKNOWN, distinct_cuts(cuts)) if cuts else unknown()


def loss(m: Machine, fact: Fact, args: Arguments, reduced: bool) -> Value:
    """A loss function. A cut in its target is no fault while the prediction may have a graph."""
    site, prediction = args.site, args.role(fact, "prediction") or unknown()
    first, rest = (
        of(m, prediction, site),
        [of(m, each, site) for each in args.values if each is not prediction],
    )
    if "labels" in fact.roles:  # class labels have no graph, unless they are known to
        rest = [each for each in rest if each.graph is not Graph.UNKNOWN]
    result = _combine(m, "compute", [first, *(replace(each, cuts=()) for each in rest)], site)
    if first.graph is Graph.NONE and not first.cuts:
        result = _combine(m, "compute", [first, *rest], site)
    elif max((each.graph for each in rest), default=Graph.NONE) is Graph.UNKNOWN:
        result = replace(result, cuts=tuple(replace(cut, sure=False) for cut in first.cuts))
    cuts = _stepped(result.cuts, site, "becomes a loss here")
    result = replace(result, cuts=cuts, fed=_fed([first, *rest]), scalar=reduced, is_loss=True)
    return result if m.ambient.grad else _detached(m, result, site, CutKind.NO_GRAD)


def returned(value: Value, site: tree.Node, function_name: str) -> Value:
    if not (isinstance(value, Tensor) and (value.cuts or value.terms) and function_name):
        return value
    says = f"{RETURNED} `{function_name}`"
    return replace(value, cuts=_stepped(value.cuts, site, says), terms=_stepped(value.terms, site, says))


def changes_in_place(value: Value) -> bool:
    """Whether a value may be a tensor whose graph an in-place operation would change."""
    is_data = isinstance(value, Obj) and value.graph is Graph.NONE
    return (
        is_data
        or isinstance(value, Tensor)
        or (isinstance(value, Either) and any(map(changes_in_place, value.options)))
    )


def made_leaf(value: Value) -> Value:
    """`requires_grad` is switched on: an input becomes live, but a finished loss stays cut off."""
    if isinstance(value, Tensor):
        is_score = any(
            cut.kind is CutKind.GENERATE and (value.scalar or not cut.floats) for cut in value.cuts
        )
        if value.terms or is_score or (value.cuts and value.is_loss):
            return value
    return Tensor(Graph.LIVE)


def _weight_data(m: Machine, weight: Param, site: tree.Node) -> Value:
    """A view of a partitioned weight is as empty as the weight; one taken inside a gather stays whole."""
    return (
        weight
        if sharding.may_be_empty(m, weight)
        else Tensor(Graph.NONE, (Cut(site, CutKind.DETACH, m.path),))
    )


def _output(holder: Tensor, name: str) -> Tensor:
    """A field of a model's output."""
    is_loss = name == "loss"
    if holder.graph is Graph.UNKNOWN and not any(cut.sure for cut in holder.cuts):
        # Only a model's output has such a field, so the unknown call was a forward pass.
        return Tensor(Graph.LIVE if holder.cuts else Graph.UNKNOWN, scalar=is_loss, is_loss=is_loss)
    cuts = tuple(replace(cut, floats=True) for cut in holder.cuts)
    return replace(holder, cuts=cuts, scalar=is_loss, is_loss=is_loss)


def _detached(m: Machine, tensor: Tensor, site: tree.Node, kind: CutKind) -> Tensor:
    cuts = tuple(replace(cut, sure=True) if kind is CutKind.DETACH else cut for cut in tensor.cuts)
    if tensor.graph is Graph.LIVE:
        cuts = (Cut(site, kind, m.path),)
    return Tensor(Graph.NONE, cuts, scalar=tensor.scalar)


def _combine(m: Machine, effect: str, operands: Sequence[Tensor], site: tree.Node, name: str = "") -> Tensor:
    graph = max((operand.graph for operand in operands), default=Graph.NONE)
    is_linear = effect in facts.LINEAR
    scalar = all(each.scalar or each == PLAIN or each.given for each in operands) and any(
        o.scalar for o in operands
    )
    scalar = scalar or (
        effect in facts.SUMS and any(operand.scalar and operand.is_loss for operand in operands)
    )
    is_loss = is_linear and any(operand.is_loss for operand in operands)
    cuts: list[Cut] = []
    terms: list[Cut] = []
    for position, operand in enumerate(operands):
        if not (operand.cuts or operand.terms):
            continue
        others = [
            other for n, other in enumerate(operands) if n != position and other.graph is not Graph.NONE
        ]
        divides = name.startswith("div") and position > 0
        if is_linear and not divides and (effect != "scale" or all(_is_factor(other) for other in others)):
            terms += operand.terms
        for cut in operand.cuts:
            if paths.contradicts(cut.path, m.path):
                continue
            if (
                not cut.sure
                and not cut.floats
                and effect not in facts.SUMS
                and _is_reweighted(operand, operands)
            ):
                continue
            rivals = [o for o in others if not any(cut.site is each.site and each.sure for each in o.cuts)]
            if not rivals:
                cuts.append(cut)
            elif cut.kind is CutKind.GENERATE:
                terms += _as_term(cut, operand, rivals, effect, site)
                cuts += _beside_unknown(cut, operand, rivals)
    fed = _fed(operands, with_cuts=effect not in facts.SUMS) if graph is Graph.LIVE else frozenset()
    return Tensor(graph, distinct_cuts(cuts), distinct_cuts(terms), fed, scalar, is_loss)


def _is_reweighted(operand: Tensor, operands: Sequence[Tensor]) -> bool:
    """An unknown function of sampled tokens, times their reward, is a policy's log-probability."""
    return any(other is not operand and other.cuts for other in operands)


def _is_factor(tensor: Tensor) -> bool:
    return tensor.given and tensor.graph is Graph.UNKNOWN


def _as_term(
    cut: Cut, operand: Tensor, rivals: list[Tensor], effect: str, site: tree.Node
) -> tuple[Cut, ...]:
    """A cut value that is added to one with a graph is a dead term, if the two are scalars."""
    if effect not in facts.SUMS or (cut.floats and any(cut.site in rival.fed for rival in rivals)):
        return ()  # the second is a constant that belongs to the live term, as a teacher's entropy does
    if not (operand.scalar or any(rival.scalar for rival in rivals)):
        if effect != "add":
            return ()  # a baseline, or old log-probabilities
        cut = replace(cut, sure=False)
    return _stepped((cut,), site, "added to the loss here")


def _beside_unknown(cut: Cut, operand: Tensor, rivals: list[Tensor]) -> tuple[Cut, ...]:
    """Whether the result may still have no graph, though another operand may have one."""
    if any(rival.graph is Graph.LIVE for rival in rivals):
        return ()
    is_weighted = operand.scalar and all(map(_is_factor, rivals))
    if not cut.floats and not is_weighted:
        return ()  # token ids, and what is made of them, serve as indices, masks and rewards
    return (replace(cut, sure=False),)


def _fed(tensors: Sequence[Tensor], with_cuts: bool = True) -> frozenset[Site]:
    used = (cut.site for tensor in tensors for cut in tensor.cuts if cut.floats and with_cuts)
    return frozenset(used).union(*(tensor.fed for tensor in tensors))


def _stepped(cuts: tuple[Cut, ...], site: tree.Node, says: str) -> tuple[Cut, ...]:
    def stepped(cut: Cut) -> Cut:
        is_new = len(cut.way) < LONGEST_WAY and all(step.message != says for step in cut.way)
        return replace(cut, way=(*cut.way, Step(site, says))) if is_new else cut

    return tuple(map(stepped, cuts))
