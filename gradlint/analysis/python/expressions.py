"""Evaluating expressions."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from functools import partial
from typing import Any

from gradlint.analysis.domain import amounts, configured, structure, windows
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.paths import DeepSpeedTest, Path
from gradlint.analysis.domain.structure import carried
from gradlint.analysis.domain.values import (
    NEVER,
    PLAIN,
    REST,
    Class,
    Cond,
    Const,
    Either,
    Grad,
    Graph,
    Map,
    Namespace,
    Obj,
    Param,
    Pending,
    Reader,
    Ref,
    Scope,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.python import (
    aliases,
    calls,
    conditions,
    containers,
    definitions,
    generators,
    imports,
    iterators,
    loops,
    name_tests,
    registries,
    remainders,
    texts,
)
from gradlint.analysis.python.machine import Arguments, Frame, Machine
from gradlint.syntax import tree

TESTS = (tree.Compare, tree.Not, tree.Logical)


def evaluate(m: Machine, node: tree.Node) -> Value:
    return EVALUATORS[type(node)](m, node)


def _name(m: Machine, node: tree.Name) -> Value:
    value = m.frames[-1].scope.cells.get(node.id) or look_up(m, node)  # most are local
    if node.id == m.watched:
        m.saw(node, value)
    return generators.forced(m, value) if type(value) in (Pending, Either) else value


def look_up(m: Machine, node: tree.Name) -> Value:
    scope, name = m.frame.scope, node.id
    if found := scope.look_up(name) or imports.global_name(m, scope.module, name, node):
        return found
    if hasattr(builtins, name):
        return Ref(f"builtins.{name}")
    if qualified := m.libraries.unimported(name):
        return Ref(qualified)
    return scope.module.scope.cells.setdefault(name, Obj())


def deferred(m: Machine, node: tree.Node) -> Value:
    match node:
        case tree.Name():
            value = look_up(m, node)
            if node.id == m.watched:
                m.saw(node, value)
            return value
        case tree.Call():
            return _call(m, node, may_wait=True)
        case tree.Comprehension([tree.Loop(iterable=tree.Node() as first)], is_lazy=True):
            run = partial(_comprehension, m, node, m.frame, deferred(m, first))
            return Pending(run, run)
    return evaluate(m, node)


def _call(m: Machine, node: tree.Call, may_wait: bool = False) -> Value:
    if isinstance(node.function, tree.Attribute):
        name, receiver = node.function.name, evaluate(m, node.function.value)
        if may_wait and (code := generators.code_of_member(_with_member(m, receiver, name, node), name)):
            return generators.of_call(code, partial(m.method, receiver, name), _arguments(m, node))
        if not (isinstance(receiver, Ref) and iterators.is_wrapper(m, f"{receiver.name}.{name}")):
            result = m.method(receiver, name, _arguments(m, node))
            if name.endswith("_") and not name.startswith("_") and structure.is_changeable(receiver):
                aliases.rebind(m, node.function.value, receiver, result)
            return result
    callee = evaluate(m, node.function)
    if may_wait and (code := generators.code_of(callee)):
        return generators.of_call(code, partial(m.call, callee), _arguments(m, node))
    if may_wait and isinstance(callee, Ref) and iterators.is_wrapper(m, callee.name):
        return iterators.wrapped(m, callee, _arguments(m, node, deferred))
    return m.call(callee, _arguments(m, node))


def _with_member(m: Machine, holder: Value, name: str, site: tree.Node) -> Value:
    if isinstance(holder, Namespace):
        imports.global_name(m, holder, name, site)
    return holder


def _arguments(
    m: Machine, node: tree.Call, read: Callable[[Machine, tree.Node], Value] = evaluate
) -> Arguments:
    arguments = Arguments(node)
    for item in node.positional:
        value = read(m, item)
        if not isinstance(item, tree.Starred):
            arguments.positional.append(value)
        elif isinstance(value, Seq) and value.items.exact:
            arguments.positional += value.items.values
        else:
            arguments.spread = (
                containers.concatenate(m, [arguments.spread, value]) if arguments.spread else value
            )
    for keyword, item in node.keywords:
        value = evaluate(m, item)
        if keyword:
            arguments.keywords[keyword] = value
        elif (cells := value.cells if isinstance(value, Map) else configured.entries(value)) is not None:
            arguments.keywords.update({key: each for key, each in cells.items() if isinstance(key, str)})
            arguments.spread = cells.get(REST, arguments.spread)
        else:
            arguments.spread = value
    return arguments


SPECIAL_METHODS = {"add": "__add__", "sub": "__sub__", "mul": "__mul__", "div": "__truediv__"}


def _operation(m: Machine, node: tree.Operation) -> Value:
    operands = [evaluate(m, operand) for operand in node.operands]
    match node.name.rstrip("_"), operands:
        case "neg", [Const(int() | float() as number)]:
            return Const(-number)
        case "add", [first, _] if any(map(texts.is_one, operands)):
            if text := texts.joined(operands, getattr(first, "site", None)):
                return text
        case "remainder", [Const(str() as template), given]:
            values = given.items.values if isinstance(given, Seq) else [given]
            if text := texts.filled(template, "%s", values, node):
                return text
        case "div", [Const(str() as folder), Const(str() as name) as last]:
            return Const(f"{folder}/{name}"[-1000:], last.site)
        case "div", [Obj(), Const(str()) as last]:
            return containers.in_unknown_folder(last)
        case "add", [Obj() as layers, Seq() | Obj() as more] if structure.contents(layers):
            m.method(layers, "extend", Arguments(node, [more]))  # a container module registers them
            return layers
        case "add", [Obj(parent=Obj(is_module=True), node=None) as held, Seq()] if node.name == "add_":
            m.method(held, "extend", Arguments(node, operands[1:]))  # it may be such a module
            return held
        case "add" | "sub" | "mul" | "div" as name, [Obj(cls=Class() as cls) as left, right] if cls.defines(
            method := SPECIAL_METHODS[name]
        ):
            result = m.method(left, method, Arguments(node, [right]))
            is_unknown = isinstance(result, Obj) and not result.cls  # as a rule it is another of its kind
            return calls.instance(m, cls, Source.COMPUTED) if is_unknown else result
        case "add", [left, right] if any(isinstance(o, Seq) for o in options(left) + options(right)):
            return containers.concatenate(m, [left, right])
        case "sub", [Seq() as kept, Seq() as dropped]:
            return containers.difference(kept, dropped)
        case "mul", [Seq() as repeated, _]:
            return sequence(repeated.items.values, exact=False)
        case "mul", [Tensor(Graph.NONE), Const(0)] | [Const(0), Tensor(Graph.NONE)]:
            return PLAIN
        case "remainder", _ if not any(each.cuts or each.graph is Graph.LIVE for each in carried(operands)):
            return remainders.of(m, node, operands[-1])
    result = m.libraries.operate(m, node.name, operands, node)
    if m.is_training:
        ends_in_a_literal = isinstance(node.operands[-1], tree.Literal)
        result = amounts.derived(node.name.rstrip("_"), operands, result, ends_in_a_literal)
    return operands[0] if node.name.endswith("_") and isinstance(operands[0], (Param, Grad)) else result


def _not(m: Machine, node: tree.Not) -> Value:
    if not isinstance(node.operand, tree.Compare):
        return conditions.as_value(conditions.test(m, node))
    value = evaluate(m, node.operand)  # `a != b` on tensors is a mask
    return (
        value
        if isinstance(value, Tensor)
        else conditions.as_value(conditions.negated(conditions.truth(m, value)))
    )


def _logical(m: Machine, node: tree.Logical) -> Value:
    if isinstance(node.left, TESTS) or isinstance(node.right, TESTS):
        return conditions.as_value(conditions.test(m, node))
    left = evaluate(m, node.left)
    test = conditions.truth(m, left)
    if isinstance(test, bool):
        return evaluate(m, node.right) if test == node.is_and else left
    goes_on = test.if_true if node.is_and else test.if_false
    return m.either(lambda: left, partial(_assuming, m, goes_on, node.right))


def _choice(m: Machine, node: tree.Choice) -> Value:
    test = conditions.test(m, node.test)
    if not isinstance(test, Cond):
        return evaluate(m, node.then if test else node.otherwise)
    match node.then, node.otherwise:
        case tree.Literal(bool() as one), tree.Literal(bool() as other) if one is not other:
            return test if one else conditions.as_value(conditions.negated(test))
    return m.either(
        partial(_assuming, m, test.if_true, node.then), partial(_assuming, m, test.if_false, node.otherwise)
    )


def _assuming(m: Machine, assumptions: Path, node: tree.Node) -> Value:
    m.path |= assumptions
    return containers.settled(m, evaluate(m, node))


def _sequence(m: Machine, node: tree.Sequence) -> Value:
    if not any(isinstance(item, tree.Starred) for item in node.items):
        return sequence(evaluate(m, item) for item in node.items)
    parts = [
        evaluate(m, i) if isinstance(i, tree.Starred) else sequence([evaluate(m, i)]) for i in node.items
    ]
    return containers.concatenate(m, parts)


def _mapping(m: Machine, node: tree.Mapping) -> Value:
    mapping = Map() if node.items else registries.empty_dict(m)
    for key, item in node.items:
        if key is None:
            mapping.cells.update(containers.entries(m, evaluate(m, item)))
        else:
            mapping.cells[containers.key_of(evaluate(m, key))] = evaluate(m, item)
    for name, value in mapping.cells.items():
        m.libraries.set_item(m, mapping, name, value, node)
    return mapping


def _comprehension(
    m: Machine,
    node: tree.Comprehension,
    outer: Frame,
    first: Value | None = None,
    reader: Reader | None = None,
) -> Value:
    (loop,) = node.body
    assert isinstance(loop, tree.Loop)
    scope = Scope(outer.scope, outer.scope.module)
    frame = Frame(scope, m.state.checkpoint(), outer.function, outer.receiver)
    frame.host, frame.reader = outer.host or outer.scope, reader
    m.steps += 1
    with m.entering(frame):
        assert loop.iterable
        first = first or deferred(m, loop.iterable)
        tests = None if reader else name_tests.each_word(m, loop, first)
        if tests is None:
            loops.run(m, loop, first)
    m.state.keep(frame.scope.cells, frame.start)
    if tests is not None:
        return sequence(tests)
    values = [value for value, _ in frame.yields]
    if node.is_filtered and frame.yield_paths != {m.path}:
        # A filter may be there to drop what has no graph.
        values = [
            unknown() if isinstance(v, Tensor) and v.graph is Graph.NONE and not v.cuts else v for v in values
        ]
    made = sequence(values, exact=False, lazy=node if node.is_lazy else None)
    return containers.mapping_of(m, made) if node.is_mapping else made


def _yield(m: Machine, node: tree.Yield) -> Value:
    if reader := m.frame.reader:
        if not isinstance(node.value, tree.Starred):
            return unknown() if reader(containers.settled(m, evaluate(m, node.value))) else NEVER
        loops.over(m, deferred(m, node.value.value), reader, node)
        return unknown()
    value = evaluate(m, node.value)
    values = containers.iterate(m, value).values if isinstance(node.value, tree.Starred) else (value,)
    # A generator's gather is still open while its consumer has the parameter.
    is_open = m.ambient.gathered and m.frame.function and m.frame.function.node.is_generator
    also = frozenset({(DeepSpeedTest(), True)} if is_open else ())
    m.frame.yields += [(containers.settled(m, each, also), m.ambient) for each in values]
    m.frame.yield_paths.add(m.path)
    m.frame.paused = len(m.history)
    return unknown()


def _text(m: Machine, node: tree.Text) -> Value:
    parts = [evaluate(m, part) for part in node.parts]
    for part, source in zip(parts, node.parts, strict=True):
        m.libraries.shown(m, part, source)
    return texts.joined(parts, node) or data()


def _opaque(m: Machine, node: tree.Opaque) -> Value:
    for part in node.parts:
        evaluate(m, part)
    return data()


def assignment(m: Machine, node: tree.Assign, is_statement: bool = False) -> Value:
    frame, (first, *others) = m.frame, node.targets
    may_wait = is_statement and not (frame.owner or others) and type(first) is tree.Name
    value = deferred(m, node.value) if may_wait else evaluate(m, node.value)
    for target in node.targets:
        if frame.host and isinstance(target, tree.Name):
            frame.scope.outer[target.id] = frame.host.outer.get(target.id, frame.host)
        if type(value) is Obj and m.is_training:
            m.libraries.rebinding(m, target, value, node.value)
        m.assign(target, value)
        _note_variable(m, target, value)
    return value


def _note_variable(m: Machine, target: tree.Node, value: Value) -> None:
    """Only so that a finding can call a module what the user does."""
    if isinstance(target, tree.Sequence) and isinstance(value, Seq) and value.items.exact:
        for pair in zip(target.items, value.items.values, strict=False):
            _note_variable(m, *pair)
    elif isinstance(target, (tree.Name, tree.Attribute)) and type(value) not in (Tensor, Const):
        variable = len(m.frames), target.id if isinstance(target, tree.Name) else target.name
        owners = [value.owner] if isinstance(value, Param) and value.name and not value.owner.variable else []
        for module in owners or structure.modules_in(value, depth=0):
            if not module.variable or variable[0] < module.variable[0]:
                module.variable = variable


EVALUATORS: dict[type, Callable[[Machine, Any], Value]] = {
    tree.Name: _name,
    tree.Literal: lambda m, node: Const(node.value, node),
    tree.Attribute: lambda m, node: m.read(evaluate(m, node.value), node.name, node),
    tree.Subscript: lambda m, node: windows.sliced(
        containers.item(m, evaluate(m, node.value), evaluate(m, node.index), node), node
    ),
    tree.Starred: lambda m, node: evaluate(m, node.value),
    tree.Compare: lambda m, node: conditions.compare(
        m, node, evaluate(m, node.left), evaluate(m, node.right)
    ),
    tree.Not: _not,
    tree.FunctionDef: lambda m, node: definitions.define(m, node),
    tree.Call: _call,
    tree.Operation: _operation,
    tree.Logical: _logical,
    tree.Choice: _choice,
    tree.Sequence: _sequence,
    tree.Mapping: _mapping,
    tree.Comprehension: lambda m, node: _comprehension(m, node, m.frame),
    tree.Yield: _yield,
    tree.Text: _text,
    tree.Opaque: _opaque,
    tree.Assign: assignment,
}
