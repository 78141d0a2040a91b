"""Tables in which a setting picks a class: a module, or a dict that decorators fill as files are imported.

An entry is made when it is first asked for.
"""

from __future__ import annotations

from gradlint.analysis.domain import configured
from gradlint.analysis.domain.values import Class, Const, Func, Map, Namespace, Value
from gradlint.analysis.python import imports
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree


def empty_dict(m: Machine) -> Map:
    """One that a top level makes, by itself or in the constructor of a plain class, may be a registry."""
    running = (frame.function for frame in m.frames if frame.function)
    is_early = all(f.node.name == "__init__" and f.owner and not f.owner.is_foreign for f in running)
    return Map(sought=set() if is_early else None)


def look_up(m: Machine, registry: Map, key: Value) -> Value | None:
    """What a decorator has put under the key, which may be the default of a setting."""
    if registry.sought is None:
        return None
    match configured.known(key):
        case Const(str() as name), _:
            if name not in registry.cells and name not in registry.sought:
                registry.sought.add(name)
                _register(m, name)
            found = registry.cells.get(name)
            return found if isinstance(found, (Class, Func)) else None
    return None


def in_module(m: Machine, module: Namespace, key: Value, site: tree.Node) -> Value | None:
    """The class or function of this name, as in `models.__dict__[args.arch]`."""
    match configured.known(key):
        case Const(str() as name), _ if name.isidentifier():
            found = imports.member(m, module, name, site)
            return found if isinstance(found, (Class, Func)) else None
    return None


def _register(m: Machine, key: str) -> None:
    for file, name in m.code.decorated(m.script, key):
        module = imports.load(m, file)
        with imports.aside(m):
            imports.define(m, module, name)
            if isinstance(defined := module.scope.cells.get(name), (Class, Func)):
                with imports.as_on_import(m, module):
                    for source in reversed(defined.node.decorators):
                        if isinstance(decorator := m.deferred(source), Func):
                            m.call(decorator, Arguments(source, [defined]))
