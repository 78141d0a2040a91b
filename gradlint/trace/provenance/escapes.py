"""Values that leave torch as Python numbers or NumPy arrays, and come back.

Nothing can be attached to a float. So one that comes back is matched to those that left in this pass: by its
value, or else by following the names that the program's bytecode stores it under.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from numbers import Real
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from gradlint.trace.lines.frames import Frames, outwards
from gradlint.trace.provenance.tags import UNTAGGED, TensorTag, TracedCut

ROUND_DIGITS = 4
HANDS_ON = ("RETURN_VALUE", "YIELD_VALUE")
COLLECTS = ("LIST_APPEND", "SET_ADD", "MAP_ADD")
ADDS = (".append", ".extend", ".add", ".update")
ENDS = ("STORE_", "POP_TOP", "POP_JUMP", *HANDS_ON)  # of a statement, more or less


class EscapedValue(NamedTuple):
    """A value that left torch as a Python number or a NumPy array."""

    number: float  # that left; 0 for a list or an array
    stems: frozenset[int]
    uses: dict[int, frozenset[int]]  # the instructions that may get it, by the id of their code


class EscapeTracker:
    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.latest: dict[TracedCut, EscapedValue] = {}  # since the last backward pass

    def note(self, tag: TensorTag, value: object) -> None:
        cuts, uses = [cut for cut in tag.nearest if cut.upstream], {}
        if not cuts:
            return
        for frame in self._users():
            uses[id(frame.f_code)], is_handed_on = _follow(frame.f_code, frame.f_lasti)
            if not is_handed_on:
                break
        for cut in cuts:
            cut.escaped = True
            if earlier := self.latest.pop(cut, None):
                for code, offsets in earlier.uses.items():
                    uses[code] = offsets | uses.get(code, frozenset())
            self.latest[cut] = EscapedValue(
                float(value) if isinstance(value, float | int) else 0.0, tag.stems, uses
            )

    def tag(self, value: object) -> TensorTag:
        """The tag of a number, list or array that may have come from one of the cuts."""
        number = _first_number(value) if self.latest else None
        if number is None:
            return UNTAGGED
        places = [(id(frame.f_code), frame.f_lasti) for frame in self._users()]
        matched = [cut for cut, escape in self.latest.items() if _is_scaled(escape.number, number)]
        led = [cut for cut, each in self.latest.items() if any(i in each.uses.get(c, ()) for c, i in places)]
        only = frozenset([cut := (matched or led or list(self.latest))[-1]])
        # With neither sign it is a mere guess, which a witness that never changes keeps from being proven.
        witness = None if matched else number if led else 0.0
        return TensorTag(only, only, only, stems=self.latest[cut].stems, witness=witness)

    def tag_of_shared(self, tensor: torch.Tensor) -> TensorTag:
        """No mode sees `from_numpy`. Its result is known by memory that torch cannot resize."""
        has_arrays = any(not escape.number for escape in self.latest.values())
        is_plain = has_arrays and type(tensor) is torch.Tensor and tensor.layout is torch.strided
        if is_plain and tensor.is_cpu and not (tensor.is_nested or tensor.is_complex()) and tensor.numel():
            is_shared = not tensor.requires_grad and not tensor.untyped_storage().resizable()
            return self.tag(float(tensor[(0,) * tensor.dim()])) if is_shared else UNTAGGED
        return UNTAGGED

    def _users(self) -> Iterator[FrameType]:
        return filter(self.frames.is_user, outwards(sys._getframe()))


@lru_cache(maxsize=256)
def _follow(code: CodeType, start: int) -> tuple[frozenset[int], bool]:
    """The later instructions that may get the result of one, and whether the caller may too."""
    names: set[str] = set()
    offsets: set[int] = set()
    is_handed_on = is_ended = holds = False
    statement: list[str] = []  # the names in it so far
    for each, following in pairwise([*dis.get_instructions(code), None]):
        assert each
        is_load, words = each.opname.startswith("LOAD"), _names(each)
        if is_ended and is_load:
            is_ended, holds, statement = False, False, []
        statement += words
        span = range(each.offset, following.offset if following else each.offset + 2)
        holds |= start in span or (is_load and not names.isdisjoint(words))
        is_ended |= each.opname.startswith(ENDS)
        if holds:
            offsets.update(span)
            is_handed_on |= each.opname in HANDS_ON or (each.opname in COLLECTS and code.co_name[-1] == ">")
            names.update(owner for owner, method in pairwise(statement) if method in ADDS)
            if each.opname.startswith("STORE_"):
                names.update(words or statement[-2:])  # or else it is `table[key] = ...`
    return frozenset(offsets), is_handed_on


def _names(instruction: dis.Instruction) -> list[str]:
    """The variables that it reads or sets. An attribute starts with a dot."""
    values = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    dot = "." if instruction.opname.endswith(("_ATTR", "_METHOD")) else ""
    is_access = instruction.opname.startswith(("LOAD_", "STORE_")) and "CONST" not in instruction.opname
    return [dot + value for value in values if is_access and isinstance(value, str)]


def _first_number(value: Any) -> float | None:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray) and value.size:
        value = value.flat[0]
    return float(value) if isinstance(value, Real) else None


def _is_scaled(left: float, back: float) -> bool:
    """A computed float has seven digits or more, so a round ratio between two is no accident."""
    return bool(back) and not _is_round(left) and (_is_round(back / left) or _is_round(left / back))


def _is_round(number: float) -> bool:
    return abs(float(f"{number:.{ROUND_DIGITS}g}") - number) <= 1e-12 * abs(number)
