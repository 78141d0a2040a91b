"""Values that a command line or a configuration file gives to a program."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from gradlint.analysis.domain.values import Const, Obj, Seq, Value, record

SETTING = object()  # the key of a `Setting` among the attributes of the object that stands for it


@dataclass(eq=False)
class Lessons:
    """What a run with open settings learns for the runs under the script's launches."""

    distinctions: set[tuple[Hashable, ...]] = field(default_factory=set)  # the columns that were asked about
    changed: set[str] = field(default_factory=set)  # the origins of settings that are rewritten out of sight


@record
class Setting(Value):
    """An unknown that is most likely this value. Its tests are left open unless it `is_sure`."""

    value: Value | None
    is_sure: bool
    origin: str  # the file or the parser that it comes from
    column: tuple[Hashable, ...]  # what each launch gives it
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
