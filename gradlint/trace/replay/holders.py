"""Reading what a Python object holds as a flat list, and making it hold such a list again."""

from __future__ import annotations

import array
import operator
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from types import CellType, FunctionType
from typing import Any, NamedTuple

from gradlint.trace.hooks.internals import script_attributes
from gradlint.trace.replay import known

EMPTY = object()  # a slot or a closure's variable that is not set


class ContentAccess(NamedTuple):
    """The functions that read and write one kind of object's contents, without running a subclass's code."""

    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], None]

    def restore(self, holder: Any, contents: list[Any]) -> None:
        if not are_same(self.read(holder), contents):
            self.write(holder, contents)


def are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _read_mapping(base: Any, mapping: Any) -> list[Any]:
    return list(chain.from_iterable(list(base.items(mapping))))


def _write_mapping(base: Any, mapping: Any, contents: list[Any]) -> None:
    """It is never emptied first, since it may be the globals of running code."""
    keys = contents[::2]
    wanted = set(map(id, keys))
    for key in [key for key in base.keys(mapping) if id(key) not in wanted]:
        base.__delitem__(mapping, key)
    for key, value in zip(keys, contents[1::2], strict=True):
        base.__setitem__(mapping, key, value)
    if not are_same(list(base.keys(mapping)), keys):
        for key, value in zip(keys, contents[1::2], strict=True):
            base.__delitem__(mapping, key)
            base.__setitem__(mapping, key, value)


def _read_collection(base: Any, collection: Any) -> list[Any]:
    return list(base.__iter__(collection))


def _write_collection(base: Any, collection: Any, contents: list[Any]) -> None:
    base.clear(collection)
    (set.update if base is set else base.extend)(collection, contents)


def _read_bytes(buffer: Any) -> list[Any]:
    return [memoryview(buffer).tobytes()]


def _write_bytes(buffer: Any, contents: list[Any]) -> None:
    buffer[:] = array.array(buffer.typecode, contents[0]) if isinstance(buffer, array.array) else contents[0]


def _read_cell(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return [EMPTY]


def _write_cell(cell: CellType, contents: list[Any]) -> None:
    if contents[0] is EMPTY:
        del cell.cell_contents
    else:
        cell.cell_contents = contents[0]


def _write_function(function: FunctionType, contents: list[Any]) -> None:
    function.__code__, function.__defaults__, function.__kwdefaults__ = contents


def _write_class(kind: type, contents: list[Any]) -> None:
    wanted = dict(zip(contents[::2], contents[1::2], strict=True))
    for name in vars(kind).keys() - wanted.keys():
        type.__delattr__(kind, name)
    for name, value in wanted.items():
        if vars(kind).get(name, EMPTY) is not value:
            type.__setattr__(kind, name, value)


def _write_script(module: Any, contents: list[Any]) -> None:
    for name, value in zip(contents[::2], contents[1::2], strict=True):
        module.setattr(name, value)


def _read_instance(slots: list[Any], instance: Any) -> list[Any]:
    kind = type(instance)
    contents = [kind, known.variables(instance) if kind.__dictoffset__ else EMPTY]
    for slot in slots:
        try:
            contents.append(slot.__get__(instance))
        except AttributeError:
            contents.append(EMPTY)
    return contents


def _write_instance(slots: list[Any], instance: Any, contents: list[Any]) -> None:
    kind, attributes, *values = contents
    if type(instance) is not kind and isinstance(kind, type):  # parametrizations swap a module's class
        object.__setattr__(instance, "__class__", kind)
    if type(attributes) is dict and known.variables(instance) is not attributes:
        object.__setattr__(instance, "__dict__", attributes)
    for slot, value in zip(slots, values, strict=True):
        if value is not EMPTY:
            slot.__set__(instance, value)
        else:
            with suppress(AttributeError):
                slot.__delete__(instance)


def of_instances(kind: type) -> ContentAccess | None:
    """Their class, their `__dict__` and their slots."""
    slots = [slot for base in kind.__mro__ for slot in known.slots(base)]
    if not (slots or kind.__dictoffset__):
        return None
    return ContentAccess(partial(_read_instance, slots), partial(_write_instance, slots))


def of_container(kind: type) -> ContentAccess | None:
    return next((CONTAINERS[base] for base in kind.__mro__ if base in CONTAINERS), None)


CLASS = ContentAccess(lambda kind: list(chain.from_iterable(vars(kind).items())), _write_class)
SCRIPT = ContentAccess(lambda module: list(chain.from_iterable(script_attributes(module))), _write_script)
CONTAINERS: dict[type, ContentAccess] = {
    **{
        base: ContentAccess(partial(_read_mapping, base), partial(_write_mapping, base))
        for base in (dict, OrderedDict)
    },
    **{
        base: ContentAccess(partial(_read_collection, base), partial(_write_collection, base))
        for base in (list, set, deque)
    },
    **dict.fromkeys((bytearray, array.array), ContentAccess(_read_bytes, _write_bytes)),
    CellType: ContentAccess(_read_cell, _write_cell),
    FunctionType: ContentAccess(
        lambda each: [each.__code__, each.__defaults__, each.__kwdefaults__], _write_function
    ),
}
