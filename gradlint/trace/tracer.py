"""The tracer: it hooks into torch, hands what happens to the watchers, and changes nothing.

The cheap tier sees steps, backward passes and changes to parameters for the whole run. The deep tier, a
function mode and a module hook, carries provenance through the first steps, and returns for a few more now
and then, or when the cheap tier sees a change.
"""

from __future__ import annotations

import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import grad_mode
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from gradlint.core.catalog import CUT_CODES
from gradlint.core.finding import Finding, Span
from gradlint.core.text import counted
from gradlint.trace import intercept, symptoms
from gradlint.trace.bookkeeper import Bookkeeper
from gradlint.trace.frames import CellFinder, outwards
from gradlint.trace.ledger import Pass, grad_of, parameters_of
from gradlint.trace.losses import LossKeeper, terms_of
from gradlint.trace.mode import Mode
from gradlint.trace.run import Run, Step
from gradlint.trace.startup import Stop, insisting

DEEP_STEPS = 3  # with warm-up, LoRA's A gets its first gradient in the third
DEEP_PASSES = 32  # for programs that seldom or never step
FIRST_VISIT = 8  # the deep tier returns after this step, then after four times as many, and so on
MOST_CALLS_FOR_DEPTH = 8
STEADY_PASSES = 8
STEPS_PER_WAIT = 16  # for the cheap tier's readings
NEED_DEPTH = frozenset({*CUT_CODES.values(), "GL207", "GL403", "GL605", "GL801", "GL802"})
_running: weakref.WeakSet[Tracer] = weakref.WeakSet()


class Tracer:
    def __init__(
        self,
        suspected: Sequence[Finding] = (),
        stop_after: int | None = None,
        most_idle_passes: int | None = None,
        find_cell: CellFinder | None = None,
        start: Span | None = None,
        earlier: Tracer | None = None,
    ) -> None:
        """`earlier` traced the code just before, and knows which lines made the models and optimizers."""
        self.run = run = Run(suspected, find_cell, start)
        self.frames, self.trace = run.frames, run.trace
        if earlier:
            run.ledger.inherit(earlier.run.ledger)
        self._watchers = [watcher(run) for watcher in (Bookkeeper, LossKeeper, *symptoms.WATCHERS)]
        self._mode = Mode(run, self._watchers)
        self._awaited = [each.span for each in suspected if each.fails and each.code in NEED_DEPTH]
        self._stop_after, self._most_idle_passes = stop_after, most_idle_passes
        self._deep_until = (0, 0)  # steps, passes
        self._next_visit, self._calls_for_depth = FIRST_VISIT, 0
        self._reached = self._idle_passes = self._updates = 0
        self._sizes: deque[int] = deque(maxlen=STEADY_PASSES)
        self._odd_sizes: deque[int] = deque(maxlen=MOST_CALLS_FOR_DEPTH)
        self._has_halted = self._has_closure = False

    def __enter__(self) -> Tracer:
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.stop(error)

    def start(self) -> None:
        self._thread, self._was_recording = threading.get_ident(), torch.is_grad_enabled()
        try:
            self._install()
        except BaseException:
            self.remove()
            raise

    def stop(self, error: BaseException | None = None) -> None:
        """Take everything out of torch, and conclude. `error` is what the program raised, if anything."""
        try:
            self.remove()
        finally:
            self.remove()  # in case an interrupt cut the first short
        if isinstance(error, KeyboardInterrupt):  # one inside `no_grad`'s own code leaves it on
            torch._C._set_grad_enabled(self._was_recording)
        self.run.is_cut_short = error is not None and not isinstance(error, SystemExit)
        self.run.safely(self._conclude, error)
        self.run.is_observing = False

    def remove(self) -> None:
        """Take everything out of torch. It does no harm to do so twice."""
        self.run.is_deep = False
        self._mode.take_off()
        self.run.deep.close()
        self.run.cheap.close()
        self.run.provenance.tags.clear()

    def _install(self) -> None:
        run = self.run
        run.is_observing = True
        _running.add(self)
        intercept.add_hook(run.cheap, _global_optimizer_pre_hooks, self._before_step)
        intercept.add_hook(run.cheap, _global_optimizer_post_hooks, self._after_step)
        intercept.wrap(run.cheap, torch.autograd, "backward", self._backward)
        run.before(grad_mode.set_grad_enabled, "__init__", self._switching)
        run.before(grad_mode.inference_mode, "__enter__", self._entering_inference)
        for watcher in self._watchers:
            watcher.start()
        self._enter_deep_tier()

    # The tiers

    def _enter_deep_tier(self) -> None:
        run = self.run
        self._deep_until = self.trace.steps + DEEP_STEPS, self.trace.backward_passes + DEEP_PASSES
        run.wants_depth = False
        if not run.is_deep:
            run.window += 1
            run.timeline.resume()
            intercept.add_module_hook(run.deep, self._before_forward)
            self._mode.start()
            run.is_deep = True

    def _leave_deep_tier(self) -> None:
        self.run.is_deep = False
        self.run.timeline.pause()
        self._mode.take_off()
        self.run.deep.close()
        self.run.provenance.tags.clear()

    def _choose_tier(self) -> None:
        run, steps = self.run, self.trace.steps
        if threading.get_ident() != self._thread or run.in_backward:
            return
        is_due = steps >= self._next_visit
        self._next_visit *= 4 if is_due else 1
        is_called = run.wants_depth and self._calls_for_depth < MOST_CALLS_FOR_DEPTH
        self._calls_for_depth += is_called
        # A mode that comes and goes makes compiled code compile again, and upsets the program's own modes.
        if (
            (is_due or is_called)
            and run.is_observing
            and not (run.is_compiled or intercept.has_other_modes())
        ):
            self._enter_deep_tier()
        elif self._mode.active and (not run.is_observing or self._has_seen_enough()):
            self._leave_deep_tier()

    def _has_seen_enough(self) -> bool:
        """The deep tier stays on while a flagged line has yet to run, and then for some steps more."""
        awaited = [span for span in self._awaited if not self.run.timeline.has_run(span)]
        if len(awaited) < len(self._awaited):
            self._awaited = awaited
            self._deep_until = max(self._deep_until, (self.trace.steps + 2, self._deep_until[1] + 2))
        steps, passes = self._deep_until
        return not awaited and (self.trace.steps >= steps or self.trace.backward_passes >= passes)

    # What torch tells us

    def _tell(self, event: str, *args: Any) -> None:
        for watcher in self._watchers:
            getattr(watcher, event)(*args)

    def _switching(self, context: object, mode: bool) -> None:
        self.run.provenance.grad_mode_changed()
        if not mode and torch.is_grad_enabled() and not self._mode.is_updating:
            self.run.switches.note(is_inference=False, in_depth=self.run.is_deep)

    def _entering_inference(self, context: Any) -> None:
        if context.mode and not torch.is_inference_mode_enabled():
            self.run.switches.note(is_inference=True, in_depth=self.run.is_deep)

    def _before_forward(self, module: Module, args: object) -> None:
        run = self.run
        if torch.compiler.is_compiling() or not run.is_deep:
            return
        self._mode.is_updating = False
        if not run.in_backward:
            run.safely(run.timeline.mark_call, sys._getframe(1))
        run.models.note_call(module, run.timeline.latest or self.trace.start)
        if self._idle_passes >= DEEP_PASSES and self.trace.backward_passes >= self._deep_until[1]:
            self._choose_tier()  # the mode cannot leave during `backward()`, which runs inside it

    def _backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        """Reentrant checkpoints nest passes, on the device's thread under CUDA; the outermost counts."""
        run, roots = self.run, intercept.tensors_in([tensors])
        run.safely(self._before_backward, roots)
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
                run.safely(self._after_backward, roots, error)
            error = None  # it holds this frame, and so the loss
        if not run.in_backward and self._idle_passes >= (self._most_idle_passes or math.inf):
            self._halt(f"after {counted(self._idle_passes, 'backward pass')} with no optimizer step")

    def _before_backward(self, roots: list[torch.Tensor]) -> None:
        if not self.run.in_backward:
            self._reached = 0
            self._tell("before_backward", roots)
        for root in roots if self.run.is_deep else ():
            self._reached |= self.run.provenance.reach.of(root)

    def _after_backward(self, roots: list[torch.Tensor], error: Exception | None) -> None:
        run = self.run
        if threading.get_ident() != self._thread:
            run.log.gap("a backward pass ran on another thread")
            roots = []
        key = run.here(), self._reached if run.is_deep else None
        if run.is_deep and key[1]:  # an input that requires grad is a new leaf at each step
            key = key[0], sum(each.bit for each in run.ledger.among(key[1]) if each.is_parameter or each.held)
        run.last_pass = run.ledger.passes.setdefault(key, Pass(*key))
        for entry in run.ledger.among(self._reached):
            entry.reached = True
        self._tell("after_backward", roots, run.last_pass, error)
        self._note_size(run.timeline.end_pass())
        run.models.end_pass()
        run.provenance.escapes.latest.clear()

    def _note_size(self, nodes: int) -> None:
        """A graph of a new size, after many of the same, means that the program does something new."""
        is_steady = len(self._sizes) == STEADY_PASSES and len(set(self._sizes)) <= STEADY_PASSES // 2
        if is_steady and nodes not in self._sizes and nodes not in self._odd_sizes and not self.run.is_deep:
            self._odd_sizes.append(nodes)
            self.run.wants_depth |= len(self._odd_sizes) < MOST_CALLS_FOR_DEPTH // 2
        self._sizes.append(nodes)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        # Lightning runs the forward pass inside the step, as its closure.
        self._has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        self._mode.is_updating = not self._has_closure
        self.run.safely(self._tell, "before_update", optimizer)
        if not self._has_closure:
            self._note_step(optimizer)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if any(map(callable, (*args[1:], *kwargs.values()))):
            self._note_step(optimizer)
        self._mode.is_updating, self._idle_passes = False, 0
        self.run.safely(self._after_update, optimizer)
        self._choose_tier()
        if self._stop_after and self.trace.steps >= self._stop_after:
            self._halt(f"after {counted(self.trace.steps, 'optimizer step')}")

    def _note_step(self, optimizer: Optimizer) -> None:
        """Subclasses and ZeRO call `step` several times for one update, with no backward pass between."""
        book, passes = self.run.ledger.book(optimizer), self.trace.backward_passes
        if book.last_pass != passes or not passes:
            self.run.safely(self._tell_step, optimizer)
            book.steps, book.last_pass = book.steps + 1, passes
            book.pending.clear()
            self.trace.steps = max(self.trace.steps, book.steps)

    def _tell_step(self, optimizer: Optimizer) -> None:
        ledger, parameters = self.run.ledger, parameters_of(optimizer)
        book = ledger.book(optimizer)
        book.stepped_at = self.run.here()
        ledger.take_stock(optimizer, book)
        step = Step(optimizer, book, parameters, book.entries, list(map(grad_of, parameters)), [])
        self._tell("on_step", step)

    def _after_update(self, optimizer: Optimizer) -> None:
        self._tell("after_update", optimizer)
        self._updates += 1
        if self.run.is_deep or not self._updates % STEPS_PER_WAIT:
            self.run.meter.flush()

    def _halt(self, when: str) -> None:
        if self._has_halted:
            users = filter(self.frames.is_user, outwards(sys._getframe()))
            self.run.cheap.callback(insisting(Stop(when), users))
        self._has_halted = True
        raise Stop(when)

    # The end

    def _conclude(self, error: BaseException | None) -> None:
        run, trace = self.run, self.trace
        if error is not None and (entry := self.frames.innermost(error)):
            self._tell("on_error", error, self.frames.span(entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
        self._tell("conclude")
        has_trained = trace.backward_passes > 0
        trace.parameters = [entry.state(has_trained, trace.steps > 0) for entry in run.models.listed]
        trace.terms = terms_of(run)
        trace.ran = [span for span, _ in run.timeline.ran.values()]
        if run.is_compiled or any(hasattr(root, "_orig_mod") for root in run.models.roots()):
            run.log.gap("the tracer does not see inside `torch.compile`")


def _go_inert() -> None:
    """A forked DataLoader worker inherits the hooks, and has no one to report to."""
    for tracer in _running:
        tracer.run.is_observing = tracer.run.is_deep = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_inert)
