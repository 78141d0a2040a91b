"""Parts of a library's model that the deep tier need not follow twice.

A model repeats one block many times, and runs it at every step. If one such block has run with no cut, no
loss, no write to a weight and none of the user's code, the mode stands back while its like run on uncut
values.
"""

from __future__ import annotations

from typing import NamedTuple

from torch.compiler import is_compiling
from torch.nn import Module, Sequential

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.patches import Patches, add_module_post_hook
from gradlint.trace.lines.frames import is_library_class
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import Run
from gradlint.trace.tiers.mode import DeepTierMode

FEWEST_MODULES = 8  # for a smaller part, standing back costs more than it saves


class Build(NamedTuple):
    """What a module is made of."""

    number: int  # the same for the same classes in the same tree
    size: int  # 0 if any of it is the user's, or has been given code of its own


class Call(NamedTuple):
    module: int  # its id
    key: tuple[int, bool]  # of its build, and whether it is training
    events: int  # before it


class QuietParts:
    def __init__(self, run: Run, mode: DeepTierMode) -> None:
        self.run, self._mode = run, mode
        self.skipped: int | None = None  # the id of the module that is running unfollowed
        self._builds: WeakTable[Module, Build] = WeakTable()
        self._numbers: dict[tuple[object, ...], int] = {}
        self._is_quiet: dict[tuple[int, bool], bool] = {}
        self._open: list[Call] = []
        self._hook = Patches()

    def start(self) -> None:
        for name in ("register_forward_hook", "register_forward_pre_hook"):
            self.run.before(Module, name, lambda *_, **__: self._builds.clear())

    def forget(self) -> None:
        """The mode is left as it is."""
        self._hook.close()
        self.skipped, self._open, self._is_quiet = None, [], {}
        self._builds.clear()

    def begin(self, module: Module) -> None:
        run = self.run
        if type(module) is Sequential or (build := self._build(module)).size < FEWEST_MODULES:
            return
        key = build.number, module.training
        is_quiet = self._is_quiet.get(key)
        if (
            is_quiet is False
            or run.is_compiled
            or run.has_replicas
            or run.follows_weights
            or run.by_deepspeed
        ):
            return
        if not run.provenance.is_all_clear():
            return
        if not self._open:
            add_module_post_hook(self._hook, self._after_forward)
        self._open.append(Call(id(module), key, self._events()))
        if is_quiet and self._mode.lift():
            self.skipped = id(module)

    def _after_forward(self, module: Module, args: object, result: object) -> None:
        if not is_compiling() and self._open and self._open[-1].module == id(module):
            self.run.contained(self._end)

    def _end(self) -> None:
        call = self._open.pop()
        self._is_quiet[call.key] = call.events == self._events()
        if not self._open:
            self._hook.close()
        if self.skipped == call.module:
            self.skipped = None
            self._mode.put_back()

    def _events(self) -> int:
        return self.run.provenance.cuts_made + self.run.timeline.marks + self._mode.noteworthy

    def _build(self, module: Module) -> Build:
        if (build := self._builds.get(module)) is None:
            build = self._builds[module] = Build(-1, 0)  # also for a module that holds its own parent
            if not is_library_class(kind := type(module)) or internals.has_own_code(module):
                return build
            parts = [self._build(each) for _, each in internals.children(module).items() if each is not None]
            sizes = [each.size for each in parts]
            number = self._numbers.setdefault((kind, *parts), len(self._numbers))
            build = self._builds[module] = Build(number, 1 + sum(sizes) if all(sizes) else 0)
        return build
