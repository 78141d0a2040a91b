"""Keeping out of the way of `torch.compile`, TorchScript and `torch.func`."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, ModuleType
from typing import Any, Protocol

import torch

from gradlint.trace.hooks.internals import (
    COMPILES_GRAPH,
    DYNAMO,
    DYNAMO_GRAPHS,
    SWITCHES_DYNAMO,
    compiled_wrappers,
    has_transforms,
    is_jit_tracing,
    never_compile,
)
from gradlint.trace.hooks.patches import Patches, patch, wrap
from gradlint.trace.lines.frames import nested_code


def is_transforming() -> bool:
    """Whether torch's calls are being recorded or rewritten, so that a look at a tensor would be too."""
    return is_jit_tracing() or has_transforms() or torch.compiler.is_compiling()


class Listener(Protocol):
    def step_aside(self, is_compiled: bool) -> None:
        """Compiled code starts, or code that is only exported."""

    def step_back(self) -> None: ...

    def note_graph(self, nodes: list[torch.fx.Node], inputs: list[Any]) -> None:
        """It is about to be compiled."""

    def note_eager_call(self) -> None:
        """A compiled function is called, and runs as it is written."""


class CompiledCodeDetector:
    """Tells when compiled code starts and ends. With a mode on the stack, Dynamo would build other graphs."""

    def __init__(self, patches: Patches, contained: Callable[..., Any], listener: Listener) -> None:
        self._patches, self._contained, self._listener = patches, contained, listener
        self._running: dict[int, int] = {}  # by thread, the id of the outermost compiled call's frame

    def watch_export(self) -> None:
        wrap(self._patches, torch.export, "export", self._export)

    def watch_dynamo(self, _: ModuleType) -> None:
        self._dynamo, self._wrappers = vars(sys.modules[DYNAMO]), compiled_wrappers(sys.modules[DYNAMO])
        wrap(self._patches, sys.modules[DYNAMO], SWITCHES_DYNAMO, self._switch)
        graphs = sys.modules[DYNAMO_GRAPHS].OutputGraph
        original = getattr(graphs, COMPILES_GRAPH)

        def call_compiler(graph: Any, module: Any, *args: Any) -> Any:  # `wrap` stands back for a compiler
            self._contained(self._note_graph, graph, module)
            return original(graph, module, *args)

        patch(self._patches, graphs, COMPILES_GRAPH, call_compiler)

    def _note_graph(self, graph: Any, module: Any) -> None:
        self._listener.note_graph(list(module.graph.nodes), graph.example_inputs())

    def _switch(self, original: Callable[[Any], Any], callback: Any) -> Any:
        """The tracer's work is done while Dynamo is off, since torch 2.6 would compile what it calls."""
        if callback:
            self._contained(self._note_switch, callback)
            return original(callback)
        prior = original(callback)
        self._contained(self._note_switch, callback)
        return prior

    def _note_switch(self, callback: Any) -> None:
        """A compiled function calls that once to turn Dynamo on, and once to put it back."""
        caller: Any = sys._getframe()
        while caller.f_globals is not self._dynamo:
            if (caller := caller.f_back) is None:
                return
        thread = threading.get_ident()
        if self._running.get(thread) == id(caller):
            del self._running[thread]
            self._listener.step_back()
        elif thread not in self._running and id(caller.f_code) in self._wrappers:
            if callback:
                self._running[thread] = id(caller)
                self._listener.step_aside(True)
            elif callback is None:
                self._listener.note_eager_call()

    def _export(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        if thread in self._running:
            return original(*args, **kwargs)
        try:
            self._running[thread] = 0
            self._contained(self._listener.step_aside, False)
            return original(*args, **kwargs)
        finally:
            del self._running[thread]
            self._contained(self._listener.step_back)


def run_eagerly(patches: Patches, _: ModuleType) -> None:
    stance = torch.compiler.set_stance("force_eager")  # it takes effect at once
    patches.callback(lambda: stance.__exit__(None, None, None))


def never_compile_our_frames() -> None:
    """Where compiled code falls back to Python, Dynamo compiles each function that is called from there.

    It would compile the function mode for one operation, and then run that code for all others.
    """
    _never_compile_below(sys.modules["gradlint.trace"])


def _never_compile_below(package: ModuleType) -> None:
    for each in list(vars(package).values()):
        if isinstance(each, ModuleType) and each.__name__.startswith(f"{package.__name__}."):
            (_never_compile_below if hasattr(each, "__path__") else _never_compile_module)(each)


@cache
def _never_compile_module(module: ModuleType) -> None:
    for code in _code_in(vars(module), module.__name__):
        never_compile(code, nor_its_callees=code.co_name == "safely")  # others go on to the program's code


def _code_in(namespace: Any, module: str) -> Iterator[CodeType]:
    for value in (getattr(each, "fget", each) for each in list(namespace.values())):
        if getattr(value, "__module__", None) != module:
            continue
        if isinstance(value, type):
            yield from _code_in(vars(value), module)
        elif isinstance(code := getattr(value, "__code__", None), CodeType):
            yield from nested_code(code)
