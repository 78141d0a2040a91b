"""What a replay knows of packages and types: the lists of rules/replay.toml, and whose code is whose."""

from __future__ import annotations

import struct
import sys
from functools import cache
from types import MemberDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

from gradlint.core import data, facts
from gradlint.trace.lines.frames import is_library_file

LISTS = data.read(data.RULES / "replay.toml")
IMMUTABLE_TYPE, HEAP_TYPE = 1 << 8, 1 << 9  # flags of a class; the second says that it was made at run time
POINTER = struct.calcsize("P")


@cache
def is_listed(name: str, section: str) -> bool:
    return any(name == entry or name.startswith(f"{entry}.") for entry in LISTS[section])


def has_listed_base(kind: type, section: str) -> bool:
    return any(is_listed(qualified(base), section) for base in kind.__mro__)


def qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_known(module: str) -> bool:
    """Whether the module is a library's that the replay trusts. A user's file may have the same name."""
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:
        return not is_users(variables(sys.modules.get(package)))
    return _is_known_library(module)


@cache
def _is_known_library(module: str) -> bool:
    has_facts = any(module.partition(".")[0] in library.packages for library in facts.built_in())
    return has_facts or any(is_listed(module, each) for each in ("known", "swallowed", "swallowed-objects"))


def is_users(namespace: dict[str, Any]) -> bool:
    file = namespace.get("__file__")
    return namespace.get("__name__") == "__main__" or (isinstance(file, str) and not is_library_file(file))


def is_changeable_class(kind: type) -> bool:
    """A class written in Python, by the user or in an unknown library."""
    is_mutable = kind.__flags__ & HEAP_TYPE and not kind.__flags__ & IMMUTABLE_TYPE
    setters = (vars(each).get("__setattr__") for each in type(kind).__mro__[:-2])  # short of `type`'s own
    if not is_mutable or WrapperDescriptorType in map(type, setters):  # as for ctypes and pybind11
        return False
    return not is_known_class(kind) and is_known_class(compiled_base(kind))


def is_known_class(kind: type) -> bool:
    """A class that does not say where it is from claims to be a builtin."""
    is_nameless = kind.__module__ == "builtins" and kind.__flags__ & HEAP_TYPE
    return not is_nameless and is_known(str(kind.__module__))


def variables(value: object) -> dict[str, Any]:
    """An object's `__dict__`, without waking a lazy module or running any other code of the object's."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def find(name: str) -> tuple[Any, str] | None:
    """The module or class that holds a dotted name, and the name's last part. Nothing is imported."""
    path, _, last = name.rpartition(".")
    owner: Any = sys.modules.get(path)
    if owner is None and path and (outer := find(path)):
        owner = member(*outer)
    return (owner, last) if member(owner, last) is not None else None


def member(owner: object, name: str) -> Any:
    return getattr(owner, name, None) if isinstance(owner, type) else variables(owner).get(name)


def loaded_modules() -> dict[str, ModuleType]:
    return {name: each for name, each in sys.modules.copy().items() if issubclass(type(each), ModuleType)}


def slots(kind: type) -> list[MemberDescriptorType]:
    if "__slots__" not in vars(kind):
        return []
    return [each for each in vars(kind).values() if type(each) is MemberDescriptorType]


def compiled_base(kind: type) -> type:
    """The nearest base that keeps state where Python cannot see it; `object` if there is none."""
    while (base := kind.__base__) is not None and kind.__flags__ & HEAP_TYPE:
        has_new_dict = bool(kind.__dictoffset__) and not base.__dictoffset__
        has_new_weak_list = bool(kind.__weakrefoffset__) and not base.__weakrefoffset__
        # Since Python 3.11 a class keeps these outside its size, at a negative offset.
        pointers = has_new_dict * (kind.__dictoffset__ > 0 or bool(kind.__itemsize__))
        pointers += has_new_weak_list * (kind.__weakrefoffset__ > 0) + len(slots(kind))
        if kind.__basicsize__ > base.__basicsize__ + POINTER * pointers:
            break
        kind = base
    return kind
