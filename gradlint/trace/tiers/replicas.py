"""`nn.DataParallel`, in the deep tier. At each call it copies the model, and runs each copy on a new thread.

All replicas run the same code, so the mode follows only the first. The thread that made them waits meanwhile,
which leaves one thread at a time at work on the tracer's records.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any, NamedTuple

from torch.compiler import is_compiling
from torch.nn import Module

from gradlint.core.finding import Span
from gradlint.trace.hooks import internals, tree
from gradlint.trace.hooks.calls import tensors_in, tensors_inside
from gradlint.trace.hooks.internals import next_number
from gradlint.trace.hooks.patches import add_module_post_hook, wrap
from gradlint.trace.provenance import graph
from gradlint.trace.records.weak import WeakTable
from gradlint.trace.run import Run
from gradlint.trace.tiers.mode import DeepTierMode


class Replica(NamedTuple):
    original: weakref.ref[Module]
    is_first: bool


class ReplicaCall(NamedTuple):
    """The outermost call of a replica on one thread."""

    module: int  # its id
    first_node: int  # the number that autograd was about to give out there


class Replicas:
    def __init__(self, run: Run, mode: DeepTierMode) -> None:
        self.run, self._mode = run, mode
        self._replicas: WeakTable[Module, Replica] = WeakTable()
        self._copied: set[int] = set()  # the originals of those that are being made
        self._made_at: Span | None = None
        self._running: dict[int, ReplicaCall] = {}  # by thread
        self._followed: int | None = None  # the thread
        self._is_hooked = False

    def patch(self) -> None:
        self._is_hooked = False
        wrap(self.run.deep, *internals.REPLICATES, self._replicate)
        for function in internals.TRANSFERS:
            wrap(self.run.deep, function, "apply", self._transfer)

    def is_aside(self) -> bool:
        """Whether this thread may be running a replica that is not followed."""
        return self.run.has_replicas and get_ident() not in (self.run.thread, self._followed)

    def _replicate(self, replicate: Callable[[Module], Module], module: Module) -> Module:
        replica = replicate(module)
        self.run.safely(self._note_replica, replica, module)
        return replica

    def _note_replica(self, replica: Module, original: Module) -> None:
        if not self._is_hooked:
            self._is_hooked = True
            add_module_post_hook(self.run.deep, self._after_forward)
        self._replicas[replica] = Replica(weakref.ref(original), id(original) not in self._copied)
        self._copied.add(id(original))
        self.run.has_replicas = True
        self._running.pop(get_ident(), None)  # its call may have outlasted the deep tier
        self._made_at = self.run.timeline.latest

    def _transfer(self, apply: Callable[..., Any], /, *args: Any) -> Any:
        """No mode sees the copies between devices."""
        result = apply(*args)
        self.run.safely(self._carry_tag, args, result)
        return result

    def _carry_tag(self, args: tuple[Any, ...], result: Any) -> None:
        provenance = self.run.provenance
        if tag := provenance.tags.get(tensors_in(args)[0]):
            provenance.tags[tensors_in([result])[0]] = tag._replace(alias=None)

    def original(self, module: Module) -> Module | None:
        return replica.original() if (replica := self._replicas.get(module)) else None

    def begin(self, module: Module) -> None:
        """A replica is about to run."""
        run, thread = self.run, get_ident()
        if thread in self._running or not (replica := self._replicas.get(module)):
            return
        self._running[thread] = ReplicaCall(id(module), next_number())
        self._copied.clear()
        run.safely(self._note_copies, module)
        if replica.is_first and thread != run.thread and self._followed is None:
            run.timeline.branch()
            self._followed = thread
            internals.push_mode(self._mode)

    def _note_copies(self, root: Module) -> None:
        graph.note_copies(
            (copy, internals.own_parameters(original)[name])
            for module in tree.modules(root)
            if (original := self.original(module)) is not None
            for name, copy in internals.replica_parameters(module).items()
        )

    def note_call_aside(self, original: Module) -> None:
        """Only routing makes it call a module that the first replica does not."""
        if not self.run.models.was_called(original):
            self.run.models.note_call(original, self._made_at or self.run.trace.start)

    def _after_forward(self, module: Module, args: object, result: object) -> None:
        if not is_compiling():
            self.run.contained(self._end, module, result)

    def _end(self, module: Module, result: object) -> None:
        run, thread = self.run, get_ident()
        if not (running := self._running.get(thread)) or running.module != id(module):
            return
        del self._running[thread]
        if thread != run.thread:
            run.safely(
                self._pin_nodes, result, range(running.first_node, next_number()), thread == self._followed
            )
        if thread == self._followed:
            internals.pop_mode()
            self._followed = None
            run.timeline.rejoin()

    def _pin_nodes(self, result: object, numbers: range, is_followed: bool) -> None:
        def is_own(node: graph.Node) -> bool:
            return internals.number_of(node) in numbers and not isinstance(node, internals.SCATTER_NODE)

        timeline = self.run.timeline
        for node in graph.walk(tensors_inside(result), is_own):
            timeline.pin(node, timeline.made_at(node) if is_followed else None)
