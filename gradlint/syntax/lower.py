"""libcst's tree to the small tree, by reading fields directly: a visitor costs twice the parse."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import libcst as cst
from libcst.helpers import get_full_name_for_node

from gradlint.syntax import tree as t
from gradlint.syntax.outline import LONGEST_WORD

N = TypeVar("N", bound=t.Node)
CONSTANTS = {"True": True, "False": False, "None": None}
OPERATIONS = {"Add": "add", "Subtract": "sub", "Multiply": "mul", "Divide": "div", "Minus": "neg"}
OPERATIONS |= {"MatrixMultiply": "matmul"}
OPERATIONS |= {"FloorDivide": "floor_divide", "Modulo": "remainder"}
COMPARISONS = {"Is": "is", "Equal": "==", "In": "in"}
NEGATED_COMPARISONS = {"IsNot": "is", "NotEqual": "==", "NotIn": "in"}
CLAUSES = (cst.Else, cst.Finally, cst.ExceptHandler, cst.ExceptStarHandler)
SUBJECT = "the subject"  # of a `match`; no variable can have this name


class Lowering:
    """A method named after a libcst class lowers that class; what has none is opaque.

    Blocks are lowered in the order of the text, which is that of the `bodies`.
    """

    def __init__(self, origin: t.Origin, bodies: list[t.Body]) -> None:
        self.origin, self.bodies = origin, iter(bodies)
        self.sources: list[cst.CSTNode] = []  # by serial
        self.last: t.Node | None = None
        self.words: set[str] = set()
        self.yields = False

    def made(self, source: cst.CSTNode, node: N) -> N:
        if self.last is node:  # a wrapper, such as `await`, stands for what it wraps
            self.sources[-1] = source
        else:
            self.sources.append(source)
            self.last, node.origin, node.serial = node, self.origin, len(self.sources)
        return node

    def one(self, source: cst.CSTNode) -> t.Node:
        lower: Callable[[Any], t.Node] | None = getattr(self, type(source).__name__, None)
        return self.made(source, lower(source) if lower else t.Opaque([]))

    def optional(self, source: cst.CSTNode | None) -> t.Node | None:
        return None if source is None else self.one(source)

    def or_none(self, source: cst.CSTNode | None, parent: cst.CSTNode) -> t.Node:
        return self.made(parent, t.Literal(None)) if source is None else self.one(source)

    def block(self, suite: Any) -> t.Block:
        """The statements of a module, a suite, or a clause that holds one."""
        if suite is None:
            return []
        if type(suite) in CLAUSES:
            return self.block(suite.body)
        lowered: t.Block = []
        for statement in suite.body:
            kind = type(statement)  # `isinstance` is slow on libcst's abstract classes
            if kind is cst.SimpleStatementLine:
                lowered += self.block(statement)
            elif kind in (cst.Import, cst.ImportFrom):
                lowered += self.imports(statement)
            elif kind is cst.Match:
                lowered += self.match(statement)
            elif kind is cst.Expr:
                is_docstring = type(statement.value) is cst.SimpleString
                lowered.append(
                    self.made(statement.value, t.Opaque([])) if is_docstring else self.one(statement.value)
                )
            elif kind in (cst.For, cst.While) and statement.orelse:
                loop = self.one(statement)
                breaks = sum(getattr(each, "kind", "") == "break" for each in t.descend(loop))
                may_break = breaks > (kind is cst.While)  # whose own test is one
                unbroken = self.made(statement, t.Opaque([]) if may_break else t.Literal(True))
                lowered += [loop, self.made(statement, t.If(unbroken, self.block(statement.orelse), []))]
            else:
                lowered.append(self.one(statement))
        return lowered

    # Expressions

    def Name(self, node: cst.Name) -> t.Node:
        if node.value in CONSTANTS:
            return t.Literal(CONSTANTS[node.value])
        self.words.add(node.value)
        return t.Name(node.value)

    def Integer(self, node: cst.Integer | cst.Float) -> t.Node:
        if len(node.value) > LONGEST_WORD:  # Python refuses to print some of these
            return t.Opaque([])
        return t.Literal(float(node.value) if isinstance(node, cst.Float) else int(node.value, 0))

    Float = Integer

    def SimpleString(self, node: cst.SimpleString) -> t.Node:
        value: str | bytes = node.raw_value
        if "\\" in node.value:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about the checked code's escape sequences
                value = node.evaluated_value
        if isinstance(value, bytes):
            return t.Opaque([])
        if len(value) <= LONGEST_WORD:
            self.words.add(value)
        return t.Literal(value)

    def ConcatenatedString(self, node: cst.ConcatenatedString) -> t.Node:
        return t.Text([self.one(node.left), self.one(node.right)])

    def FormattedString(self, node: cst.FormattedString) -> t.Node:
        return t.Text([self.one(getattr(part, "expression", part)) for part in node.parts])

    def FormattedStringText(self, node: cst.FormattedStringText) -> t.Node:
        return t.Literal(node.value)

    def Attribute(self, node: cst.Attribute) -> t.Node:
        self.words.add(node.attr.value)
        return t.Attribute(self.one(node.value), node.attr.value)

    def Subscript(self, node: cst.Subscript) -> t.Subscript:
        parts = [self.one(element.slice) for element in node.slice]
        index = parts[0] if len(parts) == 1 else self.made(node, t.Opaque(parts))
        return t.Subscript(self.one(node.value), index)

    def Index(self, node: cst.Index) -> t.Node:
        return self.one(node.value)

    def Slice(self, node: cst.Slice) -> t.Node:
        bounds = [self.one(bound) for bound in (node.lower, node.upper, node.step) if bound]
        start = bounds[0] if node.lower and not node.step else None
        added = start.operands[-1] if isinstance(start, t.Operation) and start.name == "add" else start
        return t.Opaque(bounds, isinstance(added, t.Literal) and added.value == 1, _written_out(node))

    def Call(self, node: cst.Call) -> t.Node:
        call = t.Call(self.one(node.func), [], [])
        for argument in node.args:
            value = self.one(argument.value)
            if argument.keyword or argument.star == "**":
                call.keywords.append((argument.keyword.value if argument.keyword else None, value))
            else:
                call.positional.append(self.made(argument, t.Starred(value)) if argument.star else value)
        return call

    def BinaryOperation(self, node: cst.BinaryOperation) -> t.Node:
        return t.Operation(_operation(node.operator), [self.one(node.left), self.one(node.right)])

    def UnaryOperation(self, node: cst.UnaryOperation) -> t.Node:
        operand = self.one(node.expression)
        if isinstance(node.operator, cst.Not):
            return t.Not(operand)
        return t.Operation(_operation(node.operator), [operand])

    def BooleanOperation(self, node: cst.BooleanOperation) -> t.Node:
        return t.Logical(isinstance(node.operator, cst.And), self.one(node.left), self.one(node.right))

    def Comparison(self, node: cst.Comparison) -> t.Node:
        left, *rights = map(self.one, (node.left, *(target.comparator for target in node.comparisons)))
        if len(rights) > 1:
            return t.Opaque([left, *rights])
        name = type(node.comparisons[0].operator).__name__
        if name in NEGATED_COMPARISONS:
            return t.Not(self.made(node, t.Compare(NEGATED_COMPARISONS[name], left, rights[0])))
        return t.Compare(COMPARISONS.get(name, name), left, rights[0])

    def IfExp(self, node: cst.IfExp) -> t.Node:
        return t.Choice(self.one(node.test), self.one(node.body), self.one(node.orelse))

    def Tuple(self, node: cst.Tuple | cst.List | cst.Set) -> t.Node:
        return t.Sequence(
            [self.one(item.value if isinstance(item, cst.Element) else item) for item in node.elements]
        )

    List = Set = Tuple

    def StarredElement(self, node: cst.StarredElement) -> t.Node:
        return t.Starred(self.one(node.value))

    def Dict(self, node: cst.Dict) -> t.Node:
        return t.Mapping([(self.optional(getattr(e, "key", None)), self.one(e.value)) for e in node.elements])

    def ListComp(self, node: cst.ListComp | cst.SetComp | cst.GeneratorExp) -> t.Node:
        body = self.clauses(node.for_in, self.one(node.elt))
        return t.Comprehension(body, False, _has_filter(body), isinstance(node, cst.GeneratorExp))

    SetComp = GeneratorExp = ListComp

    def DictComp(self, node: cst.DictComp) -> t.Node:
        pair = self.made(node, t.Sequence([self.one(node.key), self.one(node.value)]))
        body = self.clauses(node.for_in, pair)
        return t.Comprehension(body, True, _has_filter(body))

    def clauses(self, clause: cst.CompFor, element: t.Node) -> t.Block:
        inner = clause.inner_for_in
        body: t.Block = self.clauses(inner, element) if inner else [self.made(clause, t.Yield(element))]
        for condition in reversed(clause.ifs):
            body = [self.made(condition, t.If(self.one(condition.test), body, []))]
        return [self.made(clause, t.Loop(self.one(clause.target), self.one(clause.iter), body))]

    def NamedExpr(self, node: cst.NamedExpr) -> t.Node:
        return t.Assign([self.one(node.target)], self.one(node.value))

    def Await(self, node: cst.Await) -> t.Node:
        return self.one(node.expression)

    def Yield(self, node: cst.Yield) -> t.Node:
        self.yields = True
        if isinstance(node.value, cst.From):
            return t.Yield(self.made(node, t.Starred(self.one(node.value.item))))
        return t.Yield(self.or_none(node.value, node))

    def Lambda(self, node: cst.Lambda) -> t.Node:
        return self.function("", node.params, lambda: [self.made(node, t.Return(self.one(node.body)))], [])

    # Statements

    def Assign(self, node: cst.Assign) -> t.Node:
        return t.Assign([self.one(target.target) for target in node.targets], self.one(node.value))

    def AnnAssign(self, node: cst.AnnAssign) -> t.Node:
        targets, kind = [self.one(node.target)], self.one(node.annotation.annotation)
        if node.value:
            return t.Assign(targets, self.one(node.value), annotation=kind)
        return t.Declare(targets, annotation=kind)

    def AugAssign(self, node: cst.AugAssign) -> t.Node:
        target = self.one(node.target)
        result = t.Operation(_operation(node.operator) + "_", [target, self.one(node.value)])
        return t.Assign([target], self.made(node, result))

    def Del(self, node: cst.Del) -> t.Node:
        """`del items[i]` is `items.pop()`, as far as anything here can tell, and `del x.grad` clears it."""
        if isinstance(node.target, cst.Attribute) and node.target.attr.value == "grad":
            return t.Assign([self.one(node.target)], self.made(node, t.Literal(None)))
        if not isinstance(node.target, cst.Subscript):
            return t.Opaque([])
        item = self.Subscript(node.target)
        if isinstance(item.index, t.Opaque) and item.index.ends == slice(None):
            return t.Call(self.made(node, t.Attribute(item.value, "clear")), [], [])
        key = [item.index] if isinstance(item.index, t.Literal) and isinstance(item.index.value, str) else []
        return t.Call(self.made(node, t.Attribute(item.value, "pop")), [*key], [])

    def If(self, node: cst.If) -> t.Node:
        test, then = self.one(node.test), self.block(node.body)
        return t.If(
            test,
            then,
            [self.one(node.orelse)] if isinstance(node.orelse, cst.If) else self.block(node.orelse),
        )

    def Assert(self, node: cst.Assert) -> t.Node:
        return t.If(self.one(node.test), [], [self.made(node, t.Jump("raise"))])

    def match(self, node: cst.Match) -> t.Block:
        keep = self.made(node, t.Assign([self.made(node, t.Name(SUBJECT))], self.one(node.subject)))
        rest: t.Block = []
        for case, body in reversed([(case, self.block(case.body)) for case in node.cases]):
            test = self.pattern(case.pattern, self.made(case, t.Name(SUBJECT)))
            if case.guard:
                test = self.made(case, t.Logical(True, test, self.one(case.guard)))
            rest = [self.made(case, t.If(test, body, rest))]
        return [keep, *rest]

    def pattern(self, node: cst.CSTNode, subject: t.Node) -> t.Node:
        """A test that also binds the pattern's names."""

        def joined(is_and: bool, tests: list[t.Node]) -> t.Node:
            return reduce(lambda left, right: self.made(node, t.Logical(is_and, left, right)), tests)

        def item(key: t.Node) -> t.Node:
            return self.made(node, t.Subscript(subject, key))

        def at(position: int) -> t.Node:
            return item(self.made(node, t.Literal(position)))

        parts: list[tuple[cst.CSTNode, t.Node]] = []
        match node:
            case cst.MatchValue() | cst.MatchSingleton():
                operator = "==" if isinstance(node, cst.MatchValue) else "is"
                return self.made(node, t.Compare(operator, subject, self.one(node.value)))
            case cst.MatchOr():
                return joined(False, [self.pattern(each.pattern, subject) for each in node.patterns])
            case cst.MatchAs() | cst.MatchStar():
                inner = getattr(node, "pattern", None)
                tests = [self.pattern(inner, subject) if inner else self.made(node, t.Literal(True))]
                if node.name:  # a list of one item is true, whatever the item
                    binding = self.made(node, t.Assign([self.one(node.name)], subject))
                    tests.append(self.made(node, t.Sequence([binding])))
                return joined(True, tests)
            case cst.MatchList() | cst.MatchTuple():
                shift = 0
                for position, each in enumerate(node.patterns):
                    if isinstance(each, cst.MatchStar):
                        shift = len(node.patterns)
                        parts.append((each, item(self.made(node, t.Opaque([])))))
                    else:
                        parts.append((each.value, at(position - shift)))
            case cst.MatchMapping():
                parts = [(each.pattern, item(self.one(each.key))) for each in node.elements]
            case cst.MatchClass():
                parts = [(each.value, at(position)) for position, each in enumerate(node.patterns)]
                parts += [(k.pattern, self.made(k, t.Attribute(subject, k.key.value))) for k in node.kwds]
        return joined(True, [self.made(node, t.Opaque([])), *(self.pattern(*part) for part in parts)])

    def For(self, node: cst.For) -> t.Node:
        return t.Loop(self.one(node.target), self.one(node.iter), self.block(node.body))

    def While(self, node: cst.While) -> t.Node:
        leave = self.made(node, t.If(self.one(node.test), [], [self.made(node, t.Jump("break"))]))
        return t.Loop(None, None, [leave, *self.block(node.body)])

    def With(self, node: cst.With) -> t.Node:
        body = self.block(node.body)
        for item in reversed(node.items):
            target = self.one(item.asname.name) if item.asname else None
            body = [self.made(item, t.With(self.one(item.item), target, body))]
        return body[0]

    def Try(self, node: cst.Try | cst.TryStar) -> t.Node:
        body, handlers = self.block(node.body), [self.block(handler) for handler in node.handlers]
        return t.Try(body + self.block(node.orelse), handlers, self.block(node.finalbody))

    TryStar = Try

    def Return(self, node: cst.Return) -> t.Node:
        return t.Return(self.or_none(node.value, node))

    def Raise(self, node: cst.Raise | cst.Break | cst.Continue) -> t.Node:
        return t.Jump(type(node).__name__.lower())

    Break = Continue = Raise

    def Global(self, node: cst.Global | cst.Nonlocal) -> t.Node:
        return t.Outer([item.name.value for item in node.names], isinstance(node, cst.Global))

    Nonlocal = Global

    def FunctionDef(self, node: cst.FunctionDef) -> t.Node:
        return self.function(node.name.value, node.params, lambda: self.block(node.body), node.decorators)

    def ClassDef(self, node: cst.ClassDef) -> t.Node:
        bases = [self.one(base.value) for base in node.bases]
        decorators = [self.one(line.decorator) for line in node.decorators]
        return t.ClassDef(node.name.value, bases, self.block(node.body), decorators)

    def function(
        self, name: str, params: cst.Parameters, body: Callable[[], t.Block], lines: Sequence[cst.Decorator]
    ) -> t.Node:
        decorators = [self.one(line.decorator) for line in lines]
        groups: list[tuple[str, Sequence[object]]] = [
            ("", (*params.posonly_params, *params.params)),
            ("*", [params.star_arg]),
            ("keyword", params.kwonly_params),
            ("**", [params.star_kwarg]),
        ]
        parameters = [
            self.parameter(p, kind) for kind, group in groups for p in group if isinstance(p, cst.Param)
        ]
        outer_words, outer_yields, self.words, self.yields = self.words, self.yields, set(), False
        lowered = t.FunctionDef(name, parameters, body(), decorators, tuple(self.words), self.yields)
        if name and (later := next(self.bodies, None)):
            mentions = later.outline.mentions
            lowered.words, lowered.is_generator = (
                (*mentions.words, *mentions.texts, *mentions.names),
                later.outline.is_generator,
            )
            lowered.later = later
            del lowered.body
            if later.outline.head:
                del lowered.parameters
        outer_words |= self.words
        self.words, self.yields = outer_words, outer_yields
        return lowered

    def parameter(self, node: cst.Param, kind: str) -> t.Parameter:
        annotation = self.one(node.annotation.annotation) if node.annotation else None
        return self.made(node, t.Parameter(node.name.value, kind, self.optional(node.default), annotation))

    def imports(self, node: cst.Import | cst.ImportFrom) -> t.Block:
        if isinstance(node, cst.Import):
            return [self.made(n, t.Import(n.evaluated_name, 0, None, n.evaluated_alias)) for n in node.names]
        module = (get_full_name_for_node(node.module) if node.module else None) or ""
        level = len(node.relative)
        if isinstance(node.names, cst.ImportStar):
            return [self.made(node, t.Import(module, level, "*", None))]
        self.words.update(name.evaluated_name for name in node.names)
        return [
            self.made(n, t.Import(module, level, n.evaluated_name, n.evaluated_alias)) for n in node.names
        ]


def _has_filter(body: t.Block) -> bool:
    return any(isinstance(each, t.If) for each in t.descend(body))


def _operation(operator: cst.CSTNode) -> str:
    name = type(operator).__name__.removesuffix("Assign")
    return OPERATIONS.get(name, name)


def _written_out(node: cst.Slice) -> slice | None:
    """If its ends are whole numbers or left out, and it has no step."""
    ends: list[int | None] = []
    for end in (node.lower, node.upper):
        match end:
            case None | cst.Integer():
                ends.append(end.evaluated_value if end else None)
            case cst.UnaryOperation(operator=cst.Minus(), expression=cst.Integer() as number):
                ends.append(-number.evaluated_value)
    return slice(*ends) if len(ends) == 2 and not node.step else None
