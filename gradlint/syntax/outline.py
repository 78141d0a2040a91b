"""A text's outline: its top-level statements and its functions, with their places and what they mention.

It decides which code is worth libcst's time. The standard `ast` makes it, at a fifth of the cost.

libcst parses the inside of a function only when that runs, and a whole file only if its syntax is newer than
the running Python's.
"""

from __future__ import annotations

import ast
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

LONGEST_WORD = 200
# Words that stand for syntax. No identifier or string is taken for one, since each has a space.
RETURNS_A_SUM, OVERWRITES, COLLECTS = "return a + b", "a += b", "self.a = [b]"
RETURNS_A_CONTAINER, TAKES_OBJECTS = "return [a]", "a: list[C]"
SUM, RESULT = "a + b", "the result"  # stand among variables, for where a value comes from and goes to
RESULT_NAME = ast.Name(RESULT, ast.Load())
ANY_MEMBER = "*"  # `self` is passed on
QUOTE = "'"  # marks a string among the words, and sorts before any identifier
AFTER_QUOTE = chr(ord(QUOTE) + 1)
SET, SET_FALSE = " =", " = False"  # follow the name of an attribute
DISCARDED = " ()"  # follows a name whose call is a statement of its own
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
Position = tuple[int, int]  # the row from 1, and the column in UTF-8 bytes
Imported = tuple[str, int, str | None]  # the module, the level, and the name after `from module import`


class Refusal(Exception):
    """A text is not Python that can be read. The message gives the cause."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


class Mentions(NamedTuple):
    words: list[str]  # attributes and keywords
    texts: list[str]  # short strings
    names: list[str]  # such as "nn.Linear", unless they start from a local variable
    members: list[str]  # of `self` and `super()`


class Function(NamedTuple):
    """One that is not inside another."""

    name: str  # "f", or "C.m"
    head: int  # the row of its `def` if its parameters can wait too, since no default needs to run; else 0
    start: Position  # of its body
    end: Position
    size: int  # in statements
    is_generator: bool
    mentions: Mentions


class Statement(NamedTuple):
    """One of the top level, or several that share a row."""

    rows: tuple[int, int]
    kind: str  # "import", "definition", "main" (the `if __name__` guard), "whole" (all of a text), or ""
    binds: list[str]  # other than by an import
    imports: list[str]
    mentions: Mentions  # outside its functions
    functions: list[Function]
    classes: dict[str, list[str]]  # with their bases
    attributes: dict[str, Mentions]  # for "C.a", what the methods of C put there


class Outline(NamedTuple):
    statements: list[Statement]
    imports: dict[str, list[Imported]]  # by the name that is bound, in any scope; "*" too


def outline(text: str) -> Outline | None:
    """None where the running Python refuses the text. Then libcst, which knows newer syntax, decides."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the checked code
            module = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    groups: list[list[ast.stmt]] = []
    for node in module.body:
        if groups and node.lineno == groups[-1][-1].end_lineno:
            groups[-1].append(node)
        else:
            groups.append([node])
    imports: dict[str, list[Imported]] = {}
    return Outline([_statement(group, imports) for group in groups if not _is_text(group)], imports)


def restored(statements: Any, imports: Any) -> Outline:
    """From JSON."""
    return Outline(
        [
            Statement(
                tuple(rows),
                kind,
                binds,
                imported,
                Mentions(*mentions),
                [Function(*each[:-1], Mentions(*each[-1])) for each in functions],  # type: ignore[call-arg]
                classes,
                {name: Mentions(*each) for name, each in attributes.items()},
            )
            for rows, kind, binds, imported, mentions, functions, classes, attributes in statements
        ],
        {name: [*map(tuple, targets)] for name, targets in imports.items()},
    )


def _statement(nodes: list[ast.stmt], imports: dict[str, list[Imported]]) -> Statement:
    found = Statement(
        (_first_row(nodes[0]), nodes[-1].end_lineno or 0), "", [], [], Mentions([], [], [], []), [], {}, {}
    )
    scan = _Scan(found, imports)
    scan.walk(nodes)
    binds = scan.bound | {name for name in scan.changed if name not in imports}
    return found._replace(
        kind=_kind(nodes), binds=sorted(binds), imports=scan.imported, mentions=scan.mentions()
    )


def _kind(nodes: list[ast.stmt]) -> str:
    match nodes:
        case [ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef()]:
            return "definition"
        case [ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[])]:
            return "main"
        case [ast.If(body=body, orelse=[])] if _kind(body) == "import":
            return "import"
    return "import" if all(isinstance(node, (ast.Import, ast.ImportFrom)) for node in nodes) else ""


def _is_text(nodes: list[ast.stmt]) -> bool:
    return all(isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) for node in nodes)


def _first_row(node: ast.stmt) -> int:
    decorators: list[ast.expr] = getattr(node, "decorator_list", [])
    return decorators[0].lineno if decorators else node.lineno


def _is_unregistered(value: ast.expr | None) -> bool:
    """Whether it may be a plain container, or something that is made and then converted."""
    if type(value) is ast.Call:  # the commonest, and `match` is slow
        called: Any = value.func
        is_container = getattr(called, "id", "") in ("list", "tuple", "dict", "OrderedDict", "defaultdict")
        return is_container or (type(called) is ast.Attribute and type(called.value) is ast.Call)
    match value:
        case ast.Name() | ast.Attribute() | ast.Constant():
            return False
        case ast.BinOp(left=ast.Call(made)) | ast.BinOp(right=ast.Call(made)) if _dotted(made).endswith(
            "Parameter"
        ):
            return True
        case ast.IfExp(body=then, orelse=otherwise) | ast.BinOp(left=then, right=otherwise):
            return _is_unregistered(then) or _is_unregistered(otherwise)
        case ast.List(parts) | ast.Tuple(parts) if parts:
            return not all(isinstance(part, ast.Constant) for part in parts)
    return isinstance(value, (ast.List, ast.Dict, ast.ListComp, ast.DictComp))


def _containers_of_objects(arguments: ast.arguments) -> Iterator[str]:
    """The parameters that are declared as `list[C]` or `*name: C`, where `C` is a class but no builtin."""
    for each in (*arguments.args, *arguments.kwonlyargs, arguments.vararg):
        kind = each and each.annotation
        if isinstance(kind, ast.Subscript) and _dotted(kind.value).lower().endswith("list"):
            kind = kind.slice
        elif each is not arguments.vararg:
            continue
        if each and kind and not _dotted(kind).islower():
            yield each.arg


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return (holder := _dotted(node.value)) and f"{holder}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


class _Scan:
    """Collects what the code of one scope mentions. It reads every node of a project, so it is kept lean."""

    def __init__(self, into: Statement, imports: dict[str, list[Imported]], owner: str = "") -> None:
        self.into, self.imports = into, imports
        self.owner = owner  # the class around it
        self.receiver: str | None = None  # in a function: the name of `self`, or ""
        self.words: list[str] = []
        self.names: list[str] = []
        self.members: list[str] = []
        self.bound: set[str] = set()
        self.imported: list[str] = []
        self.changed: set[str] = set()  # names whose attributes or items are assigned
        self.outer: set[str] = set()  # by `global`
        self.flows: dict[str, list[str]] = {}  # for each variable, the names in what is assigned to it
        self.containers: set[str] = set()  # variables
        self.stored: set[str] = set()  # those that become attributes of `self`
        self.returned: set[str] = set()
        self.size, self.is_generator = 0, False

    def mentions(self, since: tuple[int, int, int] = (0, 0, 0)) -> Mentions:
        words, names, members = self.words[since[0] :], set(self.names[since[1] :]), self.members[since[2] :]
        if self.receiver is not None:
            names = {
                name
                for name in names
                if (head := name.partition(".")[0]) not in self.bound
                or head in self.outer
                or head in self.imports
            }
        distinct = sorted(set(words))
        texts = [word[1:] for word in distinct[: bisect_left(distinct, AFTER_QUOTE)]]
        return Mentions(distinct[len(texts) :], texts, sorted(names - {SUM}), sorted(set(members)))

    def walk(self, nodes: list[Any]) -> None:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            kind = type(node)
            if kind is ast.Name:
                if type(node.ctx) is ast.Load:
                    self.names.append(node.id)
                    if node.id == self.receiver:
                        self.members.append(ANY_MEMBER)
                else:
                    self.bound.add(node.id)
            elif kind is ast.Constant:
                if type(text := node.value) is str and len(text) <= LONGEST_WORD and " " not in text:
                    self.words.append(QUOTE + text)
            elif kind is ast.Call:  # the commonest with parts, so it takes the short way
                pending += (node.func, *node.args)
                for keyword in node.keywords:
                    pending.append(keyword.value)
                    if keyword.arg:
                        self.words.append(keyword.arg)
            elif kind in PARTS:
                read, fields = PARTS[kind]
                if read is None or not read(self, node, pending):
                    for name in fields:
                        part = getattr(node, name)
                        pending += part if type(part) is list else (part,)
            elif kind is str:  # a name that a pattern or a handler binds
                self.bound.add(node)

    # A method that is named after a class of `ast` says whether it has dealt with the node's parts.

    def Attribute(self, node: Any, pending: list[Any]) -> bool:
        is_read, parts = type(node.ctx) is ast.Load, []
        while type(node) is ast.Attribute:
            parts.append(node.attr)
            node = node.value
        self.words += parts
        if not is_read:
            self.words.append(parts[0] + SET)
        if type(node) is not ast.Name:
            if type(node) is ast.Call and getattr(node.func, "id", "") == "super":
                self.members.append(parts[-1])
            pending.append(node)
        elif node.id != self.receiver:
            self.names.append(".".join([node.id, *reversed(parts)]))
            if not is_read:
                self.changed.add(node.id)
        elif is_read or len(parts) > 1:
            self.members.append(parts[-1])
        return True

    def Subscript(self, node: ast.Subscript, _: object) -> None:
        if type(node.ctx) is not ast.Load:
            self.words.append(OVERWRITES)
            if isinstance(node.value, ast.Name):
                self.changed.add(node.value.id)

    def keyword(self, node: ast.keyword, _: object) -> None:
        if node.arg:
            self.words.append(node.arg)

    def BinOp(self, node: ast.BinOp, _: object) -> None:
        if type(node.op) in (ast.Add, ast.Sub):
            self.names.append(SUM)

    def Global(self, node: ast.Global, _: object) -> None:
        self.outer.update(node.names)

    def Yield(self, *_: object) -> None:
        self.is_generator = True

    YieldFrom = Yield

    def If(self, *_: object) -> None:
        self.size += 1

    While = For = With = If

    def Expr(self, node: ast.Expr, _: object) -> None:
        self.size += 1
        if isinstance(node.value, ast.Call) and (name := _dotted(node.value.func)):
            self.names.append(name + DISCARDED)
            if isinstance(node.value.func, ast.Attribute) and node.value.func.attr in ("append", "extend"):
                self._note_attribute(node.value.func.value, node.value.args, is_container=True)

    def AugAssign(self, node: ast.AugAssign, pending: list[Any]) -> bool:
        self.size += 1
        self.words.append(OVERWRITES)
        self.names.append(name := _dotted(node.target) or SUM)
        self.flows.setdefault(name, []).append(SUM)
        pending.append(node.target)
        self._note_flow(node.target, node.value)
        return True

    def Return(self, node: ast.Return, _: object) -> bool:
        self.size += 1
        self._note_flow(RESULT_NAME, node.value)
        self.words += [RETURNS_A_CONTAINER] * _is_unregistered(node.value)
        self.returned.add(getattr(node.value, "id", ""))
        return True

    def _note_flow(self, target: ast.expr, value: ast.expr | None) -> None:
        """Of a dict, only the entry that frameworks take for the loss counts."""
        names, words = len(self.names), len(self.words)
        self.walk([value])
        if isinstance(target, ast.Subscript) and getattr(target.slice, "value", None) == "loss":
            target = target.value
        if isinstance(target, ast.Name) and (
            not isinstance(value, ast.Dict) or f"{QUOTE}loss" in self.words[words:]
        ):
            self.flows.setdefault(target.id, []).extend(self.names[names:])

    def returns_a_sum(self) -> bool:
        reached = [RESULT]
        for name in reached:
            reached += self.flows.pop(name.partition(".")[0], ())
        return not {SUM, "sum"}.isdisjoint(reached)

    def Assign(self, node: ast.Assign | ast.AnnAssign, pending: list[Any]) -> bool:
        self.size += 1
        value, targets = node.value, node.targets if isinstance(node, ast.Assign) else [node.target]
        if type(targets[0]) is ast.Tuple and type(value) is ast.Tuple:
            for part, given in zip(targets[0].elts, value.elts, strict=False):
                self._note_attribute(part, [given], _is_unregistered(given))
        pending += targets
        if isinstance(target := targets[0], ast.Name) and _is_unregistered(value):
            self.containers.add(target.id)
        if isinstance(target, ast.Attribute):
            if isinstance(value, ast.Constant) and value.value is False:
                self.words.append(target.attr + SET_FALSE)
            if self._note_attribute(target, [value], _is_unregistered(value)):
                return True
        elif isinstance(target, ast.Subscript):
            self._note_attribute(target.value, [value], is_container=True)
        self._note_flow(target, value)
        return True

    AnnAssign = Assign

    def _note_attribute(self, target: ast.expr, values: list[Any], is_container: bool) -> bool:
        """If the target is an attribute of `self`, read the values, and note that it may hold them."""
        if not (isinstance(target, ast.Attribute) and self.receiver == getattr(target.value, "id", None)):
            return False
        since = len(self.words), len(self.names), len(self.members)
        self.words += [COLLECTS] * is_container
        self.stored.update(each.id for each in values if isinstance(each, ast.Name))
        self.walk(values)
        earlier = self.into.attributes.setdefault(f"{self.owner}.{target.attr}", Mentions([], [], [], []))
        for known, more in zip(earlier, self.mentions(since), strict=True):
            known += more
        return True

    def Import(self, node: ast.Import | ast.ImportFrom, _: object) -> bool:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            target: Imported = (alias.name if alias.asname else name, 0, None)
            if isinstance(node, ast.ImportFrom):
                target = node.module or "", node.level, alias.name
                self.words.append(alias.name)
            if target not in self.imports.setdefault(name, []):
                self.imports[name].append(target)
            self.imported.append(name)
        return True

    ImportFrom = Import

    def ClassDef(self, node: ast.ClassDef, pending: list[Any]) -> bool:
        self.bound.add(node.name)
        if self.receiver is not None:
            return False
        name = f"{self.owner}.{node.name}".lstrip(".")
        bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
        self.into.classes[name] = [*filter(None, map(_dotted, bases))]
        inner = _Scan(self.into, self.imports, name)
        inner.words, inner.names = self.words, self.names
        decorators = (each for decorator in node.decorator_list for each in ast.walk(decorator))
        keys = [each for each in decorators if type(each) is ast.Constant]  # under which it may be registered
        inner.walk([*keys, *node.bases, *node.body])
        return True

    def FunctionDef(self, node: ast.FunctionDef, pending: list[Any]) -> bool:
        self.bound.add(node.name)
        if self.receiver is not None:
            self.words.append(node.name)
            return self.Lambda(node, pending)
        arguments = node.args
        self.walk([*node.decorator_list, *arguments.defaults, *arguments.kw_defaults])
        inner = _Scan(self.into, self.imports, self.owner)
        first = [*arguments.posonlyargs, *arguments.args][:1]
        inner.receiver = first[0].arg if first and self.owner else ""
        inner.walk([arguments, *node.decorator_list, *node.body])
        inner.words += [TAKES_OBJECTS] * any(_containers_of_objects(arguments))
        inner.words += [COLLECTS] * bool(inner.containers & inner.stored)
        inner.words += [RETURNS_A_CONTAINER] * bool(inner.containers & inner.returned)
        inner.words += [RETURNS_A_SUM] * inner.returns_a_sum()
        start, end = (
            (_first_row(node.body[0]), node.body[0].col_offset),
            (node.end_lineno or 0, node.end_col_offset or 0),
        )
        name = f"{self.owner}.{node.name}".lstrip(".")
        defaults = (each for each in (*arguments.defaults, *arguments.kw_defaults) if each)
        can_wait = all(type(each) is ast.Constant for each in defaults) and node.lineno < start[0]
        head = node.lineno if can_wait and not getattr(node, "type_params", ()) else 0
        self.into.functions.append(
            Function(name, head, start, end, inner.size, inner.is_generator, inner.mentions())
        )
        return True

    AsyncFunctionDef = FunctionDef

    def Lambda(self, node: Any, pending: list[Any]) -> bool:
        """Its code counts as that of the scope around it, but its `yield` and its variables do not."""
        is_generator, bound = self.is_generator, set(self.bound)
        body = node.body if type(node.body) is list else [node.body]
        self.walk([node.args, *getattr(node, "decorator_list", ()), *body])
        self.is_generator, self.bound = is_generator, bound
        return True

    def comprehension(self, node: ast.comprehension, pending: list[Any]) -> bool:
        pending += [node.iter, *node.ifs]
        return True

    def arg(self, node: ast.arg, _: object) -> bool:
        """Naming a class in an annotation runs none of its code."""
        self.bound.add(node.arg)
        return True


PARTS = {
    kind: (getattr(_Scan, name, None), [each for each in kind._fields if each not in ("ctx", "op", "ops")])
    for name, kind in vars(ast).items()
    if isinstance(kind, type) and issubclass(kind, ast.AST)
}
