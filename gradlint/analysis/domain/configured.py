"""Values that a command line or a configuration file gives to a program.

Each is an unknown that remembers its default, and what each launch gives it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlint.analysis.domain.values import REST, Cells, Const, Obj, Seq, Value, record

SETTING = object()  # the key of a `Setting` among the attributes of the object that stands for it
SECTION = object()  # and of a `Section`


@dataclass(eq=False)
class Lessons:
    """What a run with open settings learns for the runs under the script's launches."""

    distinctions: set[tuple[Hashable, ...]] = field(default_factory=set)  # the columns that were asked about
    changed: set[str] = field(default_factory=set)  # the origins of settings that are rewritten out of sight
    has_settings: bool = False
    reads_a_file: bool = False  # of settings


@record
class Setting(Value):
    """An unknown that is most likely this value. Its tests are left open unless it `is_sure`."""

    value: Value | None
    is_sure: bool
    origin: str  # the file or the parser that it comes from
    column: tuple[Hashable, ...]  # what each launch gives it
    lessons: Lessons


@record
class Section(Value):
    """Parsed arguments, or a mapping in a configuration. Its settings are both attributes and items."""

    keys: tuple[str, ...]
    is_whole: bool  # it has no others
    origin: str
    column: tuple[Hashable, ...]  # the keys that each launch gives it
    lessons: Lessons


class Known(NamedTuple):
    value: Const | Seq  # a list is exact, and holds only constants
    is_sure: bool  # otherwise it is a default, which a user may override


def known(value: Value | None) -> Known | None:
    """The constant that a value is: in the code, under the present launch, or by default.

    To ask tells the linter that the value matters, so launches that differ in it are judged apart.
    """
    is_sure = True
    if isinstance(value, Obj) and isinstance(setting := value.attrs.get(SETTING), Setting):
        setting.lessons.distinctions.add(setting.column)
        value, is_sure = None if setting.origin in setting.lessons.changed else setting.value, setting.is_sure
    if isinstance(value, Seq) and value.items.exact:
        return Known(value, is_sure) if all(isinstance(each, Const) for each in value.items.values) else None
    return Known(value, is_sure) if isinstance(value, Const) else None


def is_setting(value: Value) -> bool:
    """A list that a launch gives is marked too, since nothing out of sight fills it."""
    return (type(value) is Obj and SETTING in value.attrs) or (type(value) is Seq and SETTING in value.cells)


def settled(value: Value) -> Value:
    """A setting's constant if that is sure, and else the value itself."""
    found = known(value) if is_setting(value) else None
    return found.value if found and found.is_sure else value


def section_of(value: Value | None) -> Section | None:
    found = value.attrs.get(SECTION) if type(value) is Obj else None
    return found if isinstance(found, Section) else None


def entries(value: Value) -> Cells | None:
    """What `**value` gives, if it is a section or a setting that may be one."""
    if not (isinstance(value, Obj) and (section := section_of(value))):
        return Cells([(REST, Obj())]) if is_setting(value) else None
    section.lessons.distinctions.add(section.column)
    if section.origin in section.lessons.changed:
        return Cells([(REST, Obj())])
    found = Cells((key, value.attrs.get(key) or value.part(key)) for key in section.keys)
    found.update((key, each) for key, each in value.attrs.items() if isinstance(key, str))
    found.update([] if section.is_whole else [(REST, Obj())])
    return found


def note_change(value: Value) -> None:
    """Any of a section's settings may have been rewritten."""
    if section := section_of(value):
        section.lessons.changed.add(section.origin)
