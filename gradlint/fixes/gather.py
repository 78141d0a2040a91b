"""GL801: gathering a weight around one statement that only looks at it."""

from __future__ import annotations

import libcst as cst

from gradlint.checks.faults import Fault
from gradlint.core import facts
from gradlint.fixes import names
from gradlint.fixes.code import DEFERRING, Files, NodeInTree, called, expect, require
from gradlint.fixes.proposal import Proposal

LITERALS = (cst.Integer, cst.Float, cst.SimpleString)
BUILTINS = ("print", "len", "int", "float", "str", "tuple", "round")
ACCESSORS = ("get_input_embeddings", "get_output_embeddings", "unwrap_model")
STATISTICS = ("abs", "detach", "max", "mean", "min", "norm", "std", "sum", "var")
NUMBERS = ("item", "tolist")


def gather(files: Files, fault: Fault) -> Proposal:
    require(fault.message in ("size", "compute") and fault.is_clear_cut)
    site = files.at(fault.site)
    code, line, weight = site.code, site.own_line(), _weight(site.node)
    require(_is_a_path(weight) and "\n" not in code.text(weight))
    statement = expect(line.node, cst.SimpleStatementLine).body[0]
    require(isinstance(statement, cst.Assign | cst.AnnAssign | cst.Expr | cst.Return))
    _require_only_looks(NodeInTree(code, statement, line), weight)

    manager, imports = names.spelling(site, "deepspeed.zero.GatheredParameters")
    span, indent, unit = code.span(line.node), code.indent(line.node), code.module.default_indent
    header = code.insert(span.row, span.column, f"with {manager}({code.text(weight)}):\n{indent}{unit}")
    rows = code.chunk.rows
    rest = [row for row in range(span.row + 1, span.end_row + 1) if rows[row - 1].strip()]
    return Proposal("gather", [*imports, header, *(code.insert(row, 1, unit) for row in rest)])


def _weight(site: cst.CSTNode) -> cst.BaseExpression:
    """The one operand of the use that is no literal."""
    if isinstance(site, cst.Attribute):
        return site.value
    call = expect(site, cst.Call)
    operands = [each.value for each in call.args if not isinstance(each.value, LITERALS)]
    if isinstance(call.func, cst.Attribute):
        require(not operands)
        return call.func.value
    require(len(operands) == 1)
    return operands[0]


def _is_a_path(node: cst.CSTNode) -> bool:
    """Whether it gives the same object when it is evaluated once more."""
    match node:
        case cst.Attribute():
            return _is_a_path(node.value)
        case cst.Subscript(slice=[cst.SubscriptElement(slice=cst.Index(value=index))]):
            index = index.expression if isinstance(index, cst.UnaryOperation) else index
            return _is_a_path(node.value) and isinstance(index, (*LITERALS, cst.Name))
        case cst.Call() if called(node) in ACCESSORS:
            return _is_a_path(node.func) and all(_is_a_path(each.value) for each in node.args)
    return isinstance(node, cst.Name)


def _require_only_looks(place: NodeInTree, weight: cst.BaseExpression) -> None:
    """Nothing is written, and no view of the weight or graph through it outlives the gather."""
    node = place.node
    if weight.deep_equals(node):
        require(_is_only_looked_at(place))
        return
    require(not isinstance(node, (*DEFERRING, cst.Await, cst.Yield, cst.NamedExpr)))
    if isinstance(node, cst.SimpleString | cst.FormattedString):
        require("\n" not in place.code.text(node))  # its rows cannot be indented
    if isinstance(node, cst.Call):
        name = called(node)
        is_method = name in (*STATISTICS, *NUMBERS, *ACCESSORS) or facts.of_operation(name) == "size"
        require(name in BUILTINS if isinstance(node.func, cst.Name) else is_method)
    for child in node.children:
        _require_only_looks(NodeInTree(place.code, child, place), weight)


def _is_only_looked_at(weight: NodeInTree) -> bool:
    for place in weight.way_out(cst.BaseSmallStatement):
        node = place.node
        if isinstance(node, cst.AssignTarget):
            return False
        if isinstance(node, cst.Attribute) and (
            node.attr.value in NUMBERS or facts.of_operation(node.attr.value) in ("size", "metadata")
        ):
            return True
        if isinstance(node, cst.FormattedString) or called(node) in ("print", "len", "int", "float", "str"):
            return True
    return False
