"""Deciding a test, or else working out what each of its outcomes would tell."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable

from gradlint.analysis.domain import configured, paths
from gradlint.analysis.domain.paths import Both, DeepSpeedTest, Equals, Guard
from gradlint.analysis.domain.values import (
    NONE,
    Class,
    Cond,
    Const,
    Either,
    Func,
    Grad,
    Graph,
    Map,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Tensor,
    Value,
    options,
)
from gradlint.analysis.python import name_tests
from gradlint.analysis.python.machine import Machine
from gradlint.syntax import tree

Test = bool | Cond
ORDERS = {
    "LessThan": operator.lt,
    "LessThanEqual": operator.le,
    "GreaterThan": operator.gt,
    "GreaterThanEqual": operator.ge,
}


def about(claim: Hashable) -> Cond:
    return Cond(frozenset({(claim, True)}), frozenset({(claim, False)}))


def narrowed(value: Either, claim: Hashable, answer: Callable[[Value], bool | None]) -> Cond:
    """Each outcome of a test rules out the options that would give the other."""

    def outcome(holds: bool) -> paths.Path:
        ruled_out = (each for each in value.options if answer(each) is (not holds))
        return frozenset({(claim, holds), *((Equals(value, each), False) for each in ruled_out)})

    return Cond(outcome(True), outcome(False))


def asks_for_a_graph(test: object) -> bool:
    """Whether a claim or a value may be a test of a tensor's `requires_grad`."""
    if isinstance(test, Cond):
        return any(asks_for_a_graph(claim) for claim, _ in test.if_true)
    return isinstance(test, paths.TermFilter) or (isinstance(test, Obj) and test.label == "requires_grad")


def is_about_deepspeed(condition: Cond) -> bool:
    return DeepSpeedTest in [type(claim) for claim, _ in (*condition.if_true, *condition.if_false)]


def has_grad(parameter: Param) -> Cond:
    return about(Guard(parameter.identity, "grad"))


def as_value(test: Test) -> Value:
    return Const(test) if isinstance(test, bool) else test


def negated(test: Test) -> Test:
    return not test if isinstance(test, bool) else Cond(test.if_false, test.if_true)


def test(m: Machine, node: tree.Node) -> Test:
    if isinstance(node, tree.Not):
        return negated(test(m, node.operand))
    if not isinstance(node, tree.Logical):
        return truth(m, m.evaluate(node))
    if not node.is_and and (slip := name_tests.always(m, node)):
        return slip
    # `a or b` is `not (not a and not b)`.
    as_and = (lambda each: each) if node.is_and else negated
    left = as_and(test(m, node.left))
    if left is False:
        return as_and(False)
    before = m.path
    if isinstance(left, Cond):
        m.path = before | left.if_true
    right = as_and(test(m, node.right))
    m.path = before
    if isinstance(left, bool) or right is False:
        return as_and(right)
    if isinstance(right, bool):
        return as_and(left)
    if is_about_deepspeed(left) or is_about_deepspeed(right):
        return as_and(Cond(left.if_true | right.if_true, frozenset({(DeepSpeedTest(), False)})))
    both = about(Both(left, right))
    return as_and(Cond(left.if_true | right.if_true | both.if_true, both.if_false))


def truth(m: Machine, value: Value) -> Test:
    match value := configured.settled(value):
        case Const():
            return bool(value.value)
        case Func() | Class():
            return True
        case Seq() if value.items.exact and (value.items.values or configured.is_setting(value)):
            return bool(value.items.values)
        case Either() if all(isinstance(option, Const) for option in value.options):
            truths = {truth(m, option) for option in value.options}
            return truths.pop() if len(truths) == 1 else decided(m, about(value))
        case Cond():
            return decided(m, value)
        case Obj() if known := m.libraries.truth(value):
            return known
        case Obj() | Either() | Ref():
            return decided(m, about(value))
    return about(object())


def decided(m: Machine, condition: Cond) -> Test:
    """A condition that recurs is settled by the branch that was taken on it before."""
    if is_about_deepspeed(condition):
        return condition
    known = m.path | m.required
    if condition.if_true <= known or paths.contradicts(condition.if_false, known):
        return True
    return False if paths.contradicts(condition.if_true, known) else condition


def require(m: Machine, assumed: paths.Path) -> None:
    """The program raises unless this holds. As a rule that tells no runs apart, and so stays off the path."""
    telling = frozenset(each for each in assumed if _tells_more(each[0]))
    m.path, m.required = m.path | telling if telling else m.path, m.required | assumed


def _tells_more(claim: Hashable) -> bool:
    """Whether more than later tests depend on it, as on a parameter's guard or a setting."""
    if isinstance(claim, Equals):
        return isinstance(claim.subject, Either) or isinstance(getattr(claim.constant, "value", None), str)
    if isinstance(claim, (Both, Obj)):
        subjects = (each for each in paths.subjects(claim) if not isinstance(each, bool))
        return all(isinstance(each, Obj) and each.parent and not each.node for each in subjects)
    return type(claim) not in (tuple, object)


def compare(m: Machine, node: tree.Compare, left: Value, right: Value) -> Value:
    if result := m.libraries.compare(m, node.operator, left, right, node):
        return result
    has_setting = configured.is_setting(left) or configured.is_setting(right)
    if has_setting:
        left, right = configured.settled(left), configured.settled(right)
    match left, right:
        case Const(int() | float() as one), Const(int() | float() as other) if node.operator in ORDERS:
            if has_setting or _is_a_default(m, left):
                return Const(ORDERS[node.operator](one, other))
    if node.operator in ("is", "=="):
        if isinstance(left, Const) and not isinstance(right, Const):
            left, right = right, left
        if isinstance(right, Const) and (node.operator == "is" or not isinstance(left, Tensor)):
            return as_value(_equals(m, left, right))
    if node.operator == "in" and isinstance(left, Const):
        if isinstance(right, Map) and left.value in right.cells:
            # It may have been set on one path only. A table of numbers is as a rule written out.
            return Const(True) if _is_a_weight(right.cells[left.value], node) else about(object())
        if isinstance(right, Seq) and right.items.exact and left in right.items.values:
            return Const(True)
        if (has_setting or isinstance(node.right, tree.Sequence)) and _are_constants(right):
            return Const(False)
        if configured.section_of(right) and left.value in (configured.entries(right) or ()):
            return Const(True)
        if isinstance(right, Const) and isinstance(left.value, str) and isinstance(right.value, str):
            return Const(left.value in right.value)
        if isinstance(node.left, tree.Name):
            return about(paths.TermFilter((left, right)))
        if isinstance(left.value, str) and isinstance(right, Obj):
            return about(paths.Contains(right, left.value))
    if node.operator == "in" and isinstance(left, (Obj, Either)) and (choices := _choices(right)):
        return about((node.operator, left, choices))
    if node.operator in ("is", "in"):
        return about(object() if isinstance(left, Tensor) else (node.operator, left, right))
    return about((node.operator, left, right))


def _is_a_default(m: Machine, number: Const) -> bool:
    """Of the running function. Any other number may be a counter, which has grown out of sight."""
    function = m.frame.function
    return function is not None and any(
        each.default and each.default is number.site for each in function.node.parameters
    )


def _is_a_weight(entry: Value, test: tree.Compare) -> bool:
    is_a_number = isinstance(entry, Const) and type(entry.value) in (int, float)
    return is_a_number and isinstance(test.left, tree.Name)


def _choices(value: Value) -> frozenset[Value]:
    """Those of a list of constants, which is the same wherever it is written."""
    found = value.items.values if isinstance(value, Seq) and value.items.exact else ()
    return frozenset(found if all(isinstance(each, (Const, Ref)) for each in found) else ())


def _are_constants(value: Value) -> bool:
    return isinstance(value, Seq) and configured.known(value) is not None


def _equals(m: Machine, value: Value, constant: Const) -> Test:
    match next((option for option in options(value) if isinstance(option, Grad)), value):
        case Grad(parameter) if constant == NONE:
            return negated(decided(m, has_grad(parameter)))
        case Param(name="") as member if constant == NONE:
            return negated(decided(m, about(Guard(member.identity, "itself"))))
        case Cond() as condition if isinstance(constant.value, bool):
            return condition if constant.value else negated(condition)
    answers = {_is_constant(option, constant) for option in options(value)}
    if len(answers) == 1 and (answer := answers.pop()) is not None:
        return answer
    return decided(m, about(Equals(value if isinstance(value, (Obj, Either)) else object(), constant)))


def _is_constant(value: Value, constant: Const) -> bool | None:
    if isinstance(value, Const):
        return value == constant
    if isinstance(value, (Tensor, Obj)) and value.graph is Graph.LIVE and value.node and constant == NONE:
        return False if isinstance(value, Tensor) and value.node.effect == "loss" else None
    is_built = (
        isinstance(value, Obj) and value.parent is None and value.source in (Source.BUILT, Source.LOADED)
    )
    return False if is_built or isinstance(value, (Func, Class, Seq, Map)) else None
