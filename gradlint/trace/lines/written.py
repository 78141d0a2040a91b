"""Reads the source of a line that has run, to see how the user wrote it."""

from __future__ import annotations

import ast
import builtins
import linecache
import re
import warnings
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

from gradlint.trace.lines.frames import position_of

ACCESS = re.compile(r"\w+(\.\w+|\[('\w+'|\d+)\])*")


class FramePosition(NamedTuple):
    """Where a frame was. The frame itself would keep the program's variables alive."""

    code: CodeType
    row: int
    instruction: int

    @classmethod
    def of(cls, frame: FrameType) -> FramePosition:
        return cls(frame.f_code, frame.f_lineno, frame.f_lasti)

    @property
    def file(self) -> ast.Module:
        """It is empty if the source is gone."""
        return _parsed("".join(linecache.getlines(self.code.co_filename)))


@lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them once
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return ast.parse("")


@lru_cache(maxsize=64)
def callee(place: FramePosition) -> str:
    """What is called there, such as "encoder" or "nets['actor']"; or "" if that has no name."""
    position = position_of(place.code, place.instruction)
    calls = [
        node
        for node in ast.walk(place.file)
        if isinstance(node, ast.Call)
        and (
            (node.end_lineno, node.end_col_offset) == (position.end_row, position.end)
            if position
            else node.lineno == place.row
        )
    ]
    name = ast.unparse(calls[0].func).removeprefix("self.") if len(calls) == 1 else ""
    return name if ACCESS.fullmatch(name) and name != "self" and not hasattr(builtins, name) else ""


def calls_of(code: CodeType, method: str) -> list[int]:
    """The rows, in a function's whole file or cell, that call a method of this name."""
    calls = (node.func for node in ast.walk(FramePosition(code, 0, 0).file) if isinstance(node, ast.Call))
    return [each.lineno for each in calls if isinstance(each, ast.Attribute) and each.attr == method]
