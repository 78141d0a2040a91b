"""All that a cell can reach, taken before a replay and put back after it.

Objects are restored in place, so that every reference to them stays good. Where the cell must not have the
object itself, whatever holds it is made to hold a stand-in until the rollback.
"""

from __future__ import annotations

import builtins
import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from gradlint.trace.lines.frames import nested_code
from gradlint.trace.replay import arrays, holders, known, process
from gradlint.trace.replay.gates import CallGates
from gradlint.trace.replay.halt import CannotReplay, ReplayStopper
from gradlint.trace.replay.holders import ContentAccess
from gradlint.trace.replay.outside import held_by_other_threads
from gradlint.trace.replay.stand_ins import ATOMS, StandIns
from gradlint.trace.replay.values import SavedValues

MOST_OBJECTS = 3_000_000
DICT = holders.CONTAINERS[dict]


class SavedContents(NamedTuple):
    holder: Any
    access: ContentAccess
    contents: list[Any]


class Snapshot:
    """The saved state of all that a cell can reach.

    Taking it changes nothing. `hand_over` gives the session to the replay, until `restore`.
    """

    def __init__(
        self,
        halt: ReplayStopper,
        gates: CallGates,
        code: CodeType,
        namespace: dict[str, Any],
        hidden: Iterable[str],
    ) -> None:
        self._stand_ins = StandIns(halt, gates, held_by_other_threads(halt))
        self._stand_ins.met.update({id(each): each for each in (sys.modules, vars(builtins))})
        self._values = SavedValues(halt)
        self._saved: list[SavedContents] = []
        self._swapped: list[SavedContents] = []  # those that hold a stand-in during the replay
        self._accesses: dict[type, list[ContentAccess]] = {}
        self._packages: set[str] = set()  # whose globals are saved
        self._undo = process.settings()
        try:
            with _without_collector():
                self._take(code, namespace, set(hidden) - set(code.co_names))
        except BaseException:
            self._values.close()
            raise
        self._modules = set(sys.modules)

    def hand_over(self) -> None:
        self._put_stand_ins(self._swapped)
        chosen = self._stand_ins.chosen
        for key in [key for key, each in chosen.items() if type(each) is torch.Tensor]:
            del chosen[key]  # a twin must die when the cell drops it
        references = Counter(self._stand_ins.met.keys())
        references.update(id(each.holder) for each in self._saved)
        objects = (each.contents for each in self._saved if not ATOMS.issuperset(map(type, each.contents)))
        references.update(map(id, chain.from_iterable(objects)))
        self._values.watch(self._stand_ins.met.values(), references)

    def drop_new_objects(self) -> None:
        """Their finalizers run now, while they still find stand-ins, and the device gets its room back."""
        self._stand_ins.finish()
        with suppress(Exception):  # `restore` follows, and says what it cannot do
            self._put_stand_ins(self._saved)
        gc.collect()

    def restore(self) -> list[str]:
        """Put everything back, and say what could not be."""
        holding: Iterable[process.Undo] = (
            partial(each.access.restore, each.holder, each.contents) for each in self._saved
        )
        rest: list[process.Undo] = [*self._undo, self._forget_new_modules, self._values.close]
        lost = []
        for undo in chain(holding, self._values.undo(), rest):
            try:
                undo()
            except Exception as error:  # the rest must still be put back
                lost.append(str(error))
        return list(dict.fromkeys(lost))

    def _put_stand_ins(self, saved: list[SavedContents]) -> None:
        chosen, swapped = self._stand_ins.chosen, set(map(id, self._swapped))
        for each in saved:
            contents = each.contents
            if id(each) in swapped:
                contents = [chosen.get(id(value), value) for value in contents]
            each.access.restore(each.holder, contents)

    def _take(self, code: CodeType, namespace: dict[str, Any], hidden: set[str]) -> None:
        gc.collect()
        self._stand_ins.met[id(namespace)] = namespace
        # These are sought everywhere, since a library may hold the only reference.
        sought = Module | Optimizer | torch.cuda.CUDAGraph
        trained = [each for each in gc.get_objects() if issubclass(type(each), sought)]
        self._save_namespace(namespace, hidden)
        self._save_attributes_named(code, namespace)
        for value in (*trained, *process.global_state()):
            self._stand_ins.of(value)
        while self._stand_ins.to_save:
            self._save(self._stand_ins.to_save.pop())
            if len(self._stand_ins.met) > MOST_OBJECTS:
                raise CannotReplay(f"the notebook's variables hold over {MOST_OBJECTS:,} objects")
        self._values.copy(trained)

    def _save(self, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, ModuleType):
            self._save_globals(known.variables(value))
            return
        if issubclass(kind, type):
            if known.is_changeable_class(value):
                self._save_contents(value, holders.CLASS)
                self._visit(value.__bases__)
            return
        if kind not in self._accesses:
            self._accesses[kind] = self._accesses_of(kind)
        for access in self._accesses[kind]:
            self._save_contents(value, access)
        if kind is FunctionType:
            self._save_surroundings(value)
        elif kind not in holders.CONTAINERS:
            self._save_compiled_part(value)

    def _accesses_of(self, kind: type) -> list[ContentAccess]:
        if kind.__name__ == "DeepSpeedEngine":
            raise CannotReplay("the model is in a DeepSpeed engine")
        if issubclass(kind, torch.ScriptModule):
            return [holders.SCRIPT]
        return list(filter(None, (holders.of_container(kind), holders.of_instances(kind))))

    def _save_compiled_part(self, value: Any) -> None:
        kind, numpy = type(value), sys.modules.get("numpy")
        if issubclass(kind, torch.Tensor):
            self._visit(self._values.add_tensor(value))
        elif issubclass(kind, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif issubclass(kind, torch.ScriptModule):
            self._values.copies_all = True  # its code writes out of sight
        elif numpy and issubclass(kind, numpy.ndarray):
            whole = arrays.owner(value)
            if whole is not value:
                self._visit([whole])
            elif value.dtype == object:
                self._save_contents(value, arrays.OBJECTS)
            elif value.dtype.hasobject:
                self._undo.append(partial(numpy.copyto, value, value.copy()))
            else:
                self._values.add_array(value)
        elif known.qualified(known.compiled_base(kind)) == "_thread._local":
            self._visit([value.__dict__])

    def _save_surroundings(self, function: FunctionType) -> None:
        self._visit(function.__closure__ or ())
        self._save_globals(function.__globals__)
        if known.is_users(function.__globals__):
            self._save_attributes_named(function.__code__, function.__globals__)

    def _save_globals(self, namespace: dict[str, Any]) -> None:
        name = str(namespace.get("__name__"))
        if id(namespace) not in self._stand_ins.met and not known.is_known(name):
            self._stand_ins.met[id(namespace)] = namespace
            self._packages.add(name.partition(".")[0])
            self._save_namespace(namespace, set())

    def _save_namespace(self, namespace: dict[str, Any], hidden: set[str]) -> None:
        """Which objects it holds is always restored. What is inside the hidden ones is not."""
        shown = [value for name, value in namespace.items() if name not in hidden and str(name)[:2] != "__"]
        self._visit(shown)
        self._saved.append(SavedContents(namespace, DICT, DICT.read(namespace)))
        self._swapped.append(self._saved[-1])

    def _save_contents(self, holder: Any, access: ContentAccess) -> None:
        saved = SavedContents(holder, access, access.read(holder))
        self._saved.append(saved)
        self._values.make_room(len(saved.contents))
        if ATOMS.issuperset(map(type, saved.contents)):
            return
        if not holders.are_same(list(map(self._stand_ins.of, saved.contents)), saved.contents):
            self._swapped.append(saved)

    def _save_attributes_named(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """A library's own state is not saved, apart from what the user's code names."""
        for part in nested_code(code):
            self._visit(process.modules_imported(part))
            for owner, name, is_set in process.attributes_named(part, namespace):
                if is_set:
                    self._undo.append(process.undo_setting(owner, name))
                elif name[:2] != "__" and isinstance(value := known.member(owner, name), dict | list | set):
                    self._visit([value])

    def _visit(self, values: Iterable[Any]) -> None:
        for value in values:
            self._stand_ins.of(value)

    def _forget_new_modules(self) -> None:
        """Those that may hold stand-ins, or have put themselves in globals that are now rolled back."""
        for name, module in known.loaded_modules().items():
            held = known.variables(module)
            is_compiled = str(held.get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
            is_rolled_back = name.partition(".")[0] in self._packages
            if name not in self._modules and is_rolled_back and not is_compiled and not known.is_known(name):
                del sys.modules[name]


@contextmanager
def _without_collector() -> Iterator[None]:
    """It would go through the growing snapshot again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
