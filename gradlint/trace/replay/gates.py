"""Gates in front of the functions and classes that a replay must not call, in every module that holds one.

Python cannot see what compiled code does. So unless its package is known, a call of it stops the replay.
"""

from __future__ import annotations

import ctypes
import enum
import importlib._bootstrap
import inspect
import io
import os
import pathlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from gradlint.trace.hooks.patches import Patches, patch, wrap
from gradlint.trace.lines.frames import is_library_file
from gradlint.trace.replay import known, trackers
from gradlint.trace.replay.halt import ReplayStopper, calling_module
from gradlint.trace.replay.proxies import Barrier, CallGate

Around = Callable[..., Any]
NUMBERS = (torch.Tensor, int, float, type(None), torch.dtype, torch.device)


class CallGates:
    def __init__(self, halt: ReplayStopper) -> None:
        self._halt = halt
        self._by_id: dict[int, Any] = {}  # of the function or class that each stands for
        self._methods: dict[tuple[type, str], Around] = {}
        self._placed = Patches()
        self._searched: set[str] = set()  # modules

    def add(self, original: Any, around: Around) -> None:
        self._by_id.setdefault(id(original), CallGate(self._halt, original, around))

    def search(self) -> None:
        """Make gates for what has been imported since the last search."""
        stops = {
            "stops": self._stop,
            "stops-others": self._stop_others,
            "stops-paths": self._stop_paths,
            "stops-modes": self._stop_modes,
        }
        for section, stop in stops.items():
            for step, names in known.LISTS[section].items():
                for name in names:
                    self._add_named(name, partial(stop, step))
        for name in known.LISTS["reads"]:
            self._add_named(name, self._let_through)
        swallow = partial(trackers.swallow, self._halt)
        for name in known.LISTS["swallowed"]:
            if "." in name:
                self._add_named(name, swallow)
        for name, module in known.loaded_modules().items():
            if name not in self._searched:
                self._searched.add(name)
                if known.is_listed(name, "swallowed") and not _is_trackers_inside(name):
                    for value in _interface(module):
                        self.add(value, swallow)
                elif not known.is_known(name):
                    for value in list(known.variables(module).values()):
                        self.for_compiled(value)

    def for_compiled(self, value: Any) -> Any:
        """The stand-in for an unknown package's compiled function, class or library; else None."""
        kind = type(value)
        if issubclass(kind, ctypes.CDLL) or (kind.__module__ == "_cffi_backend" and kind.__name__ == "Lib"):
            self._by_id.setdefault(id(value), Barrier(self._halt, value))
        elif callable(value) and _is_unknown_compiled(value):
            self.add(value, self._compute_or_stop)
        return self._by_id.get(id(value))

    def install(self) -> None:
        """Put the gates in place, until the replay ends."""
        self._halt.patches.callback(self._placed.close)
        self._place()
        wrap(self._halt.patches, importlib._bootstrap, "_load_unlocked", self._load)

    def _place(self) -> None:
        for (owner, name), around in self._methods.items():
            wrap(self._placed, owner, name, partial(self._if_replaying, around))
        if (accessor := vars(pathlib).get("_normal_accessor")) and id(io.open) in self._by_id:  # Python 3.10
            patch(self._placed, accessor, "open", self._by_id[id(io.open)])
        gated = self._by_id.keys()
        for name, module in known.loaded_modules().items():
            held = known.variables(module)
            if gated.isdisjoint(map(id, list(held.values()))) or _is_trackers_inside(name):
                continue
            for key, value in list(held.items()):
                if id(value) in gated and not name.startswith("gradlint"):
                    self._placed.callback(partial(_swap, held, key, self._by_id[id(value)], value))
                    held[key] = self._by_id[id(value)]

    def _load(self, load: Callable[[ModuleSpec], Any], spec: ModuleSpec) -> Any:
        """A library stays imported, so it must load to its end, and must not take a gate for real."""
        if not self._halt.applies():
            return load(spec)
        if spec.has_location and not is_library_file(str(spec.origin)) and not known.is_known(spec.name):
            self._halt.before(f"importing `{spec.name}` for the first time")
        with self._halt.exempt():
            try:
                self._placed.close()
                return load(spec)
            finally:
                self.search()
                self._place()

    def _add_named(self, name: str, around: Around) -> None:
        if found := known.find(name):
            if isinstance(found[0], type):
                self._methods[found] = around
            elif type(original := known.member(*found)) is not CallGate:
                self.add(original, around)

    def _if_replaying(self, around: Around, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if self._halt.applies() else original(*args, **kwargs)

    def _stop(self, step: str, /, *args: Any, **kwargs: Any) -> None:
        self._halt.before(step)

    def _stop_others(self, step: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not known.is_known(calling_module()):
            self._halt.before(step)
        return original(*args, **kwargs)

    def _stop_paths(self, step: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, str | os.PathLike) for each in (*args, *kwargs.values())):
            self._halt.before(step)
        return original(*args, **kwargs)

    def _stop_modes(self, step: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = inspect.signature(original).bind(*args, **kwargs).arguments.get("mode")
        if set(mode or "r") & set("wax+"):
            self._halt.before(step)
        return original(*args, **kwargs)

    def _let_through(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._halt.exempt():
            return original(*args, **kwargs)

    def _compute_or_stop(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A function that gets tensors, and otherwise only numbers, is a kernel: it is told of no file."""
        given = list(_flattened([*args, *kwargs.values()]))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        has_only_numbers = all(isinstance(each, NUMBERS) for each in given)
        if isinstance(original, type) or not (tensors and has_only_numbers):
            name = f"{original.__module__ or ''}.{original.__name__}".lstrip(".")
            self._halt.before(f"calling `{name}`, compiled code whose effects it does not know")
        for tensor in tensors:
            tensor.data_ptr()  # the snapshot takes this for a coming write
        return original(*args, **kwargs)


def _is_unknown_compiled(value: Any) -> bool:
    kind = type(value)
    if kind in (FunctionType, MethodType):
        return False
    if issubclass(kind, type):
        base = known.compiled_base(value)
        is_constant = issubclass(value, BaseException | enum.Enum) or "__members__" in vars(value)
        return not (is_constant or known.is_known_class(base) or _is_binding_of_known(value))
    if kind is BuiltinFunctionType or "cython_function" in kind.__name__:
        owner = getattr(value, "__self__", None)
        if value.__module__ is None and owner is not None and not isinstance(owner, ModuleType):
            owners_class = owner if isinstance(owner, type) else type(owner)
            return owners_class.__name__ == "PyCapsule" or not known.is_known_class(owners_class)
        return not known.is_known(value.__module__ or getattr(owner, "__name__", ""))
    return False


def _is_binding_of_known(kind: type) -> bool:
    """All of pybind11's classes share one compiled base, so the class next to it tells whose they are."""
    bound = [each for each in kind.__mro__ if each.__module__ != "pybind11_builtins"]
    return len(bound) < len(kind.__mro__) and len(bound) > 1 and known.is_known_class(bound[-2])


def _is_trackers_inside(module: str) -> bool:
    """A tracker's own threads go on using these modules."""
    return known.is_listed(module, "swallowed") and (module.count(".") > 1 or "._" in module)


def _interface(module: ModuleType) -> Iterator[Any]:
    """A tracker's public functions and classes."""
    for key, value in list(known.variables(module).items()):
        is_class = issubclass(type(value), type) and not issubclass(value, BaseException | enum.Enum)
        is_code = is_class or type(value) in (FunctionType, MethodType)
        if is_code and not key.startswith("_") and known.is_listed(str(value.__module__), "swallowed"):
            yield value


def _flattened(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _flattened(value) if isinstance(value, list | tuple) else [value]


def _swap(held: dict[str, Any], key: str, old: object, new: object) -> None:
    if held.get(key) is old:
        held[key] = new
