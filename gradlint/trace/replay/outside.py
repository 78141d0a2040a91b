"""Keeps a replay in its process and on its thread: no other programs, no network, no work left running."""

from __future__ import annotations

import os
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch.utils.data import DataLoader

from gradlint.trace.hooks.internals import iterate_here
from gradlint.trace.hooks.patches import patch, wrap
from gradlint.trace.lines.frames import outwards
from gradlint.trace.replay import known
from gradlint.trace.replay.halt import CannotReplay, ReplayStopper, calling_module

Audits = dict[str, Callable[..., None]]
# Python's audit events, by what they would do.
STEPS = {
    "a shell command": ("os.system", "os.exec", "os.spawn", "os.startfile", "os.forkpty", "webbrowser.open"),
    "starting a process": ("os.fork",),
    "signalling a process": ("os.kill", "os.killpg", "signal.pthread_kill"),
    "using the network": ("socket.connect", "socket.getaddrinfo", "socket.sendto", "socket.sendmsg"),
    "making a link": ("os.link", "os.symlink"),
    "changing a limit of the process": ("resource.setrlimit", "resource.prlimit"),
}
KERNEL = ("ipykernel", "IPython", "tornado", "zmq")
_listening: list[tuple[ReplayStopper, Audits]] = []


def confine(halt: ReplayStopper, audits: Audits) -> None:
    """Until the replay ends. `audits` are further audit events to be told of."""
    patches = halt.patches
    stops = {event: partial(_stop, halt, step) for step, events in STEPS.items() for event in events}
    listener: tuple[ReplayStopper, Audits] = (
        halt,
        {
            **audits,
            **stops,
            "subprocess.Popen": partial(_running, halt),
            "os.posix_spawn": partial(_running, halt),
            "sqlite3.connect": partial(_connecting, halt),
            "socket.bind": partial(_stop, halt, "using the network"),
            "ctypes.dlopen": partial(_loading, halt),
        },
    )
    _add_audit_hook()
    patches.callback(_listening.clear)
    _listening.append(listener)
    for kind in (socket.socket, ssl.SSLSocket):
        for name in ("send", "sendall"):
            wrap(patches, kind, name, partial(_sending, halt))
    wrap(patches, threading.Thread, "start", partial(_starting, halt))
    # Workers would run the data set's code out of sight, and persistent ones would remember it.
    wrap(
        patches,
        DataLoader,
        "__iter__",
        lambda real, loader: (iterate_here if halt.applies() else real)(loader),
    )
    patch(patches, sys, "dont_write_bytecode", True)
    if hub := sys.modules.get("huggingface_hub.constants"):  # the cell's first run has filled the cache
        patch(patches, hub, "HF_HUB_OFFLINE", True)


def _stop(halt: ReplayStopper, step: str, *args: object) -> None:
    halt.before(step)


def _outside_caller() -> str:
    return calling_module(sys.stdlib_module_names)


def _running(halt: ReplayStopper, program: Any, *rest: object) -> None:
    is_probe = os.path.basename(os.fsdecode(program or "")) in known.LISTS["probes"]
    if not (is_probe and known.is_known(_outside_caller())):
        halt.before("a shell command")


def _connecting(halt: ReplayStopper, database: object) -> None:
    if database != ":memory:":
        halt.before("opening a database")


def _loading(halt: ReplayStopper, *args: object) -> None:
    if not known.is_known(_outside_caller()):
        halt.before("loading compiled code whose effects it does not know")


def _sending(halt: ReplayStopper, send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """On a connection that a library has kept open."""
    if halt.applies() and _outside_caller().partition(".")[0] not in KERNEL:
        halt.before("using the network")
    return send(*args, **kwargs)


def _starting(
    halt: ReplayStopper, start: Callable[[threading.Thread], None], thread: threading.Thread
) -> None:
    """A thread could outlive the replay, and then nothing would hold it back."""
    if not halt.applies():
        halt.bystanders.add(thread)
    elif known.has_listed_base(type(thread), "draws-in-threads"):
        vars(thread)["run"] = lambda: None
    elif not known.is_listed(_outside_caller(), "starts-threads"):
        halt.before("starting a thread")
    start(thread)


def held_by_other_threads(halt: ReplayStopper) -> dict[int, object]:
    """What they work on, by id. Rolling it back would undo their work too."""
    held: list[object] = []
    for thread, innermost in sys._current_frames().items():
        if thread == threading.get_ident():
            continue
        for frame in outwards(innermost):
            is_task = (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
                "concurrent.futures.thread",
                "run",
            )
            if is_task or halt.frames.is_user(frame):
                raise CannotReplay("your code is running on another thread")
            if frame.f_locals is not frame.f_globals:
                held += list(frame.f_locals.values())
    held += [each for value in held for each in list(known.variables(value).values())]
    return {id(value): value for value in held}


@cache
def _add_audit_hook() -> None:
    """An audit hook cannot be removed, so there is one for the process, idle between replays."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if _listening:
            halt, audits = _listening[-1]
            if event in audits and halt.applies():
                audits[event](*args)

    sys.addaudithook(hook)
