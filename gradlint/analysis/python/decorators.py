"""Decorators that only time, log or document. Leaving them out saves running a function once for each of a
wrapper's branches.
"""

from __future__ import annotations

from collections.abc import Hashable

from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import Cond, Const, Either, Func, Obj, Probe, Value
from gradlint.analysis.python import conditions, generators
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree


def is_transparent(m: Machine, decorator: Func, site: tree.Node) -> bool:
    """Whether what it makes of a function always passes the same arguments on, and gives the same result."""
    known, key = m.transparent, _key(decorator)
    if key not in known:
        known[key] = False
        names = decorator.scope.module.scope.cells
        defined = len(names)  # reading a name that is defined only later adds it
        with m.rehearsing():
            is_idle = not generators.depends_on_time(decorator.node) and _try_out(m, decorator, site)
            known[key] = is_idle and not _calls_one_of(
                decorator.node, [n for n in [*names][defined:] if isinstance(names[n], Obj)]
            )
    return known[key]


def _calls_one_of(function: tree.FunctionDef, names: list[Hashable]) -> bool:
    callees = [each.function for each in tree.calls(function.body)]
    return any(isinstance(each, tree.Name) and each.id in names for each in tree.descend(callees))


def _key(decorator: Func) -> Hashable:
    """A factory makes a new decorator for each use. They differ by the settings that may choose a branch."""

    def essence(value: Value) -> Hashable:
        match value:
            case Func():
                return value.node
            case Const(str() as text) if text not in decorator.node.words:
                return bool(text)
            case Obj(cls=None, is_module=False):
                return value.type
            case Either():
                return tuple(map(essence, value.options))
            case Cond():
                return conditions.is_about_deepspeed(value)
        return value

    given = decorator.scope.cells.values() if decorator.scope.parent else ()
    return decorator.node, decorator.receiver, *map(essence, given)


def _try_out(m: Machine, decorator: Func, site: tree.Node) -> bool:
    probe, start, ambient = Probe(), m.state.checkpoint(), m.ambient
    wrapper = m.call(decorator, Arguments(site, [probe]))
    stored = (value for (cells, _), value in m.state.changes(start).items() if cells.born < start.time)
    if any(each is probe or each is wrapper for each in flattened(stored)):
        return False  # it is registered somewhere
    if not isinstance(wrapper, Func):
        return not probe.calls
    given = Arguments(site, [Obj(), Obj()], {"keyword": Obj()})
    result = m.call(wrapper, given)
    is_passed_on = all(call == (given.values, ambient) for call in probe.calls)
    return result is probe.result and is_passed_on and not m.history.is_eventful()
