"""Parsed arguments and configurations as values.

A setting is a constant only where the launches of the present run agree on it. Otherwise it is an unknown
that remembers its default.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradlint.analysis.domain import configured
from gradlint.analysis.domain.configured import SECTION, SETTING, Section, Setting
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.values import NONE, REST, Const, Func, Map, Obj, Seq, Value, data
from gradlint.analysis.python import containers, texts
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.sources import plain
from gradlint.sources.launch import Launch
from gradlint.sources.plain import OPEN, Likely
from gradlint.syntax import outline

SET_BY_THE_LAUNCHER = ("rank", "asks-deepspeed")
READS = ("get", "items", "keys", "values")
EDITS = frozenset({"update", "pop", "setdefault", "merge_with", "merge_with_dotlist", "__setattr__"})
AS_A_DICT = frozenset({"vars", "__dict__"})
COMMAND_LINE = "the command line"  # an origin


def launches(m: Machine) -> Sequence[Launch]:
    return m.commands or m.code.launches(m.script)


def made(m: Machine, origin: str, default: Any, given: list[Any], holder: Obj | None = None) -> Value:
    """From the plain content that holds by default, and that under each of the `launches`."""
    m.lessons.has_settings = True
    m.lessons.reads_a_file |= origin != COMMAND_LINE and isinstance(plain.bare(default), dict)
    if origin in m.lessons.changed:
        default, given = OPEN, [OPEN] * len(given)
    return _Maker(m, origin).value(holder or data(), default, given)


@dataclass
class _Maker:
    m: Machine
    origin: str

    def value(self, holder: Obj, default: Any, given: list[Any]) -> Value:
        m = self.m
        contents = [*map(plain.bare, given)] if m.commands else [plain.bare(default)]
        first, column = contents[0], tuple(map(_text, given))
        if all(isinstance(each, dict) for each in contents):
            return self._section(holder, default, given, contents)
        is_shared = len({*map(_text, contents)}) == 1
        if is_shared and isinstance(first, list) and any(isinstance(each, dict) for each in first):
            m.lessons.distinctions.add(column)
            return sequence(self._entry(holder, n, default, given) for n in range(len(first)))
        value = _constant(first) if is_shared else None
        is_sure = bool(m.commands) and Likely not in map(type, given)
        if isinstance(value, Seq) and is_sure:
            value.cells[SETTING] = NONE
        # Little is computed with numbers, so they are only compared.
        if value and is_sure and type(getattr(value, "value", None)) not in (int, float):
            return value
        if any(each in ("True", "False") for each in column):  # it may be used as it is, with no test
            m.lessons.distinctions.add(column)
        holder.attrs[SETTING] = Setting(value, is_sure, self.origin, column, m.lessons)
        return holder

    def _section(self, holder: Obj, default: Any, given: list[Any], contents: list[dict[Any, Any]]) -> Obj:
        m = self.m
        mappings = [each if isinstance(each, dict) else {OPEN: OPEN} for each in map(plain.bare, given)]
        keys = tuple({key: None for each in (*contents, *mappings) for key in each if key is not OPEN})
        shared = tuple(key for key in keys if all(key in each for each in contents))
        is_free = Likely in map(type, given if m.commands else [default])
        is_whole = not is_free and all(len(each) == len(shared) for each in contents)
        holder.attrs[SECTION] = Section(
            shared, is_whole, self.origin, (*map(frozenset, mappings),), m.lessons
        )
        assigned = m.code.assigned(m.script, keys) if m.commands else ()
        for key in keys:
            if facts.of_attribute(key) not in SET_BY_THE_LAUNCHER:
                value = self._entry(holder, key, default, given, may_be_sure=key not in assigned)
                if key in shared and not (isinstance(value, Obj) and SETTING in value.attrs):
                    holder.attrs[key] = value
        return holder

    def _entry(
        self, holder: Obj, key: str | int, default: Any, given: list[Any], may_be_sure: bool = True
    ) -> Value:
        def inside(content: Any) -> Any:
            if isinstance(content, Likely):
                return plain.likely(inside(content.value))
            found = content.get(key, OPEN) if isinstance(content, dict) else plain.at(content, [str(key)])
            return found if may_be_sure else plain.likely(found)

        return self.value(holder.part(str(key)), inside(default), [*map(inside, given)])


def _text(content: Any) -> str:
    if isinstance(content, Likely):
        return f"?{_text(content.value)}"
    if isinstance(content, list):
        return repr([*map(_text, content)])
    return repr(content.value if isinstance(content, Const) else content)


def _constant(content: Any) -> Value | None:
    """A default that is written in the code stays the `Const` that knows its place."""
    if isinstance(content, list):
        items = [*map(_constant, content)]
        return sequence(filter(None, items)) if all(isinstance(each, Const) for each in items) else None
    if content is OPEN or isinstance(content, (dict, Likely)):
        return None
    return content if isinstance(content, Const) else Const(content)


def content_of(value: Value | None) -> Any:
    """What `made` takes for a value of the program's."""
    if not (found := configured.known(value)):
        return OPEN
    content = list(found.value.items.values) if isinstance(found.value, Seq) else found.value
    return content if found.is_sure else Likely(content)


def read(m: Machine, name: str, launch: Launch | None) -> Any:
    """A path starts where the launch runs, or near the code that names it."""
    found = m.code.config_file(name, launch.file, launch.folder) if launch else OPEN
    return m.code.config_file(name, m.frame.scope.module.file, "") if found is OPEN else found


def contents_of_file(m: Machine, path: Value) -> tuple[str, Any, list[Any]] | None:
    """Its name, and its content by default and under each launch."""
    found = configured.known(path)
    if not (found and isinstance(found.value, Const) and isinstance(name := found.value.value, str)):
        return None
    given = [read(m, name, each) for each in launches(m)]
    return name, read(m, name, None), given if found.is_sure else [*map(plain.likely, given)]


def from_file(m: Machine, path: Value) -> Value:
    m.lessons.has_settings |= configured.is_setting(path)
    name, default, given = contents_of_file(m, path) or ("", OPEN, [])
    if not any(isinstance(plain.bare(each), dict) for each in (default, *given)):
        return data()
    return made(m, name, default, given)


def method(m: Machine, receiver: Obj, name: str, args: Arguments) -> Value | None:
    if isinstance(setting := receiver.attrs.get(SETTING), Setting):
        return _derived(receiver, setting, name, args)
    if name in EDITS:
        configured.note_change(receiver)
    if name not in READS or not (entries := configured.entries(receiver)):
        return None
    if name == "get":
        key = getattr(args.at([0]), "value", None)
        return m.read(receiver, key, args.site) if isinstance(key, str) and key in entries else None
    listed = containers.method(m, Map(entries), name, args)
    return sequence(containers.iterate(m, listed).values, exact=False)


def _derived(receiver: Obj, setting: Setting, name: str, args: Arguments) -> Value | None:
    """As in `args.targets.split(",")`."""
    found = configured.known(receiver)
    text = getattr(found.value, "value", None) if found else None
    if not (isinstance(text, str) and (value := texts.method(text, name, args))):
        return None
    result = data() if args.values else receiver.parts.setdefault(f"(){name}", data())
    result.attrs[SETTING] = replace(setting, value=value)
    return result


def store(m: Machine, section: Obj, key: Hashable, value: Value) -> None:
    if isinstance(key, str):
        m.state.set(section.attrs, key, value)
    elif key is REST:
        configured.note_change(section)


def hand_over(function: Func, args: Arguments) -> None:
    """A function that is not followed may rewrite the settings that it is given."""
    for value in args.values:
        if section := configured.section_of(value):
            code = function.node
            has_items = section.origin != COMMAND_LINE or code.has(AS_A_DICT)
            if "setattr" in code.words or (has_items and code.has(EDITS | {outline.OVERWRITES})):
                configured.note_change(value)
