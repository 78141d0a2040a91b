"""Objects that still run a class or function as it was before its cell was edited."""

from __future__ import annotations

import ast
import gc
import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType, ModuleType
from typing import Any

from gradlint.core.finding import KERNEL, Span
from gradlint.core.observation import Trace
from gradlint.core.text import listed
from gradlint.jupyter.history import CellHistory, ExecutedCell

MOST_OBJECTS = 20_000  # that are searched behind one variable
MOST_ITEMS = 1_000  # a longer list or dictionary is data


@dataclass(frozen=True)
class OldDefinition:
    name: str
    cell: ExecutedCell
    new_cell: int

    def holds(self, span: Span) -> bool:
        is_in_cell = (span.filename, span.cell) == (KERNEL, self.cell.number)
        return is_in_cell and span.row in self.cell.definitions[self.name]


def notices(history: CellHistory, traces: Sequence[Trace]) -> list[str]:
    """One for each old definition that a traced cell has used."""
    traced = [cell for trace in traces if (cell := history.cell(trace.start.cell or 0))]
    needs = {name for cell in traced for name in cell.names[0]}
    seen = [span for trace in traces for span in trace.ran]
    seen += [span for trace in traces for each in trace.observations for span in each.spans]
    return [
        _notice(history, old, _holders(history, old, list(history.shell.user_ns)))
        for old in _old_definitions(history)
        if all(cell.number != old.cell.number for cell in traced)
        and (any(map(old.holds, seen)) or _holders(history, old, needs))
    ]


def _notice(history: CellHistory, old: OldDefinition, holders: list[str]) -> str:
    changed = f"In[{old.new_cell}] has changed `{old.name}`"
    if not holders:
        return (
            f"{changed}, but this run still used the old one of In[{old.cell.number}]. "
            "Make the object that holds it again."
        )
    cells = (each for each in history.current() if each.number != old.cell.number)  # it would undo the change
    makers = [f"In[{cell.number}]" for cell in cells if not cell.names[1].isdisjoint(holders)]
    uses, it = ("uses", "it") if len(holders) == 1 else ("use", "them")
    how = f" (run {', then '.join(makers)})" if makers else ""
    return (
        f"{changed}, but {listed(holders)} still {uses} the old one of In[{old.cell.number}]. "
        f"Make {it} again{how}, and any optimizer with {it}."
    )


def _old_definitions(history: CellHistory) -> Iterator[OldDefinition]:
    """Those whose name now stands for other code, from a later cell."""
    cells = {number: ExecutedCell(number, text, None) for number, text in history.texts().items()}
    for cell in cells.values():
        for name in cell.definitions:
            now = _cells_of(history, history.shell.user_ns.get(name), name)
            new = cells.get(max(now, default=0))
            # A class that extends its earlier self, as in `class Net(Net)`, runs both on purpose.
            is_anew = new and new.number > cell.number and cell.number not in now and name in new.definitions
            if new and is_anew and _code(new, name) != _code(cell, name):
                yield OldDefinition(name, cell, new.number)


def _code(cell: ExecutedCell, name: str) -> list[str]:
    """Comments and layout make no difference to it."""
    return [ast.dump(node) for node in cell.statements if getattr(node, "name", None) == name]


def _cells_of(history: CellHistory, value: Any, name: str) -> set[int]:
    """The cells that gave it its code under this name, if it is a function or a class."""
    if type(value) is FunctionType:
        functions = [value] if value.__name__ == name else []
    else:
        bases = value.__mro__ if issubclass(type(value), type) else ()
        functions = [each for base in bases if base.__name__ == name for each in vars(base).values()]
    inner = (inspect.unwrap(each) for each in functions if type(each) in (FunctionType, staticmethod))
    files = {each.__code__.co_filename for each in inner if type(each) is FunctionType}
    return {cell.number for file in files if (cell := history.find(file))}


def _holders(history: CellHistory, old: OldDefinition, variables: Iterable[str]) -> list[str]:
    """Those of the variables that lead to it. IPython's own, such as `_` and `Out`, do not count."""
    shell = history.shell

    def leads_to_it(variable: str) -> bool:
        held = _behind(shell.user_ns.get(variable), [shell, shell.user_ns])
        code = {id(piece): piece for piece in (each if _is_code(each) else type(each) for each in held)}
        return any(old.cell.number in _cells_of(history, piece, old.name) for piece in code.values())

    own = (each for each in variables if not each.startswith("_") and each not in shell.user_ns_hidden)
    return list(filter(leads_to_it, own))


def _is_code(value: object) -> bool:
    return issubclass(type(value), type | FunctionType)


def _behind(root: object, barred: list[object]) -> Iterator[object]:
    """It, and the nearest of what it holds. None of their code runs."""
    pending, seen = deque([root]), {id(root), *map(id, barred)}
    while pending:
        value: Any = pending.popleft()
        yield value
        is_data = type(value) in (list, tuple, dict, set) and len(value) > MOST_ITEMS
        is_end = _is_code(value) or issubclass(type(value), ModuleType | FrameType)
        if len(seen) < MOST_OBJECTS and not (is_data or is_end):
            inside = {id(each): each for each in gc.get_referents(value) if gc.is_tracked(each)}
            pending += (each for key, each in inside.items() if key not in seen)
            seen.update(inside)
