"""Fixes of what a loss function is given. Each edits its call, so no other use of a value changes."""

from __future__ import annotations

import libcst as cst

from gradlint.checks.faults import Fault
from gradlint.core.finding import Edit
from gradlint.fixes.code import Files, NodeInTree, called, expect, require
from gradlint.fixes.proposal import Proposal


def right_kind(files: Files, fault: Fault) -> Proposal:
    require(fault.message in ("twice", "no-log"))
    place, loss = files.at(fault.site), files.at(fault.way[0].site)
    code, call = place.code, expect(place.node, cst.Call)
    function = expect(call.func, cst.Attribute)
    require(_operand(loss, 0) is call and called(call) == fault.words["function"])
    if fault.message == "no-log":
        require(called(call) == "softmax")
        return Proposal("log", [code.replace(function.attr, "log_softmax")])
    first = call.args[0].value if call.args and not call.args[0].keyword else None
    is_a_method = all(each.keyword for each in call.args) or isinstance(
        first, cst.Integer | cst.UnaryOperation
    )
    require(not any(each.keyword and each.keyword.value != "dim" for each in call.args))
    require(is_a_method or code.text(function.value).rpartition(".")[2] in ("F", "functional", "torch"))
    return Proposal(
        "scores", [code.replace(call, code.text(function.value if is_a_method or not first else first))]
    )


def squeeze(files: Files, fault: Fault) -> Proposal:
    require(fault.is_clear_cut)
    return Proposal(
        "squeeze", call_on_operand(files.at(fault.site), int(fault.words["column"]), "squeeze(-1)")
    )


def call_on_operand(loss: NodeInTree, position: int, call: str) -> list[Edit]:
    code, operand = loss.code, _operand(loss, position)
    if isinstance(operand, cst.Name | cst.Attribute | cst.Call | cst.Subscript) or operand.lpar:
        return [code.after(operand, f".{call}")]
    return [code.before(operand, "("), code.after(operand, f").{call}")]


def _operand(loss: NodeInTree, position: int) -> cst.BaseExpression:
    given = expect(loss.node, cst.Call).args[: position + 1]
    require(len(given) > position and not any(each.keyword or each.star for each in given))
    return given[position].value
