"""Strings, as far as a program makes names and paths of its constants and settings."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from gradlint.analysis.domain import configured
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.values import Const, Obj, Value, data
from gradlint.analysis.python.machine import Arguments
from gradlint.syntax import tree

LONGEST = 1000
METHODS = {"lower": (0,), "upper": (0,), "strip": (0, 1), "split": (0, 1)}  # with counts of arguments


def of(value: Value | None) -> str | None:
    return value.value if isinstance(value, Const) and isinstance(value.value, str) else None


def method(text: str, name: str, args: Arguments) -> Value | None:
    """Those by which the text of a setting is commonly tidied, taken apart or put into another."""
    if name == "format" and not args.keywords:
        return filled(text, "{}", args.positional, args.site)
    given = [each for each in map(of, args.positional) if each is not None]
    if len(given) != len(args.values) or len(given) not in METHODS.get(name, ()) or given[:1] == [""]:
        return None
    result = getattr(text, name)(*given)
    return sequence(map(Const, result)) if isinstance(result, list) else Const(result)


def filled(template: str, hole: str, values: Sequence[Value], site: tree.Node) -> Value | None:
    pieces = template.split(hole)
    if len(pieces) != len(values) + 1 or any(hole[0] in each for each in pieces):
        return None
    return joined([part for pair in zip_longest(map(Const, pieces), values) for part in pair if part], site)


def joined(parts: Sequence[Value], site: tree.Node | None) -> Value | None:
    """With a setting in it, the text is a setting too. None if another part is unknown."""
    settings, pieces = [], []
    for part in parts:
        if setting := _setting(part):
            settings.append(setting)
        elif of(part) is None:
            return None
        pieces.append(of(setting.value if setting else part))
    whole = "".join(filter(None, pieces))
    value = Const(whole, site) if None not in pieces and len(whole) < LONGEST else None
    if len({each.origin for each in settings}) != 1:
        return None if settings else value
    made, column = data(), tuple(zip(*(each.column for each in settings), strict=False))
    made.attrs[configured.SETTING] = replace(settings[0], value=value, is_sure=False, column=column)
    return made


def _setting(value: Value) -> configured.Setting | None:
    found = value.attrs.get(configured.SETTING) if type(value) is Obj else None
    return found if isinstance(found, configured.Setting) else None


def is_one(value: Value) -> bool:
    setting = _setting(value)
    return of(setting.value if setting else value) is not None
