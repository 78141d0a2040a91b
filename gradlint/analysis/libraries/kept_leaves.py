"""A tensor that a new module has made to require grad. Only what its methods do with it tells what it is."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import Differentiation, GradRead, Optimizes, TriedOut
from gradlint.analysis.domain.summary import ANYTHING
from gradlint.analysis.domain.values import Func, Node, Obj, Tensor
from gradlint.analysis.libraries import tensors
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree


def try_out(m: Machine, module: Obj, site: tree.Node) -> None:
    """Run each method that may use one, on trial."""
    if "makes-a-leaf" not in m.history.traits:
        return
    for name, value in list(module.attrs.items()):
        if isinstance(name, str) and isinstance(value, Tensor) and _is_a_leaf(value.node):
            for method in structure.functions_of(module):
                node = method.node
                may_have_made_it = node.name == "__init__" or node in m.history.visits
                if node.name == "forward" or (name in node.words and not may_have_made_it):
                    m.record(_trial(m, module, name, method, site), module)


def _is_a_leaf(node: Node | None) -> bool:
    """Or is made of one alone, as by `to` or by a factor."""
    while node and node.effect != "leaf" and len(node.inputs) == 1 and not node.cut:
        node = node.inputs[0]
    return node is not None and node.effect == "leaf"


def _trial(m: Machine, module: Obj, name: str, method: Func, site: tree.Node) -> TriedOut:
    kept = module.attrs[name]
    with m.rehearsing(ANYTHING):
        result = m.call(replace(method, receiver=module), Arguments(method.node, spread=Obj()))
        outputs = tensors.nodes_in(m, [result], site)
        is_managed = any(map(m.history.every, (Optimizes, Differentiation, GradRead)))
        is_returned = getattr(kept, "node", None) in outputs and method.kind != "property"
        is_left_alone = module.attrs[name] is kept and not (is_managed or is_returned)
    return TriedOut(site, m.path, name, outputs, is_left_alone)
