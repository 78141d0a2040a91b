"""Fixes that change a name, or wrap an expression."""

from __future__ import annotations

import re

import libcst as cst

from gradlint.checks.faults import Fault
from gradlint.core import facts
from gradlint.core.finding import Edit
from gradlint.fixes import names
from gradlint.fixes.code import Files, ParsedChunk, called, expect, require
from gradlint.fixes.proposal import Proposal


def reparameterize(files: Files, fault: Fault) -> Proposal:
    place = files.at(fault.site)
    method = expect(expect(place.node, cst.Call).func, cst.Attribute)
    require(method.attr.value == "sample")
    # A variable may hold another distribution on another path.
    discrete = (fact for fact in facts.with_effect("distribution") if "rsample" not in fact.traits)
    classes = "|".join(name.rpartition(".")[2].lstrip("*") for fact in discrete for name in fact.calls)
    require(called(method.value) in facts.words("distribution") or not place.code.file.mentions(classes))
    return Proposal("rsample", [place.code.replace(method.attr, "rsample")])


def module_list(files: Files, fault: Fault) -> Proposal:
    require(fault.message == "container" and fault.is_clear_cut)
    target = files.at(fault.site)
    code, assign = target.code, expect(target.outer.outer.node, cst.Assign)
    require(len(assign.targets) == 1 and isinstance(assign.value, cst.List | cst.ListComp))
    # It is assigned once, and used in no way that only a list allows.
    name = re.escape(expect(target.node, cst.Attribute).attr.value)
    require(sum(len(re.findall(rf"\.{name}\s*=[^=]", each.text)) for each in code.file.chunks) == 1)
    as_list = rf"\.{name}\s*([+*][^=]|\.(?!append|extend|insert)\w)|\+\s*[\w.]+\.{name}\b(?![\[(])"
    require(not code.file.mentions(as_list))
    container, imports = names.spelling(target, "torch.nn.ModuleList")
    return Proposal("module-list", [*imports, *_wrap(code, assign.value, f"{container}(", ")")])


def freeze(files: Files, fault: Fault) -> Proposal:
    place = files.at(fault.site)
    code, target = place.code, expect(place.node, cst.Attribute)
    assign = expect(place.outer.outer.node, cst.Assign)
    require(len(assign.targets) == 1 and code.text(assign.value) == "False")
    # If the way back is as futile, to mend only this would freeze for good.
    written = r"data\.requires_grad" if fault.message == "data" else target.attr.value
    require(not code.file.mentions(rf"\.{written}\s*=(?!=|\s*False\b)"))
    if fault.message == "misspelt":
        return Proposal("parameter", [code.replace(target.attr, "requires_grad")])
    if fault.message == "data":
        data = expect(target.value, cst.Attribute)
        require(data.attr.value == "data" and not data.lpar)
        return Proposal("parameter", [code.replace(target, f"{code.text(data.value)}.requires_grad")])
    require(fault.message == "module")
    return Proposal("module", [code.replace(assign, f"{code.text(target.value)}.requires_grad_(False)")])


def keep_in_a_list(files: Files, fault: Fault) -> Proposal:
    made = files.at(fault.way[0].site)
    code, assign = made.code, expect(made.outer.node, cst.Assign)
    require(len(assign.targets) == 1 and isinstance(assign.targets[0].target, cst.Name | cst.Attribute))
    require(not code.file.mentions(rf"next\(\s*{re.escape(code.text(assign.targets[0].target))}\b"))
    if isinstance(made.node, cst.GeneratorExp):
        return Proposal("list", [code.replace(made.node.lpar[-1], "["), code.replace(made.node.rpar[0], "]")])
    names.require_unshadowed(code, "list")
    return Proposal("list", _wrap(code, made.node, "list(", ")"))


def detach_from_total(files: Files, fault: Fault) -> Proposal:
    """Only what is back-propagated is surely a tensor."""
    total, backward = files.at(fault.site), files.at(fault.way[0].site)
    require(called(backward.node) == "backward" and total.scope is backward.scope)
    added = total.node
    term = added.value if isinstance(added, cst.AugAssign) else expect(added, cst.BinaryOperation).right
    while isinstance(term, cst.BinaryOperation) and isinstance(term.operator, cst.Multiply | cst.Divide):
        term = term.left
    require(_loss(expect(backward.node, cst.Call)).deep_equals(term))
    return Proposal("detach", [total.code.after(term, ".detach()")], is_safe=True)


def _loss(backward: cst.Call) -> cst.Name:
    """That of `loss.backward()`, `engine.backward(loss)` or `scaler.scale(loss).backward()`."""
    if backward.args and not backward.args[0].keyword:
        return expect(backward.args[0].value, cst.Name)
    receiver = expect(backward.func, cst.Attribute).value
    if isinstance(receiver, cst.Call) and called(receiver) == "scale":
        receiver = receiver.args[0].value
    return expect(receiver, cst.Name)


def _wrap(code: ParsedChunk, node: cst.CSTNode, opening: str, closing: str) -> list[Edit]:
    return [code.before(node, opening), code.after(node, closing)]
