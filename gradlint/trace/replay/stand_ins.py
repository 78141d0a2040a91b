"""Chooses what a replayed cell gets for each object of the session.

It gets the object itself only if the snapshot can put that back, or if nothing can change it. Otherwise it
gets a copy, something that swallows writes, or a barrier.
"""

from __future__ import annotations

import functools
import gc
import inspect
import io
import pickle
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.internals import batches_from_the_start
from gradlint.trace.replay import arrays, disk, holders, known, tensors, trackers
from gradlint.trace.replay.gates import CallGates
from gradlint.trace.replay.halt import ReplayStopper
from gradlint.trace.replay.proxies import Barrier

ATOMS = frozenset({int, float, str, bytes, bool, complex, type(None)})
# These cannot be changed, and only lead to other objects.
CARRIERS: tuple[type, ...] = (
    *(
        tuple,
        frozenset,
        MethodType,
        MethodWrapperType,
        BuiltinFunctionType,
        functools.partial,
        MappingProxyType,
    ),
    *(staticmethod, classmethod, property, type({}.keys()), type({}.values()), type({}.items())),
)
MEMOISED = type(functools.cache(id))
Choice = Callable[[Any], Any]


class StandIns:
    def __init__(self, halt: ReplayStopper, gates: CallGates, in_use: dict[int, object]) -> None:
        """`in_use` is what other threads work on."""
        self._halt, self._gates, self._in_use = halt, gates, in_use
        self.met: dict[int, Any] = {}  # every object, so that none dies and passes its id on
        self.chosen: dict[int, Any] = {}  # for those that are replaced
        self.to_save: list[Any] = []
        self._choices: dict[type, Choice] = {}

    def of(self, value: Any) -> Any:
        kind, key = type(value), id(value)
        if kind in ATOMS:
            return value
        if key not in self.met:
            self.met[key] = value
            if kind not in self._choices:
                self._choices[kind] = self._choice_for(kind)
            chosen = self._gates.for_compiled(value) if callable(value) else None
            if chosen is None:
                chosen = self._choices[kind](value)
            self.chosen[key] = chosen
            if chosen is value:  # also a singleton, which is its own copy
                del self.chosen[key]
        return self.chosen.get(key, value)

    def finish(self) -> None:
        """A generator's `finally` must run while the replay is still held back, not whenever it is freed."""
        for each in self.chosen.values():
            with suppress(BaseException):
                if issubclass(type(each), GeneratorType | io.IOBase):
                    each.close()
                elif type(each) is MEMOISED:
                    each.cache_clear()

    def _choice_for(self, kind: type) -> Choice:
        if kind is object or known.has_listed_base(kind, "left-alone"):
            return _itself
        is_log = any(known.has_listed_base(kind, each) for each in ("swallowed", "swallowed-objects"))
        if is_log and not issubclass(kind, type | ModuleType | torch.nn.Module):
            return functools.partial(trackers.stand_in, self._halt)
        if known.has_listed_base(kind, "barred"):
            return self._barrier
        special: dict[Any, Choice] = {
            (type, ModuleType, FunctionType, CellType, torch.Generator, torch.ScriptModule): self._saved,
            torch.Tensor: lambda tensor: tensors.with_own_history(self._saved(tensor)),
            internals.LoaderIterator: self._batches,
            GeneratorType: self._generator,
            (io.BytesIO, io.StringIO): self._copy,
            io.IOBase: self._file,
            CARRIERS: self._carrier,
            weakref.ref: self._weak_reference,
            MEMOISED: self._memoised,
        }
        if numpy := sys.modules.get("numpy"):
            special[numpy.ndarray] = self._array
        if h5py := sys.modules.get("h5py"):
            special[h5py.HLObject] = self._hdf5
        if choice := next((special[bases] for bases in special if issubclass(kind, bases)), None):
            return choice
        base = known.compiled_base(kind)
        if base is object or holders.of_container(kind) or base.__module__ in ("types", "_thread"):
            return self._saved_unless_in_use
        if kind.__name__ == "ImagingCore":  # Pillow's pixels
            return lambda pixels: pixels.copy()
        if "cython_function" in kind.__name__ or known.has_listed_base(kind, "unchanging"):
            return self._saved if holders.of_instances(kind) else _itself
        return self._copy if known.is_known_class(base) else self._barrier

    def _saved(self, value: Any) -> Any:
        self.to_save.append(value)
        return value

    def _saved_unless_in_use(self, value: Any) -> Any:
        return self._barrier(value) if id(value) in self._in_use else self._saved(value)

    def _barrier(self, value: Any) -> Barrier:
        return Barrier(self._halt, value)

    def _array(self, array: Any) -> Any:
        if not arrays.is_shared(array):
            return self._saved(array)
        private = arrays.mapped_privately(array)
        return self._barrier(array) if private is None else private

    def _batches(self, iterator: Any) -> Any:
        """A diagnosis needs some batches, and not the very next ones."""
        return batches_from_the_start(iterator, self.of)

    def _generator(self, generator: Any) -> Any:
        """One cannot be copied, but the user's can be started again, with what its arguments now hold."""
        frame, code = generator.gi_frame, generator.gi_code
        if frame is None:  # it has ended
            return generator
        self.chosen[id(generator)] = barrier = self._barrier(generator)  # in case it holds itself
        starred = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount + starred.bit_count()
        held, names = dict(frame.f_locals), code.co_varnames[:count]
        if known.is_known(str(frame.f_globals.get("__name__"))) or not held.keys() >= {
            *names,
            *code.co_freevars,
        }:
            return barrier
        plain = code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags ^ starred)
        closure = tuple(CellType(held[name]) for name in code.co_freevars)
        arguments = [self.of(held[name]) for name in names]
        if Barrier in map(type, arguments):
            return barrier
        return self.of(FunctionType(plain, frame.f_globals, closure=closure))(*arguments)

    def _hdf5(self, part: Any) -> Any:
        return part if not part.id.valid or part.file.mode == "r" else self._barrier(part)

    def _file(self, file: Any) -> Any:
        try:
            return file if file.closed else disk.stand_in(file) or self._barrier(file)
        except (OSError, ValueError, TypeError):
            return self._barrier(file)

    def _carrier(self, carrier: Any) -> Any:
        if type(carrier) is BuiltinFunctionType and carrier.__module__:  # a function, and no bound method
            return carrier
        parts = list(carrier) if isinstance(carrier, tuple | frozenset) else gc.get_referents(carrier)
        if holders.are_same(parts, [self.of(part) for part in parts]):
            return carrier
        if isinstance(carrier, tuple | frozenset):
            is_named_tuple = hasattr(carrier, "_fields")  # whose constructor takes the parts one by one
            base: Any = tuple if is_named_tuple else type(carrier)
            return base.__new__(type(carrier), map(self.of, parts))
        if isinstance(carrier, functools.partial):
            keywords = {name: self.of(value) for name, value in carrier.keywords.items()}
            return functools.partial(self.of(carrier.func), *self.of(carrier.args), **keywords)
        if isinstance(carrier, staticmethod | classmethod):
            return type(carrier)(self.of(carrier.__func__))
        if not isinstance(carrier, MethodType | MethodWrapperType | BuiltinFunctionType):
            return self._barrier(carrier)
        owner, name = self.of(carrier.__self__), carrier.__name__
        if owner is carrier.__self__ and isinstance(carrier, MethodType):
            return MethodType(self.of(carrier.__func__), owner)
        return lambda *args, **kwargs: getattr(owner, name)(*args, **kwargs)

    def _weak_reference(self, reference: Any) -> Any:
        target = weakref.ref.__call__(reference)
        chosen = self.of(target)
        return reference if chosen is target else lambda: chosen

    def _memoised(self, function: Any) -> Any:
        """What the replay computes must not stay in the cache."""
        if known.is_known(str(function.__module__)):
            return function
        return functools.lru_cache(**function.cache_parameters())(self.of(function.__wrapped__))

    def _copy(self, value: Any) -> Any:
        """A copy of the compiled object alone. The objects that it holds get their own stand-ins."""
        self.chosen[id(value)] = barrier = self._barrier(value)  # in case it holds itself
        parts: list[Any] = []

        class Writer(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                if part is value or type(part) in ATOMS or type(part) in (tuple, list, dict):
                    return None
                parts.append(part)
                return len(parts) - 1

        class Reader(pickle.Unpickler):
            def persistent_load(self, number: Any) -> Any:
                return parts[number]

        try:
            with warnings.catch_warnings(), io.BytesIO() as stream:
                warnings.simplefilter("ignore")
                Writer(stream).dump(value)
                parts[:] = map(self.of, parts)
                stream.seek(0)
                return barrier if Barrier in map(type, parts) else Reader(stream).load()
        except Exception:  # each type refuses in its own way
            return barrier


def _itself(value: Any) -> Any:
    return value
