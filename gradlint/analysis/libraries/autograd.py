"""Grad mode, and the calls that differentiate."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import amounts, paths
from gradlint.analysis.domain.marks import BackwardPass, Divided, Futile, GradCall, Scaled
from gradlint.analysis.domain.values import NONE, Const, Cut, Graph, Manager, Node, Obj, Source, Tensor, Value
from gradlint.analysis.libraries import generation, optimizers, scalers, spare_sums, tensors
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python import conditions
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core.events import Certainty, CutKind, Step
from gradlint.core.facts import Fact
from gradlint.syntax import tree

BACKWARD = "back-propagated here"


@effect("grad-off")
def _grad_off(m: Machine, call: LibraryCall) -> Value:
    if call.flag("enabled", default=True) is not True:
        return Manager(grad=True)
    is_inference = "inference" in call.fact.traits
    return Manager(grad=Cut(CutKind.NO_GRAD, call.site, is_inference), keeps_inference=not is_inference)


@effect("grad-on")
def _grad_on(m: Machine, call: LibraryCall) -> Value:
    """An immediate one is a statement as well as a context manager; `with` restores what came before."""
    is_off = call.flag("enabled", default=True) is False
    off = Cut(CutKind.NO_GRAD, call.site) if is_off else None
    if "immediate" not in call.fact.traits:
        return Manager(grad=off or True, keeps_inference=True)
    if m.ambient.off and m.ambient.off.is_inference:
        return Manager()
    if not (off or m.ambient.off) and call.flag("enabled", default=True):
        m.record(Futile(call.site, m.path, "enabled"))
    m.ambient = replace(m.ambient, off=off)
    return Manager(grad=off or True)


@effect("asks-grad-mode")
def _asks_grad_mode(m: Machine, call: LibraryCall) -> Value:
    return Const(False) if m.ambient.off else conditions.about(paths.TRAINING)


@effect("backward")
def _backward(m: Machine, call: LibraryCall) -> Value | None:
    loss, receiver = call.given("loss"), call.receiver
    if m.ambient.off and loss and "forward" in receiver.parts and not receiver.type:
        return None  # a transform and its inverse
    by = "accelerate" if "steps" in call.fact.traits else "engine"
    if loss is None or loss == NONE or receiver.graph is Graph.LIVE:
        loss, by = receiver, "tensor"
    elif "plain" in call.fact.traits:
        by = "tensor"
    elif not (receiver.is_module or receiver.type):  # it may be a tensor, and the argument its gradient
        is_constant = isinstance(loss, Tensor) and loss.graph is Graph.NONE and not (loss.scalar or loss.cuts)
        if receiver.node or is_constant:
            loss = tensors.through_unknown(m, [receiver, loss], call.site)
    called_backward(m, loss, call.fact, call.args, by, receiver if by == "engine" else None)
    if passes := receiver.attrs.get(optimizers.ACCUMULATES):
        m.record(Divided(call.site, m.path, amounts.factors(passes)))
    if optimizers.SCALES in receiver.attrs:
        m.record(Scaled(call.site, m.path))
    return NONE


@effect("differentiate")
def _differentiate(m: Machine, call: LibraryCall) -> Value:
    node = tensors.node_of(m, call.value("loss"), call.site)
    if not (m.ambient.off and m.is_in_a_try):  # the program expects it to raise
        retains = _retains(call.fact, call.args)
        m.record(GradCall(call.site, m.path, node, "differentiated here", retains, m.ambient.off))
    if call.flag("creates", default=False) is False:
        loss = Tensor(Graph.UNKNOWN, node=node and Node("gradient", (node,)))
        return tensors.severed(m, [loss], call.name, Cut(CutKind.GRADIENT, call.site), call.site)
    if node and not m.ambient.off and call.flag("creates", default=False):
        # It leads back through the same layers.
        return Obj(Source.COMPUTED, Graph.LIVE, node=Node("compute", (node,), call.site, call.name, m.path))
    return tensors.through_unknown(m, call.args.values, call.site, Obj(Source.COMPUTED))


def _retains(fact: Fact, args: Arguments) -> bool:
    """Whatever wraps `backward` passes torch's keywords on, so a fact need not name them."""
    flag = args.at(fact.places("retains")) or args.keywords.get("retain_graph", NONE)
    if flag == NONE:
        flag = args.at(fact.places("creates")) or args.keywords.get("create_graph", NONE)
    is_of_an_old_torch = "retain_variables" in args.keywords
    return bool(args.spread) or is_of_an_old_torch or flag not in (NONE, Const(False))


def called_backward(
    m: Machine, loss: Value, fact: Fact, args: Arguments, by: str = "tensor", engine: Obj | None = None
) -> Value:
    """One that names its `inputs` leaves the rest of the graph alone, and so may not free it."""
    is_partial = (args.at(fact.places("inputs")) or args.keywords.get("inputs", NONE)) != NONE
    retains, site = is_partial or _retains(fact, args), args.site
    is_of_a_scalar = by != "tensor" or args.at((0, "gradient")) in (None, NONE, loss)
    if isinstance(loss, Obj) and loss.node and loss.node.effect == "unknown" and not loss.parent:
        loss.node.is_term = True  # by its use
    spare_sums.note(m, loss, site, m.frames)
    return backward(m, loss, site, BACKWARD, by, retains, is_partial, engine, is_of_a_scalar)


def backward(
    m: Machine,
    loss: Value,
    site: tree.Node,
    says: str,
    by: str,
    retains: bool = False,
    is_partial: bool = False,
    engine: Obj | None = None,
    is_of_a_scalar: bool = True,
) -> Value:
    tensor = tensors.of(m, loss, site)
    generation.report(m, tensor, Step(site, says), Certainty.ALWAYS)
    node = tensor.node and scalers.before_scaling(m, tensor.node)
    if isinstance(loss, Obj) and node and node is loss.node and node.effect == "unknown":
        _learn_scalar(m, loss, node, site)
    off = m.ambient.off
    how = by, engine, is_partial, is_of_a_scalar, m.is_in_a_try
    m.mark(m.world, BackwardPass(site, m.path, node, says, retains, off, *how))
    return NONE


def _learn_scalar(m: Machine, loss: Obj, call: Node, site: tree.Node) -> None:
    """By its use, an unknown result is a loss. A part of one needs a node apart from its siblings'."""
    if loss.parent:
        loss.node = Node("convert", (call,), site, path=m.path, is_term=True)
    else:
        call.is_term = True
