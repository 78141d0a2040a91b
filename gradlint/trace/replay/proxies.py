"""What a replayed cell gets in place of a thing that cannot be rolled back.

For other threads, and once the replay is over, each of them passes everything on to its original.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gradlint.trace.replay import known
from gradlint.trace.replay.halt import ReplayStopper

USES = (
    *("call", "enter", "exit", "iter", "next", "len", "contains", "getitem", "setitem", "delitem", "await"),
    *("array", "fspath", "index", "int", "float", "lt", "le", "gt", "ge", "add", "radd", "mul", "rmul"),
)
PLAIN = (str, int, float, bool, type(None))


class Proxy:
    _halt: ReplayStopper
    _original: Any

    def __init__(self, halt: ReplayStopper, original: Any) -> None:
        vars(self).update(_halt=halt, _original=original)

    def __deepcopy__(self, memo: object) -> Proxy:
        return self

    def __repr__(self) -> str:
        return f"<a stand-in for {type(self._original).__name__}>"

    def _attribute(self, name: str) -> Any:
        """What the replay gets for an attribute or an operator."""
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        return self._attribute(name) if self._halt.applies() else getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        self.__getattr__("__setattr__")(name, value)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


class InstanceProxy(Proxy):
    """Stands for an object, and passes for one of its class."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original) if self._original is not None else type(self)


for _use in USES:
    setattr(InstanceProxy, f"__{_use}__", _operator(f"__{_use}__"))


class Barrier(InstanceProxy):
    """Stops the replay when it is used."""

    def _attribute(self, name: str) -> Any:
        kind = type(self._original)
        if hasattr(kind, name) or not name.startswith("__"):
            name = known.qualified(kind).removeprefix("builtins.")
            self._halt.before(f"using an object that it cannot copy (`{name}`)")
        raise AttributeError(name)

    def __bool__(self) -> bool:
        return not hasattr(type(self._original), "__len__") or bool(len(self))


class Sink(InstanceProxy):
    """Swallows what is written to it. `settings` are what it can answer by name, such as a run's config."""

    _settings: dict[str, Any]

    def __init__(
        self, halt: ReplayStopper, original: Any = None, settings: dict[str, Any] | None = None
    ) -> None:
        super().__init__(halt, original)
        vars(self).update(_settings=settings or {})

    def __getattr__(self, name: str) -> Any:
        is_replays = self._original is None or self._halt.applies()
        return self._attribute(name) if is_replays else getattr(self._original, name)

    def _attribute(self, name: str) -> Any:
        if name in self._settings:
            return self._settings[name]
        if name in ("__setattr__", "__setitem__"):
            return self._settings.__setitem__
        if name in ("__call__", "__getitem__", "__enter__", "__delitem__"):
            return lambda *args, **kwargs: self if name == "__enter__" else Sink(self._halt)
        if name == "__exit__":
            return lambda *error: False
        if name in ("__add__", "__radd__"):  # as in `"run " + run.name`
            return lambda other: other if isinstance(other, str) else Sink(self._halt)
        if name.strip("_") in USES and name.startswith("__"):
            return lambda *args: self._halt.before("using an answer from a log or a tracker")
        if name.startswith("__"):
            raise AttributeError(name)
        return self._answer(name)

    def _answer(self, name: str) -> Any:
        """Only plain values are handed out. Few properties are safe to run, so most are not."""
        value = inspect.getattr_static(self._original, name, self)
        if name in known.LISTS["answers"] and self._original is not None:
            with suppress(AttributeError):
                value = getattr(self._original, name)
        return value if type(value) in PLAIN else Sink(self._halt, None if value is self else value)

    def __bool__(self) -> bool:
        return True

    def __format__(self, specification: str) -> str:
        return ""


class CallGate(Proxy):
    """Stands for a function or a class, and sends the replay's calls through `around(original, ...)`."""

    _around: Callable[..., Any]

    def __init__(self, halt: ReplayStopper, original: Any, around: Callable[..., Any]) -> None:
        super().__init__(halt, original)
        vars(self).update(_around=around)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._halt.applies():
            return self._around(self._original, *args, **kwargs)
        return self._original(*args, **kwargs)

    def _attribute(self, name: str) -> Any:
        value = getattr(self._original, name)
        is_method = inspect.isroutine(value) and not name.startswith("__")
        return CallGate(self._halt, value, self._around) if is_method else value

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._original)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(kind, self._original)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        if self._halt.applies():  # a subclass would be a way round the gate
            self._halt.before(f"making a subclass of `{self._original.__name__}`")
        return (self._original,)

    def __or__(self, other: Any) -> Any:
        return self._original | other

    def __iter__(self) -> Any:
        return iter(self._original)
