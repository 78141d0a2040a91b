"""The state that belongs to the whole process, and to no variable."""

from __future__ import annotations

import dis
import gc
import os
import random
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import torch

from gradlint.trace.hooks import internals
from gradlint.trace.hooks.internals import default_device
from gradlint.trace.hooks.patches import MISSING
from gradlint.trace.replay import known

Undo = Callable[[], object]


def settings() -> list[Undo]:
    """Random generators and switches."""
    pairs: list[tuple[Any, Any]] = [
        (os.getcwd, os.chdir),
        (gc.isenabled, lambda is_on: gc.enable() if is_on else gc.disable()),
        (sys.getrecursionlimit, sys.setrecursionlimit),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_num_threads, torch.set_num_threads),
        (torch.get_default_dtype, torch.set_default_dtype),
        (default_device, torch.set_default_device),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
        *internals.SWITCHES,
        (lambda: dict(os.environ), _set_environment),
    ]
    # The replay itself handles the other two.
    numbers = signal.valid_signals() - {signal.SIGINT, getattr(signal, "SIGALRM", None)}
    pairs += [(partial(signal.getsignal, number), partial(signal.signal, number)) for number in numbers]
    undo: list[Undo] = [
        partial(random.setstate, random.getstate()),
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    for device in (torch.cuda, torch.xpu):
        if device.is_initialized():
            undo.append(partial(device.set_rng_state_all, device.get_rng_state_all()))
            pairs.append((device.current_device, device.set_device))
    if torch.backends.mps.is_available():
        undo.append(partial(torch.mps.set_rng_state, torch.mps.get_rng_state()))
    if numpy := sys.modules.get("numpy"):
        undo.append(partial(numpy.random.set_state, numpy.random.get_state(legacy=False)))
    for read, write in pairs:
        try:
            undo.append(partial(_set_if_changed, read, write, read()))
        except (RuntimeError, OSError):  # torch will not name a precision that was set in two ways
            continue
    return undo


def _set_if_changed(read: Callable[[], Any], write: Callable[[Any], object], before: Any) -> None:
    if (now := read()) is not before and now != before:
        write(before)


def _set_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def global_state() -> list[Any]:
    """What a cell can reach through no variable: the user's modules, and some of the libraries' globals."""
    modules = (each for each in known.loaded_modules().values() if each is not sys.modules.get("__main__"))
    users = [each for each in modules if known.is_users(known.variables(each))]
    return users + [known.member(*found) for name in known.LISTS["restored"] if (found := known.find(name))]


def modules_imported(code: CodeType) -> Iterator[Any]:
    for each in dis.get_instructions(code):
        if each.opname == "IMPORT_NAME":
            yield sys.modules.get(each.argval)


def attributes_named(code: CodeType, namespace: dict[str, Any]) -> Iterator[tuple[Any, str, bool]]:
    """The attributes of modules, classes and loggers in the code: owner, name, and whether it is set."""
    owner: Any = None
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            owner = namespace.get(each.argval)
        elif owner is not None and each.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"):
            is_set = not each.opname.startswith("LOAD")
            if issubclass(type(owner), ModuleType | type) or known.has_listed_base(type(owner), "left-alone"):
                yield owner, each.argval, is_set
            owner = None if is_set else known.member(owner, each.argval)
        elif each.opname not in ("EXTENDED_ARG", "COPY", "DUP_TOP"):
            owner = None


def undo_setting(owner: Any, name: str) -> Undo:
    """For a library's attribute that the user's code sets, such as a patched method or a flag of torch's."""
    is_flag = hasattr(type(owner), name) or hasattr(type(owner), "__getattr__")
    if not isinstance(owner, type) and name not in known.variables(owner) and is_flag:
        read = partial(getattr, owner, name, MISSING)
    else:
        read = partial(vars(owner).get, name, MISSING)

    def write(before: Any) -> None:
        delattr(owner, name) if before is MISSING else setattr(owner, name, before)

    return partial(_set_if_changed, read, write, read())
