"""The tracer: it hooks into torch, hands what happens to the watchers, and changes nothing.

The cheap tier sees steps, backward passes and changes to parameters for the whole run. The deep tier, a
function mode and a module hook, carries provenance through the first steps, and returns for a few more now
and then, or when the cheap tier sees a change.

What torch calls here only passes the call on. All other work goes through `Run.safely`, or through
`Run.contained` if it must go on after a fault, as stopping and cleaning up must.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee
from types import FrameType
from typing import Any

import torch
from torch.autograd import grad_mode
from torch.compiler import is_compiling
from torch.nn import Module
from torch.optim import Optimizer

from gradlint.core.events import CutKind
from gradlint.core.finding import Finding, Span
from gradlint.core.observation import Trace
from gradlint.core.text import counted
from gradlint.trace import symptoms
from gradlint.trace.hooks import internals, scalers
from gradlint.trace.hooks.calls import tensors_in
from gradlint.trace.hooks.compilers import CompiledCodeDetector, never_compile_our_frames, run_eagerly
from gradlint.trace.hooks.modes import finish_dispatch
from gradlint.trace.hooks.patches import add_hook, hide_module_hooks, wrap
from gradlint.trace.keepers.bookkeeper import Bookkeeper
from gradlint.trace.keepers.losses import LossWatcher, terms_of
from gradlint.trace.keepers.reach import Reach
from gradlint.trace.keepers.steps import describe_step
from gradlint.trace.lines.frames import CellFinder, outwards
from gradlint.trace.lines.stacks import drop_our_frames, show_warning
from gradlint.trace.provenance import graph
from gradlint.trace.records.ledger import bits_of, is_torchs_own
from gradlint.trace.records.log import diagnosis
from gradlint.trace.run import EVENTS, Run, listeners_for
from gradlint.trace.startup import Stop, insisting
from gradlint.trace.tiers.mode import DeepTierMode
from gradlint.trace.tiers.replicas import Replicas
from gradlint.trace.tiers.schedule import DEEP_PASSES
from gradlint.trace.tiers.switcher import TierSwitcher

STEPS_PER_WAIT = 16  # for the cheap tier's readings
_running: set[Tracer] = set()


class Tracer:
    def __init__(
        self,
        suspected: Sequence[Finding] = (),
        stop_after: int | None = None,
        most_idle_passes: int | None = None,
        find_cell: CellFinder | None = None,
        start: Span | None = None,
        earlier: Tracer | None = None,
        on_progress: Callable[[Trace], None] | None = None,
    ) -> None:
        """With `stop_after` the run is a diagnosis, in which compiled code runs eagerly.

        `earlier` traced the code just before, and knows which lines made the models and optimizers.
        `on_progress` is given, now and then, the trace as it would be if the run were stopped there.
        """
        self.run = run = Run(suspected, find_cell, start)
        self.frames, self.trace = run.frames, run.trace
        self._listeners: dict[str, list[Callable[..., None]]] = {}
        self._mode = DeepTierMode(run)
        self._reach = Reach(run)
        self._replicas = Replicas(run, self._mode)
        self._tiers = TierSwitcher(
            run, self._mode, self._replicas, self._before_forward, self._count_compiled_steps
        )
        self._compiled = CompiledCodeDetector(run.cheap, run.contained, self._tiers)
        run.last_step, self._most_idle_passes, self._on_progress = stop_after, most_idle_passes, on_progress
        self._outline = self._idle_passes = self._updates = self._counted_at = 0
        self._has_halted, self._told_in = False, 0  # the window of the deep tier
        self._is_setting_mode = False
        self._scaler: object = None  # that is taking a step
        self._compiled_steps: list[Optimizer] = []  # not yet counted
        if earlier:
            run.contained(run.ledger.inherit, earlier.run.ledger)

    def __enter__(self) -> Tracer:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop(error)
        self.run.contained(drop_our_frames, error)

    def start(self) -> None:
        run = self.run
        run.thread, self._was_recording = threading.get_ident(), torch.is_grad_enabled()
        try:
            run.is_observing = not self.trace.gaps
            _running.add(self)
            run.contained(self._hook_steps)
            run.safely(self._hook_the_rest)
        except BaseException:
            self.remove()
            raise

    def stop(self, error: BaseException | None = None) -> None:
        """Take everything out of torch, and conclude. `error` is what the program raised, if anything."""
        run = self.run
        try:
            if error is not None and not isinstance(error, Exception):
                run.contained(finish_dispatch, error)
            self.remove()
        finally:
            self.remove()  # in case an interrupt or a fault cut the first short
        if isinstance(error, KeyboardInterrupt):  # one inside `no_grad`'s own code leaves it on
            internals.set_grad_mode(self._was_recording)
        run.is_cut_short = error is not None and not isinstance(error, SystemExit)
        run.safely(self._conclude, error)
        run.is_observing = False
        run.contained(run.provenance.tags.clear)
        run.contained(run.ledger.let_all_go)

    def so_far(self) -> Trace:
        """The trace as it would be if the run were stopped now, between two steps. Tracing goes on."""
        self.run.contained(self._count_compiled_steps)
        self.run.safely(self.run.meter.flush)  # or what the readings show would be forgotten
        return self.run.safely(self._conclude_tentatively) or self.trace

    def remove(self) -> None:
        """Take everything out of torch. It does no harm to do so twice."""
        self.run.contained(self._tiers.leave_deep)
        self.run.contained(self.run.cheap.close)
        _running.discard(self)

    def _hook_steps(self) -> None:
        """All that it takes to stop a program in time."""
        patches = self.run.cheap
        add_hook(patches, internals.BEFORE_STEPS, self._before_step)
        add_hook(patches, internals.AFTER_STEPS, self._after_step)
        wrap(patches, torch.autograd, "backward", self._backward)
        wrap(patches, torch.amp.GradScaler, "step", self._scaled_step)
        never_compile_our_frames()
        if self.run.last_step:
            self.run.after_import(internals.DYNAMO_PACKAGE, partial(run_eagerly, patches))

    def _hook_the_rest(self) -> None:
        run = self.run
        for owner in (Optimizer, Module):
            wrap(run.cheap, owner, "zero_grad", self._clearing)
        wrap(run.cheap, Module, "train", self._setting_mode)
        run.look_now = self._tiers.look_now
        wrap(run.cheap, *internals.SHOWS_WARNING, show_warning)
        wrap(run.cheap, weakref, "getweakrefs", self._references_of_others)
        hide_module_hooks(run.cheap)
        self._compiled.watch_export()
        run.after_import(internals.DYNAMO_PACKAGE, self._compiled.watch_dynamo)
        run.before(grad_mode.set_grad_enabled, "__init__", self._switching)
        run.before(grad_mode.inference_mode, "__enter__", self._entering_inference)
        watchers = [watcher(run) for watcher in (Bookkeeper, LossWatcher, *symptoms.WATCHERS)]
        self._listeners = {event: listeners_for(event, watchers) for event in EVENTS}
        self._mode.on_call, self._mode.on_write = self._listeners["on_call"], self._listeners["on_write"]
        self._tell("start")
        self._tiers.quiet.start()
        self._tiers.enter_deep()

    def _tell(self, event: str, *args: Any) -> None:
        for listener in self._listeners.get(event, ()):
            listener(*args)

    def _references_of_others(self, find: Callable[[Any], list[Any]], target: Any) -> list[Any]:
        """`swap_tensors` asks, and refuses a tensor that has any. So ours are dropped first."""
        self.run.contained(self.run.provenance.tags.discard, target)
        self.run.contained(self.run.ledger.let_go, target)
        return find(target)

    # Forward passes

    def _switching(self, context: object, mode: bool) -> None:
        self.run.provenance.grad_mode_changed()
        if not mode and torch.is_grad_enabled() and not (self._mode.is_updating or self._replicas.is_aside()):
            self._note_switch(is_inference=False)

    def _entering_inference(self, context: Any) -> None:
        if context.mode and not (torch.is_inference_mode_enabled() or self._replicas.is_aside()):
            self._note_switch(is_inference=True)

    def _note_switch(self, is_inference: bool) -> None:
        self.run.switches.note(is_inference, self.run.is_deep)
        if (switch := self.run.switches.latest) and switch.kind is CutKind.NO_GRAD:
            self._tell("on_grad_off", switch.span)

    def _setting_mode(
        self, train: Callable[..., Module], module: Module, /, *args: Any, **kwargs: Any
    ) -> Module:
        if self._is_setting_mode:
            return train(module, *args, **kwargs)
        self.run.safely(self._tell, "before_mode", module, (*args, *kwargs.values(), True)[0] is not False)
        try:
            self._is_setting_mode = True
            return train(module, *args, **kwargs)
        finally:
            self._is_setting_mode = False
            self.run.safely(self._tell, "after_mode")

    def _before_forward(self, module: Module, args: object) -> None:
        if not is_compiling() and self.run.is_deep:
            self.run.contained(self._note_call, module, sys._getframe(1))

    def _note_call(self, module: Module, runs_hooks: FrameType) -> None:
        run, replicas, quiet = self.run, self._replicas, self._tiers.quiet
        if quiet.skipped and threading.get_ident() == run.thread:
            return run.models.note_call(module, run.timeline.latest or self.trace.start)
        self._mode.is_updating, original = False, replicas.original(module) if run.has_replicas else None
        if not internals.is_in_autograd():  # or else a checkpoint is being computed again
            if original is not None:
                replicas.begin(module)
            if threading.get_ident() == run.thread or (original is not None and not replicas.is_aside()):
                self._mode.put_back()  # a step may have raised
                if call := run.timeline.unmarked_call(runs_hooks):
                    run.timeline.mark(call)
                if internals.children(module):
                    quiet.begin(module)
            elif original is not None:
                return replicas.note_call_aside(original)
            elif module.training and internals.own_parameters(module).keys() and torch.is_grad_enabled():
                run.log.gap("a forward pass ran on another thread")
        run.models.note_call(
            module if original is None else original, run.timeline.latest or self.trace.start
        )
        if self._idle_passes >= DEEP_PASSES and self._counted_at != self._idle_passes:
            self._counted_at = self._idle_passes
            self._tiers.choose()  # the mode cannot leave during `backward()`, which runs inside it

    # Backward passes

    def _backward(self, backward: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Reentrant checkpoints nest passes, on the device's thread under CUDA; the outermost counts."""
        run = self.run
        if self._compiled_steps:
            run.contained(self._count_compiled_steps)
        inputs = kwargs.get("inputs")
        if isinstance(inputs, Iterator):  # such as `model.parameters()`, which torch must still get whole
            inputs, kwargs["inputs"] = tee(inputs)
        roots = run.safely(self._before_backward, tensors, inputs)
        run.in_backward += 1
        error = None
        try:
            backward(tensors, *args, **kwargs)
        except Exception as raised:
            error = raised
            raise
        finally:
            run.in_backward -= 1
            if not run.in_backward:
                self.trace.backward_passes += 1  # counted even after a fault, since stopping depends on it
                self._idle_passes += 1
                run.safely(self._after_backward, roots, error, kwargs.get("retain_graph", any(args[1:2])))
            error = None  # it holds this frame, and so the loss
        if not run.in_backward and self._idle_passes >= (self._most_idle_passes or math.inf):
            run.contained(self._halt, self._idle_passes, "backward pass", " with no optimizer step")

    def _before_backward(self, tensors: Any, inputs: Any) -> list[torch.Tensor]:
        roots = tensors_in([tensors])
        if not self.run.in_backward:
            self.run.timeline.begin_pass(self.run.is_deep)
            self.run.last_operations, self._outline = graph.last_operations(roots)
            self._tell("before_backward", roots)
            self.run.last_operations = []
        self._reach.add(roots, inputs)
        return roots

    def _after_backward(self, roots: list[torch.Tensor], error: Exception | None, retains: bool) -> None:
        run = self.run
        if threading.get_ident() != run.thread:
            run.log.gap("a backward pass ran on another thread")
            roots = []
        reached = self._reach.take()
        run.last_pass = run.ledger.pass_at(run.here(), bits_of(reached) if run.is_due_deep else None)
        run.last_pass.retains = bool(retains)
        for entry in reached:
            entry.reached = True
        self._tell("after_backward", roots, run.last_pass, error)
        self._tiers.schedule.note_graph(run.timeline.end_pass(), self._outline)
        run.models.end_pass()
        run.provenance.escapes.latest.clear()

    # Steps

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            self.run.contained(self._begin_step, optimizer, args, kwargs)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            # Dynamo repeats this after each run of its graph. A call of ours would break the graph in two.
            self._compiled_steps.append(optimizer)
        else:
            self.run.contained(self._finish_step, optimizer, args, kwargs)
            self.run.contained(self._between_steps)
            self.run.contained(self._halt_if_due)

    def _clearing(self, zero_grad: Callable[..., None], owner: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._compiled_steps:
            self.run.contained(self._count_compiled_steps)
        if self.run.is_deep and isinstance(owner, Optimizer):
            self._mode.unwatched(zero_grad, owner, *args, **kwargs)
        else:
            zero_grad(owner, *args, **kwargs)
        self.run.safely(self._note_clearing, owner)

    def _note_clearing(self, owner: Optimizer | Module) -> None:
        self._tell("after_clearing", owner, self.frames.here())

    def _count_compiled_steps(self) -> None:
        """At the first chance after them, so that their gradients are still there."""
        while self._compiled_steps:
            optimizer, self.run.has_compiled_steps = self._compiled_steps.pop(0), True
            self.run.safely(self._tell, "before_update", optimizer)
            self.run.safely(self._note_step, optimizer, {}, True)
            self.run.safely(self._tell, "after_update", optimizer)
            self._between_steps()

    def _scaled_step(
        self, step: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A step that is skipped reaches no hook, unless the optimizer is fused."""
        outer = self._scaler
        try:
            self._scaler = scaler
            result = step(scaler, optimizer, *args, **kwargs)
        finally:
            self._scaler = outer
        self.run.safely(self._tell, "after_scaler", scaler, optimizer)
        self.run.contained(self._between_steps)
        try:
            self.run.contained(self._halt_if_due)
        except Stop:  # `update` will not run, and a program that swallows this must get to its next step
            self.run.contained(scalers.forget_step, scaler)
            raise
        return result

    def _begin_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._mode.is_updating = not _has_closure(args, kwargs)
        self.run.safely(self._tell, "before_update", optimizer)
        if self._mode.is_updating:
            self.run.safely(self._note_step, optimizer, kwargs, False)
            if is_torchs_own(optimizer) and not self.run.in_backward:
                self._mode.lift()

    def _finish_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        run = self.run
        if not run.in_backward:
            self._mode.put_back()
        if _has_closure(args, kwargs):
            run.safely(self._note_step, optimizer, kwargs, True)
        self._mode.is_updating = False
        run.safely(self._tell, "after_update", optimizer)

    def _note_step(self, optimizer: Optimizer, kwargs: Any, is_done: bool) -> None:
        """Subclasses and ZeRO call `step` several times for one update, with no backward pass between."""
        ledger, passes = self.run.ledger, self.trace.backward_passes
        record = ledger.optimizer_record(optimizer)
        if record.last_pass == passes and passes:
            return
        record.stepped_at = self.run.here()
        ledger.take_stock(optimizer, record)
        given = kwargs.get("grad_scaler")
        self._tell("on_step", describe_step(self.run, optimizer, record, given, self._scaler, is_done))
        record.steps, record.last_pass = record.steps + 1, passes
        record.pending.clear()
        self.run.steps, self.trace.steps = (
            max(self.run.steps, record.steps),
            max(self.trace.steps, record.updates),
        )
        self._idle_passes = 0

    def _between_steps(self) -> None:
        """A fused step counts until its reading shows that it was skipped, so the last one waits for that."""
        run, trace, last = self.run, self.trace, self.run.last_step or math.inf
        if self._scaler:
            return
        if not run.is_observing and (self._idle_passes or not trace.backward_passes):
            trace.steps += 1  # no record is kept after a fault, and stopping depends on this
        self._updates, self._idle_passes = self._updates + 1, 0
        if run.is_due_deep or run.is_skipping or trace.steps >= last or not self._updates % STEPS_PER_WAIT:
            run.safely(run.meter.flush)
        run.contained(self._tiers.choose)
        has_looked = not run.is_due_deep and self._told_in != run.window
        if (
            self._on_progress
            and (has_looked or run.log.has_news or self._updates == 1)
            and trace.steps < last
        ):
            self._told_in = run.window if has_looked else self._told_in
            run.safely(self._tell_progress, self._on_progress)

    def _halt_if_due(self) -> None:
        run = self.run
        if run.last_step and not self._scaler:
            if self.trace.steps >= run.last_step:
                self._halt(self.trace.steps, "optimizer step")
            if run.hopeless_skips:
                self._halt(run.hopeless_skips, "skipped step", " in a row")

    def _halt(self, count: int, noun: str, more: str = "") -> None:
        when = f"after {counted(count, noun)}{more}"
        if self._has_halted:
            users = filter(self.frames.is_user, outwards(sys._getframe()))
            self.run.cheap.callback(insisting(Stop(when), users))
        self._has_halted = True
        raise Stop(when)

    # The end

    def _tell_progress(self, listener: Callable[[Trace], None]) -> None:
        listener(self._conclude_tentatively())

    def _conclude_tentatively(self) -> Trace:
        with self.run.tentatively():
            self._conclude(None)
            return replace(self.trace)

    def _conclude(self, error: BaseException | None) -> None:
        run, trace = self.run, self.trace
        if error is not None and (entry := self.frames.innermost(error)):
            self._tell("on_error", error, self.frames.span(entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
        self._tell("conclude")
        has_trained, trace.has_finished = trace.backward_passes > 0, not run.is_cut_short
        trace.parameters = [entry.state(has_trained, run.steps > 0) for entry in run.models.listed]
        trace.terms = terms_of(run)
        trace.ran = [span for span, _ in run.timeline.ran.values()]
        if run.is_compiled:
            run.log.gap(
                f"the tracer sees inside `torch.compile` only under {diagnosis(0)}, which runs it eagerly"
            )


def _has_closure(args: Any, kwargs: Any) -> bool:
    """Lightning and L-BFGS run the forward and backward passes inside the step."""
    return any(map(callable, (*args[1:], *kwargs.values())))


def _go_inert() -> None:
    """A forked DataLoader worker inherits the hooks, and has no one to report to."""
    for tracer in _running:
        tracer.run.is_observing = tracer.run.is_deep = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_inert)
