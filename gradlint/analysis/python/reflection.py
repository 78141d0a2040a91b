"""Code that reaches a class or an attribute by its name. The name may be the default of a setting."""

from __future__ import annotations

from gradlint.analysis.domain import configured, structure
from gradlint.analysis.domain.values import NONE, Class, Const, Func, Namespace, Obj, Ref, Tensor, Value
from gradlint.analysis.python import conditions, containers, imports, instances, members, registries
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree


def call(m: Machine, name: str, args: Arguments) -> Value | None:
    match name, args.positional:
        case "isinstance", [value, kind]:
            return instances.test(m, value, kind)
        case "issubclass", [value, kind]:
            return conditions.about((name, value, kind))
        case "hasattr", [Obj(cls=Class() as cls), Const(str() as attribute)] if cls.defines(attribute):
            return Const(True)
        case "getattr", [holder, Const(str() as attribute), *default]:
            found = m.read(holder, attribute, args.site)
            if default in ([NONE], [Const(False)]) and isinstance(found, Obj) and found.parent:
                found.attrs[structure.MAY_BE_ABSENT] = NONE
            return found
        case "getattr", [Namespace() as module, key, *_]:
            return registries.in_module(m, module, key, args.site)
        case "getattr", [Obj() as holder, *_]:
            return structure.some_part(holder)
        case "vars", [holder] if isinstance(holder, Namespace) or configured.section_of(holder):
            return holder  # its members are items too
        case "globals", []:
            return m.frame.scope.module
        case "eval", [text]:
            return _definition(m, text, args.site)
        case "importlib.import_module", [text]:
            return _module(m, text)
        case "setattr", [holder, Const(str() as attribute), value]:
            members.write(m, holder, attribute, value, args.site)
            return NONE
        case "setattr", [holder, attribute, _] if not isinstance(attribute, Const):
            configured.note_change(holder)
            _may_replace_any(m, holder)
    return None


def _may_replace_any(m: Machine, holder: Value) -> None:
    """Each result that it keeps may be gone."""
    if isinstance(holder, Obj):
        for name, value in list(holder.attrs.items()):
            if isinstance(name, str) and isinstance(value, Tensor) and value.node:
                m.state.set(holder.attrs, name, containers.picked(value))


def _definition(m: Machine, text: Value, site: tree.Node) -> Value | None:
    """The project's class or function that a dotted name means."""
    found: Value | None = m.frame.scope.module
    for name in _dotted(text) or [""]:
        found = imports.member(m, found, name, site) if name and isinstance(found, Namespace) else None
    return found if isinstance(found, (Class, Func)) else None


def _module(m: Machine, text: Value) -> Value | None:
    found = imports.by_name(m, ".".join(parts)) if (parts := _dotted(text)) else None
    return None if isinstance(found, Ref) else found


def _dotted(text: Value) -> list[str]:
    match configured.known(text):
        case Const(str() as name), _ if all(map(str.isidentifier, name.split("."))):
            return name.split(".")
    return []
