"""GL401: skipping the parameters that have no `.grad`."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from gradlint.analysis.domain.marks import GradUse
from gradlint.checks.faults import Fault
from gradlint.fixes.code import (
    COMPREHENSIONS,
    DEFERRING,
    Files,
    NodeInTree,
    NoSureFix,
    called,
    expect,
    require,
    walk,
)
from gradlint.fixes.names import bound_by
from gradlint.fixes.proposal import Proposal

IGNORE_POSITIONS = ("sum", "max", "min", "any", "all", "set", "dict")
KEEP_POSITIONS = ("append", "extend", "insert")


def guard(files: Files, fault: Fault) -> Proposal:
    use = fault.mark
    assert isinstance(use, GradUse)
    """Where results are kept by position, a shorter list may no longer line up with the parameters."""
    read = files.at(use.read)
    grad = expect(read.node, cst.Attribute)
    name = expect(grad.value, cst.Name).value
    *between, loop = read.way_out(cst.For, cst.While, cst.FunctionDef, *COMPREHENSIONS)
    require(not any(isinstance(each.node, DEFERRING) for each in between))
    require(files.at(use.site).is_in(loop.node))
    if isinstance(loop.node, COMPREHENSIONS):
        return _filter(loop, loop.node.for_in, read, name)
    return _skip(loop, expect(loop.node, cst.For), name)


def _filter(loop: NodeInTree, clause: cst.CompFor, read: NodeInTree, name: str) -> Proposal:
    while clause.inner_for_in:
        clause = clause.inner_for_in
    require(name in bound_by(clause))
    code, test = loop.code, f"{name}.grad is not None"
    tests = [each.test for each in clause.ifs]
    beside = next((each for each in tests if read.is_in(each)), tests[-1] if tests else None)
    if beside is None:
        edit = code.after(clause.iter, f" if {test}")
    elif read.is_in(beside):
        edit = code.before(beside, f"{test} and ")
    else:
        is_loose = isinstance(beside, cst.BooleanOperation) and isinstance(beside.operator, cst.Or)
        edit = code.after(beside, f" if {test}" if is_loose else f" and {test}")
    is_reduced = isinstance(loop.outer.node, cst.Arg) and called(loop.outer.outer.node) in IGNORE_POSITIONS
    is_safe = is_reduced or isinstance(loop.node, cst.SetComp | cst.DictComp)
    return Proposal("skip" if is_safe else "shorten", [edit], is_safe)


def _skip(place: NodeInTree, loop: cst.For, name: str) -> Proposal:
    require(name in bound_by(loop))
    body, code = expect(loop.body, cst.IndentedBlock), place.code
    require(not any(name in bound_by(node) for node in walk(body) if not isinstance(node, cst.AugAssign)))
    _require_only_gradient_work(body, name)
    first = body.body[0]
    unit = code.indent(first).removeprefix(code.indent(loop))
    edit = code.above(first, f"if {name}.grad is None:", f"{unit}continue")
    is_safe = not any(called(node) in KEEP_POSITIONS or isinstance(node, cst.Yield) for node in walk(body))
    return Proposal("skip" if is_safe else "shorten", [edit], is_safe)


def _require_only_gradient_work(body: cst.IndentedBlock, name: str) -> None:
    """A parameter that is skipped misses nothing that could be done without its gradient."""
    grad = cst.Attribute(cst.Name(name), cst.Name("grad"))
    derived: set[str] = set()
    seen: set[str] = set()

    def needs_gradient(node: cst.CSTNode) -> bool:
        return not derived.isdisjoint(_names(node)) or any(map(grad.deep_equals, walk(node)))

    for statement in _statements(body):
        if isinstance(statement, cst.If):
            seen |= _names(statement.test)
            if needs_gradient(statement.test):
                require("None" not in _names(statement.test))
        elif isinstance(statement, cst.Assign):
            assigned = {each for target in statement.targets for each in bound_by(target)}
            require(assigned or not grad.deep_equals(statement.value))  # a None may be meant to be stored
            if needs_gradient(statement.value):
                derived |= assigned
            elif assigned:  # a value for this round only, and no counter
                require(assigned.isdisjoint(seen | _names(statement.value)))
            else:
                is_given_one = any(grad.deep_equals(each.target) for each in statement.targets)
                require(needs_gradient(statement) and not is_given_one)
            seen |= _names(statement.value)
        else:
            # A sum into a missing `.grad` may be meant to start it.
            require(not _adds_to(statement, grad))
            require(isinstance(statement, cst.Continue | cst.Pass) or needs_gradient(statement))
            seen |= _names(statement)


def _adds_to(statement: cst.CSTNode, grad: cst.Attribute) -> bool:
    match statement:
        case cst.AugAssign(operator=cst.AddAssign()):
            return any(map(grad.deep_equals, walk(statement.target)))
        case cst.Expr(value=cst.Call() as call) if called(call) in ("add_", "copy_"):
            return any(map(grad.deep_equals, walk(call.func)))
    return False


def _statements(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    match node:
        case cst.BaseSmallStatement():
            yield node
        case cst.IndentedBlock() | cst.SimpleStatementLine() | cst.SimpleStatementSuite():
            for each in node.body:
                yield from _statements(each)
        case cst.If():
            yield node
            yield from _statements(node.body)
            if node.orelse:
                yield from _statements(node.orelse)
        case cst.Else() | cst.With():
            yield from _statements(node.body)
        case _:
            raise NoSureFix


def _names(node: cst.CSTNode) -> set[str]:
    """The variables in a node, without the names of attributes and keywords."""
    nodes = list(walk(node))
    labels = {getattr(each, field, None) for each in nodes for field in ("attr", "keyword")}
    return {each.value for each in nodes if isinstance(each, cst.Name) and each not in labels}
