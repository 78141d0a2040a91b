"""Decorators that only time, log or document. Leaving them out saves running a function once for each of a
wrapper's branches.
"""

from __future__ import annotations

from collections.abc import Hashable

from gradlint.flow import calls, tensors
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.values import Const, Func, Obj, Probe
from gradlint.syntax import tree

LONGEST_SETTING = 40  # a longer string that a decorator is given is prose


def is_transparent(m: Machine, decorator: Func, site: tree.Node) -> bool:
    """Whether what it makes of a function always passes the same arguments on, and gives the same result."""
    known, key = m.program.transparent, _key(decorator)
    if key not in known:
        known[key] = False
        with m.rehearsing():
            known[key] = _try_out(m, decorator, site)
    return known[key]


def _key(decorator: Func) -> Hashable:
    """A factory makes a new decorator for each use, and they differ by what it was given."""
    given = decorator.scope.cells.values() if decorator.scope.parent else ()
    settings = (
        value.node if isinstance(value, Func) else value
        for value in given
        if not (isinstance(value, Const) and len(str(value.value)) > LONGEST_SETTING)
    )
    return decorator.node, decorator.receiver, *settings


def _try_out(m: Machine, decorator: Func, site: tree.Node) -> bool:
    probe, start, ambient = Probe(), m.state.checkpoint(), m.ambient
    wrapper = calls.call(m, decorator, Arguments(site, [probe]))
    stored = (value for (cells, _), value in m.state.changes(start).items() if cells.born < start.time)
    if any(each is probe or each is wrapper for each in tensors.flattened(stored)):
        return False  # it is registered somewhere
    if not isinstance(wrapper, Func):
        return not probe.calls
    given = Arguments(site, [Obj(), Obj()], {"keyword": Obj()})
    result = calls.call(m, wrapper, given)
    is_passed_on = all(call == (given.values, ambient) for call in probe.calls)
    return result is probe.result and is_passed_on and not m.history.is_eventful()
