"""`i % n`, and counters that do its job.

Where one round of a loop computes a remainder twice, both tests of it have the same outcome.
"""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Const, Func, Graph, Obj, Value
from gradlint.analysis.python import aliases, following
from gradlint.analysis.python.machine import Machine
from gradlint.syntax import tree


def of(m: Machine, node: tree.Operation, divisor: Value) -> Obj:
    made = Obj(graph=Graph.NONE, label=paths.PARITY if divisor == Const(2) else paths.REMAINDER)
    if not m.is_training:
        return made
    parts = list(_parts(m, node))
    known = m.frame.loops[-1].remainders if m.frame.loops else m.frame.remainders
    for others, earlier in known:
        if len(others) == len(parts) and all(map(_is_same, others, parts)):
            return earlier
    known.append((parts, made))
    return made


def is_counted_out(m: Machine, branch: tree.If) -> bool:
    """As `if count == n:`, whose branch steps an optimizer and puts `count` back to zero."""
    test = branch.test
    while isinstance(test, tree.Logical) and not test.is_and:  # the last batch may step too
        test = test.left
    if not (isinstance(test, tree.Compare) and test.operator in ("==", "GreaterThanEqual")):
        return False
    is_a_flag = isinstance(test.right, tree.Literal) and test.right.value in (0, 1)
    is_reset = any(_resets(each, test.left) for each in branch.then)
    return is_reset and not is_a_flag and (m.libraries.may_step(branch) or _calls_a_step(m, branch))


def _calls_a_step(m: Machine, branch: tree.If) -> bool:
    """By way of one of the project's functions, or of a method of the running object."""
    found = [aliases.held_in(m, each.function) for each in tree.calls(branch)]
    if isinstance(own := m.frame.receiver, Obj):
        names = {each.method for each in tree.calls(branch)}
        found += [each for each in structure.functions_of(own) if each.node.name in names]
    return any(isinstance(each, Func) and Does.STEP in following.summary(m, each) for each in found)


def end_of_a_period() -> paths.Equals:
    return paths.Equals(Obj(graph=Graph.NONE, label=paths.REMAINDER), Const(0))


def _resets(statement: tree.Node, counter: tree.Node) -> bool:
    match statement, counter:
        case tree.Assign([tree.Name(target)], tree.Literal(0)), tree.Name(name):
            return target == name
        case tree.Assign([tree.Attribute(name=target)], tree.Literal(0)), tree.Attribute(name=name):
            return target == name
    return False


def _parts(m: Machine, node: tree.Node) -> Iterator[object]:
    """Its operators and operands. One that cannot be read without running code is like no other."""
    match node:
        case tree.Operation():
            yield Const(node.name)
            for each in node.operands:
                yield from _parts(m, each)
        case tree.Literal():
            yield Const(node.value)
        case _:
            yield aliases.held_in(m, node) or object()


def _is_same(one: object, other: object) -> bool:
    """Two numbers that are not known look equal, so only the very same value counts."""
    return one is other or (isinstance(one, Const) and one == other)
