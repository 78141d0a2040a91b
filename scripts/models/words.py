"""Reads from a library's source each name that a model could give to a module or a parameter.

It starts at the model's classes, and follows every class, function and registry that they mention.
An attribute counts unless its value is plainly no module, so a word too many is likelier than one too few.
"""

import ast
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from torch import nn

from scripts.models.library import Library

NAMED_BY_STRING = {"add_module", "register_module", "register_parameter", "setattr", "__setattr__"}
KEYED = {"ModuleDict", "ParameterDict", "OrderedDict"}
PLAIN_CALLS = {"int", "float", "bool", "str", "len", "min", "max", "sum", "round", "tuple", "to_2tuple"}
PLAIN_TYPES = {"int", "float", "bool", "str", "None", "Optional", "Union", "tuple", "Tuple", "list", "List"}
# What torch registers by itself, under one keyword or another.
ADDED_BY = {
    "weight_norm": "parametrizations original0 original1 weight_g weight_v",
    "spectral_norm": "parametrizations original weight_orig",
    "MultiheadAttention": "in_proj_weight in_proj_bias out_proj bias_k bias_v "
    "q_proj_weight k_proj_weight v_proj_weight",
    **dict.fromkeys(("LSTMCell", "GRUCell", "RNNCell"), "weight_ih weight_hh bias_ih bias_hh"),
    **dict.fromkeys(
        ("LSTM", "GRU", "RNN"),
        " ".join(
            f"{kind}_l#{way}"
            for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            for way in ("", "_reverse")
        ),
    ),
}


@dataclass
class Reading:
    words: set[str] = field(default_factory=set)
    mentioned: set[str] = field(default_factory=set)
    leads: list[Any] = field(default_factory=list)  # the objects that the mentions stand for
    is_open: bool = False


def read(library: Library, starts: Iterable[Any]) -> Reading:
    whole = Reading({"weight", "bias"})
    reached = _reached(library, starts)
    layers = {
        base for cls in reached if inspect.isclass(cls) and nn.Module in cls.__mro__ for base in cls.__mro__
    }
    for each, reading in reached.items():
        if each in layers or not inspect.isclass(
            each
        ):  # the attributes of a config or a builder are no parts
            whole.words |= reading.words
            whole.mentioned |= reading.mentioned
            whole.is_open |= library.swaps_in(each.__module__, reading.mentioned)
    whole.words.update(word for name in whole.mentioned & ADDED_BY.keys() for word in ADDED_BY[name].split())
    return whole


def _reached(library: Library, starts: Iterable[Any]) -> dict[Any, Reading]:
    reached: dict[Any, Reading] = {}
    waiting = [each for start in starts for each in _definitions(start)]
    while waiting:
        each = waiting.pop()
        module = each.__module__
        if each not in reached and (library.holds_layers(module) or module == nn.Transformer.__module__):
            reached[each] = _read_one(module, each.__qualname__.partition(".")[0])
            waiting += reached[each].leads
    return reached


def _definitions(value: Any, depth: int = 3) -> Iterator[Any]:
    """The classes and functions that a global stands for."""
    if inspect.isclass(value):
        yield from value.__mro__
    elif inspect.isfunction(value):
        yield inspect.unwrap(value)
    elif depth and isinstance(value, partial):
        yield from _definitions([value.func, *value.keywords.values()], depth - 1)
    elif depth and isinstance(value, dict | list | tuple):
        for each in dict.values(value) if isinstance(value, dict) else value:
            yield from _definitions(each, depth - 1)


@cache
def _statements(module: str) -> dict[str, list[ast.stmt]]:
    """A file's definitions by name, with those under an `if` or a `try`."""
    found: dict[str, list[ast.stmt]] = {}
    waiting: list[ast.AST] = [ast.parse(inspect.getsource(sys.modules[module]))]
    for node in waiting:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            found.setdefault(node.name, []).append(node)
        elif not isinstance(node, ast.expr):
            waiting += ast.iter_child_nodes(node)
    return found


@cache
def _read_one(module: str, name: str) -> Reading:
    reading = Reading()
    nodes = [node for statement in _statements(module).get(name, ()) for node in _walk(statement)]
    scope = vars(sys.modules[module]) | dict(_imported(nodes, sys.modules[module]))
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            reading.words.update(_registered(node))
        elif isinstance(node, ast.Name | ast.Attribute):
            reading.mentioned.add(_last_name(node))
            reading.leads += _definitions(_resolved(node, scope))
    return reading


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """All but decorators, annotations and tests of type, which build nothing."""
    if isinstance(node, ast.Call) and _last_name(node.func) == "isinstance":
        return
    yield node
    if isinstance(node, ast.JoinedStr):
        return
    for name, value in ast.iter_fields(node):
        if name not in ("decorator_list", "annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _walk(child)


def _imported(nodes: list[ast.AST], module: ModuleType) -> Iterator[tuple[str, Any]]:
    """What functions import from their own library."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.level:
            try:
                source = import_module(
                    resolve_name("." * node.level + (node.module or ""), module.__package__)
                )
                yield from (
                    (each.asname or each.name, getattr(source, each.name, None)) for each in node.names
                )
            except ImportError:  # of an optional package
                continue


def _resolved(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolved(node.value, scope)
        return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _registered(function: ast.FunctionDef) -> Iterator[str]:
    nodes = list(_walk(function))
    arguments = (*function.args.args, *function.args.kwonlyargs)
    plain = {"config", *(each.arg for each in arguments if _is_plain_type(each.annotation))}
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value and not _is_plain(node.value, plain):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for each in target.elts if isinstance(target, ast.Tuple) else [target]:
                    if isinstance(each, ast.Attribute):
                        yield each.attr
                    elif isinstance(each, ast.Subscript) and _may_register(each.value, function):
                        yield from _strings([each.slice])
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    if any(_last_name(call.func) in KEYED or _is_named_elsewhere(call) for call in calls):
        yield from _strings(nodes)
        yield from (
            k.arg for c in calls if _last_name(c.func) in {*KEYED, "dict"} for k in c.keywords if k.arg
        )
    yield from _strings(name for call in calls if (name := _given_name(call)))


def _may_register(owner: ast.expr, function: ast.FunctionDef) -> bool:
    """Whether the keys stored in `owner` may name modules: it is one, or a dict to make one from."""
    return not isinstance(owner, ast.Name) or owner.id == "self" or function.name == "__init__"


def _given_name(call: ast.Call) -> ast.expr | None:
    """The `name` in `add_module(name, module)` and its like."""
    return call.args[-2] if _last_name(call.func) in NAMED_BY_STRING and len(call.args) > 1 else None


def _is_named_elsewhere(call: ast.Call) -> bool:
    return not isinstance(_given_name(call), ast.Constant | ast.JoinedStr | None)


def _strings(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Those that could be names. `#` stands for what is formatted in, which is nearly always a number."""
    return (text for text in map(_template, nodes) if re.fullmatch(r"[\w#]*[a-zA-Z][\w#]*", text, re.ASCII))


def _template(node: ast.AST) -> str:
    match node:
        case ast.Constant(value=str(text)):
            return re.sub(r"\{\w*\}|%[ds]", "#", text)
        case ast.JoinedStr():
            return "".join(map(_template, node.values))
        case ast.BinOp(op=ast.Add()):
            return _template(node.left) + _template(node.right)
        case ast.BinOp(op=ast.Mod(), left=text) | ast.Call(func=ast.Attribute(attr="format", value=text)):
            return _template(text)
    return "#"


def _is_plain_type(annotation: ast.expr | None) -> bool:
    return annotation is not None and set(re.findall(r"\w+", ast.unparse(annotation))) <= PLAIN_TYPES


def _is_plain(value: ast.expr, names: set[str]) -> bool:
    """Whether a value is surely no module and no parameter."""
    match value:
        case ast.Constant() | ast.Compare() | ast.UnaryOp() | ast.JoinedStr() | ast.Tuple(elts=[]):
            return True
        case ast.BinOp(op=ast.Add() | ast.Mult()):  # a Sequential can be added to and multiplied
            return _is_plain(value.left, names) or _is_plain(value.right, names)
        case ast.BinOp():
            return True
        case ast.Name():
            return value.id in names
        case ast.Attribute() | ast.Subscript():
            return _is_plain(value.value, names)
        case ast.IfExp():
            return _is_plain(value.body, names) and _is_plain(value.orelse, names)
        case ast.BoolOp():
            return all(_is_plain(each, names) for each in value.values)
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, *_]):
            return _is_plain(owner, names)
        case ast.Call(func=ast.Name(id=name)):
            return name in PLAIN_CALLS
    return False
