"""`def`, `lambda` and `class`."""

from __future__ import annotations

from dataclasses import replace

from gradlint.analysis.domain.values import Class, Func, Manager, Obj, Pending, Ref, Scope, Value, options
from gradlint.analysis.python import calls, decorators, following
from gradlint.analysis.python.machine import Arguments, Frame, Machine
from gradlint.syntax import tree

KINDS = {
    "builtins.staticmethod": "staticmethod",
    "builtins.classmethod": "classmethod",
    "builtins.property": "property",
    "functools.cached_property": "cached property",
    "functools.cache": "cached",
    "functools.lru_cache": "cached",
    "contextlib.contextmanager": "contextmanager",
}
SUPPLIES = object()  # on a decorator: the argument that it passes to its function
EMPTY_BASES = (Ref("builtins.object"), Ref("abc.ABC"), Ref("typing.Protocol"), Ref("typing.Generic"))


def define(m: Machine, node: tree.FunctionDef | tree.ClassDef) -> Value:
    return _class(m, node) if isinstance(node, tree.ClassDef) else _function(m, node)


def _function(m: Machine, node: tree.FunctionDef) -> Value:
    scope, owner = m.frame.scope, m.frame.owner
    scope.capture()
    # A method does not see the names of its class's body.
    home = scope.parent if owner and scope.parent else scope
    parameters = [] if node.later and node.later.outline.head else node.parameters  # those can wait
    defaults = tuple(
        (each.name, m.evaluate(each.default))
        for each in parameters
        if each.default and not isinstance(each.default, tree.Literal)
    )
    plain = Func(node, home, owner, defaults=defaults)
    function: Value = plain
    for source in reversed(node.decorators):
        function = _decorate(m, function, source)
        if isinstance(function, Func) and function.node is node:
            plain = function
    if node.name:
        m.functions[node] = plain
    return function


def _decorate(m: Machine, function: Value, source: tree.Node) -> Value:
    """A decorator that cannot be followed is taken to leave the function as it is."""
    if isinstance(source, tree.Attribute) and source.name in ("setter", "deleter"):
        getter = m.evaluate(source.value)
        return getter if isinstance(getter, Func) else function
    called = source.function if isinstance(source, tree.Call) else source
    if isinstance(called, tree.Name) and _takes_only_settings(source):
        named = m.deferred(called)
        if isinstance(named, Func) and following.leaves_gradients_alone(m, named):
            return function
    decorator = m.deferred(source)
    if isinstance(decorator, Obj) and decorator.type in KINDS:  # it was called with settings
        decorator = Ref(decorator.type)
    if (
        isinstance(decorator, Class)
        and decorator.defines("__call__")
        and not (decorator.is_foreign or m.frame.owner)
    ):
        return calls.construct(m, decorator, Arguments(source, [function]))
    if not isinstance(function, Func):
        return function
    if isinstance(decorator, Ref):
        if decorator.name == "abc.abstractmethod":
            return replace(function, kind=function.kind or "abstract")
        if decorator.name in KINDS:
            return replace(function, kind=KINDS[decorator.name])
        if m.libraries.is_manager(decorator.name):
            decorator = m.call(decorator, Arguments(source))
    if isinstance(decorator, Obj) and SUPPLIES in decorator.attrs:
        first = (each.name for each in function.node.parameters[:1])
        return replace(
            function, defaults=(*function.defaults, *((n, decorator.attrs[SUPPLIES]) for n in first))
        )
    if isinstance(decorator, (Manager, Pending)):
        return replace(function, managers=(*function.managers, decorator))
    if isinstance(decorator, Func) and not decorators.is_transparent(m, decorator, source):
        wrapped = m.call(decorator, Arguments(source, [function]))
        return wrapped if isinstance(wrapped, Func) else function
    return function


def _takes_only_settings(decorator: tree.Node) -> bool:
    given = [*decorator.positional, *decorator.keywords] if isinstance(decorator, tree.Call) else []
    return not any(isinstance(each, (tree.Attribute, tree.FunctionDef)) for each in tree.descend(given))


def _class(m: Machine, node: tree.ClassDef) -> Class:
    written = (base.value if isinstance(base, tree.Subscript) else base for base in node.bases)  # `Base[T]`
    bases = [options(m.evaluate(base))[0] for base in written]
    ancestors = [each for base in bases if isinstance(base, Class) for each in (base, *base.ancestors)]
    foreign = [b for b in bases if not isinstance(b, Class) and b not in EMPTY_BASES]
    names = [b.name for b in foreign if isinstance(b, Ref)] + [each.type for each in ancestors if each.type]
    made = Class(
        node,
        ancestors=list(reversed(dict.fromkeys(reversed(ancestors)))),  # a shared base comes last
        type=next(filter(m.libraries.describes, names), names[0] if names else ""),
        is_foreign=bool(foreign) or any(each.is_foreign for each in ancestors),
        file=m.frame.scope.module.file,
    )
    frame = Frame(Scope(m.frame.scope, m.frame.scope.module, made.cells), m.state.checkpoint(), owner=made)
    with m.entering(frame):
        m.run(node.body)
    m.state.keep(made.cells, frame.start)
    return made
