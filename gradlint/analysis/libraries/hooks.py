"""What torch calls by itself: forward hooks, and the `backward` of a Function but not of a Module."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.code import nodes_with
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.marks import BadHook, Hooked
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    NONE,
    Cells,
    Func,
    Graph,
    Map,
    Node,
    Obj,
    Seq,
    Tensor,
    Value,
    options,
)
from gradlint.analysis.libraries import kinds, tensors
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import tree


def add(m: Machine, module: Obj, hook: Value, site: tree.Node, takes_keywords: bool) -> None:
    """A part that cannot be told from the others is taken to run whenever its model does."""
    m.mark(structure.lineage(module)[0], Hooked(site, m.path, module, hook, takes_keywords))


def run_forward(m: Machine, module: Obj, args: Arguments, output: Value) -> None:
    for hooked in m.marks(structure.lineage(module)[0], Hooked):
        if module not in structure.lineage(hooked.part):
            continue
        keywords = [Map(Cells(args.keywords.items()))] if hooked.takes_keywords else []
        given = [hooked.part, sequence(args.positional), *keywords, output]
        m.call(hooked.hook, Arguments(args.site, given))


def try_backward(m: Machine, backward: Func, holder: Obj) -> None:
    """Run a `backward` that nothing in the project calls, on a gradient."""
    forward = backward.owner.cells.get("forward") if backward.owner else None
    parameters = backward.node.parameters
    if not isinstance(forward, Func) or len(parameters) < 2:
        return
    is_a_function = kinds.effect_of(holder.type) == "function"
    is_spare = facts.has_trait(holder.type, "no-backward-hook") and "backward" not in backward.node.words
    if not (is_a_function or is_spare):
        return  # it is given losses, or anything else
    incoming = Node("gradient")
    gradients = [Tensor(Graph.NONE, node=incoming)] * (len(parameters) - 1)
    result = m.call(replace(backward, receiver=Obj()), Arguments(backward.node, list(gradients)))
    if not m.last_return:
        return
    if is_a_function:
        has_context = bool(backward.owner and not backward.owner.defines("setup_context"))
        inputs = sum(not (p.kind or p.default) for p in forward.node.parameters)
        inputs -= has_context + (forward.kind == "classmethod")
        returned = [_length(option) or inputs for option in options(result)]
        # One that gives only None has results such as indices, which autograd never comes to.
        gives_any = any(each != NONE for each in flattened([result]))
        is_for_export = bool(backward.owner and backward.owner.defines("symbolic"))
        if gives_any and not is_for_export and max(returned) < inputs:
            words = ("inputs", str(inputs)), ("gradients", str(max(returned)))
            m.record(BadHook(m.last_return, m.path, "too-few", words))
    elif results := tensors.nodes_in(m, [result], backward.node):
        every_call = (
            n for n in nodes_with(m.code, backward.scope.module.file, "backward") if isinstance(n, tree.Call)
        )
        if not any(n.method == "backward" and n.positional for n in every_call):
            is_sure = not _may_be_for_its_callers(backward, results)
            m.record(BadHook(backward.node, m.path, "never-called", is_sure=is_sure))


def _may_be_for_its_callers(backward: Func, results: tuple[Node, ...]) -> bool:
    """In other files. It overrides a method of the project's, or ends in a call, as a flow's inverse does."""
    ancestors = backward.owner.ancestors if backward.owner else []
    return any("backward" in each.cells for each in ancestors) or any(each.source for each in results)


def _length(result: Value) -> int | None:
    if isinstance(result, Seq):
        return len(result.items.values) if result.items.exact else None
    return 1 if isinstance(result, Tensor) else None
