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
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import grad_mode
from torch.compiler import is_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from gradlint.core.finding import Finding, Span
from gradlint.core.text import counted
from gradlint.trace import intercept, symptoms
from gradlint.trace.bookkeeper import Bookkeeper
from gradlint.trace.compilers import Compiled, never_compile_our_frames
from gradlint.trace.frames import CellFinder, outwards
from gradlint.trace.ledger import bits_of, grad_of, parameters_of
from gradlint.trace.losses import LossKeeper, terms_of
from gradlint.trace.mode import Mode
from gradlint.trace.run import Run, Step
from gradlint.trace.schedule import DEEP_PASSES, Schedule
from gradlint.trace.startup import Stop, insisting

STEPS_PER_WAIT = 16  # for the cheap tier's readings
_running: set[Tracer] = set()


class Aside(NamedTuple):
    """What to go back to when compiled code ends."""

    thread: int
    was_deep: bool
    had_mode: bool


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
        self._schedule = Schedule(run)
        self._compiled = Compiled(run.cheap, self._step_aside, self._step_back)
        self._aside: Aside | None = None
        self._stop_after, self._most_idle_passes = stop_after, most_idle_passes
        self._reached = self._idle_passes = self._updates = self._counted_at = 0
        self._has_halted = False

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
            if error is not None and not isinstance(error, Exception):
                intercept.finish_dispatch(error)
            self.remove()
        finally:
            self.remove()  # in case an interrupt cut the first short
        if isinstance(error, KeyboardInterrupt):  # one inside `no_grad`'s own code leaves it on
            torch._C._set_grad_enabled(self._was_recording)
        self.run.is_cut_short = error is not None and not isinstance(error, SystemExit)
        self.run.safely(self._conclude, error)
        self.run.is_observing = False
        self.run.provenance.tags.clear()
        self.run.ledger.let_all_go()

    def remove(self) -> None:
        """Take everything out of torch. It does no harm to do so twice."""
        self._leave_deep_tier()
        self.run.cheap.close()
        _running.discard(self)

    def _install(self) -> None:
        run = self.run
        never_compile_our_frames()
        run.is_observing = True
        _running.add(self)
        intercept.add_hook(run.cheap, _global_optimizer_pre_hooks, self._before_step)
        intercept.add_hook(run.cheap, _global_optimizer_post_hooks, self._after_step)
        intercept.wrap(run.cheap, torch.autograd, "backward", self._backward)
        intercept.wrap(run.cheap, Optimizer, "zero_grad", self._mode.unwatched)
        intercept.wrap(run.cheap, weakref, "getweakrefs", self._references_of_others)
        self._compiled.watch()
        run.before(grad_mode.set_grad_enabled, "__init__", self._switching)
        run.before(grad_mode.inference_mode, "__enter__", self._entering_inference)
        for watcher in self._watchers:
            watcher.start()
        self._enter_deep_tier()

    # The tiers

    def _enter_deep_tier(self) -> None:
        run = self.run
        self._schedule.extend()
        if not run.is_deep:
            run.window += 1
            run.timeline.resume()
            self._hook_deeply()
            self._mode.push_on()

    def _leave_deep_tier(self) -> None:
        if self.run.is_deep:
            self.run.timeline.pause()
        self.run.is_deep = False
        self._mode.take_off()
        self.run.deep.close()

    def _hook_deeply(self) -> None:
        intercept.add_module_hook(self.run.deep, self._before_forward)
        self._mode.patch()
        self.run.is_deep = True

    def _step_aside(self) -> None:
        """For as long as compiled code runs. During a backward pass the mode is off the stack already."""
        run = self.run
        run.is_compiled = self._compiled.has_run
        if self._aside is None and (threading.get_ident() == self._thread or run.in_backward):
            self._aside = Aside(threading.get_ident(), run.is_deep, intercept.is_on_this_thread(self._mode))
            if self._aside.had_mode:
                self._mode.take_off()
            run.is_deep = False
            run.deep.close()

    def _step_back(self) -> None:
        if (aside := self._aside) and aside.thread == threading.get_ident():
            self._aside = None
            if aside.had_mode and self._schedule.is_over():  # its steps may have been in the compiled code
                self.run.timeline.pause()
            elif aside.was_deep:
                self._hook_deeply()
                if aside.had_mode:
                    self._mode.push_on()

    def _choose_tier(self) -> None:
        run = self.run
        if threading.get_ident() != self._thread or run.in_backward or self._aside:
            return
        is_due = self._schedule.is_due() and run.is_observing
        if is_due and not intercept.has_other_modes():  # one that is left would take ours off instead
            self._enter_deep_tier()
        elif self._mode.active and (not run.is_observing or self._schedule.is_over()):
            self._leave_deep_tier()
            run.provenance.tags.clear()

    # What torch tells us

    def _tell(self, event: str, *args: Any) -> None:
        for watcher in self._watchers:
            getattr(watcher, event)(*args)

    def _references_of_others(self, find: Callable[[Any], list[Any]], target: Any) -> list[Any]:
        """`swap_tensors` asks, and refuses a tensor that has any. So ours are dropped first."""
        self.run.provenance.tags.discard(target)
        self.run.ledger.let_go(target)
        return find(target)

    def _switching(self, context: object, mode: bool) -> None:
        self.run.provenance.grad_mode_changed()
        if not mode and torch.is_grad_enabled() and not self._mode.is_updating:
            self.run.switches.note(is_inference=False, in_depth=self.run.is_deep)

    def _entering_inference(self, context: Any) -> None:
        if context.mode and not torch.is_inference_mode_enabled():
            self.run.switches.note(is_inference=True, in_depth=self.run.is_deep)

    def _before_forward(self, module: Module, args: object) -> None:
        run = self.run
        if is_compiling() or not run.is_deep:
            return
        self._mode.is_updating = False
        if torch._C._current_graph_task_id() == -1:  # or else a checkpoint is being computed again
            if threading.get_ident() == self._thread:
                self._mode.put_back()  # a step may have raised
                if call := run.timeline.unmarked_call(sys._getframe(1)):
                    run.safely(run.timeline.mark, call)
            elif module.training and module._parameters.keys() and torch.is_grad_enabled():
                run.log.gap("a forward pass ran on another thread")
        run.models.note_call(module, run.timeline.latest or self.trace.start)
        if self._idle_passes >= DEEP_PASSES and self._counted_at != self._idle_passes:
            self._counted_at = self._idle_passes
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
            self._reached |= self.run.provenance.reach.of_loss(root)

    def _after_backward(self, roots: list[torch.Tensor], error: Exception | None) -> None:
        run = self.run
        if threading.get_ident() != self._thread:
            run.log.gap("a backward pass ran on another thread")
            roots = []
        # The graph may lead to a parameter that has been frozen since, and autograd then passes it by.
        reached = [entry for entry in run.ledger.among(self._reached) if entry.trainable or not entry.frozen]
        run.last_pass = run.ledger.pass_at(run.here(), bits_of(reached) if run.is_deep else None)
        for entry in reached:
            entry.reached = True
        self._tell("after_backward", roots, run.last_pass, error)
        self._schedule.note_size(run.timeline.end_pass())
        run.models.end_pass()
        run.provenance.escapes.latest.clear()

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        self._mode.is_updating = not _has_closure(args, kwargs)
        self.run.safely(self._tell, "before_update", optimizer)
        if self._mode.is_updating:
            self._note_step(optimizer)
            if _is_torchs_own(optimizer) and not self.run.in_backward:
                self._mode.lift()

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        if not self.run.in_backward:
            self._mode.put_back()
        if _has_closure(args, kwargs):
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
        if run.is_compiled:
            run.log.gap("the tracer does not see inside `torch.compile`")


def _has_closure(args: Any, kwargs: Any) -> bool:
    """Lightning and L-BFGS run the forward and backward passes inside the step."""
    return any(map(callable, (*args[1:], *kwargs.values())))


def _is_torchs_own(optimizer: Optimizer) -> bool:
    """Then its step only does arithmetic, and clears no gradient."""
    has_hooks = any(vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
    return type(optimizer).__module__.startswith("torch.optim.") and not has_hooks


def _go_inert() -> None:
    """A forked DataLoader worker inherits the hooks, and has no one to report to."""
    for tracer in _running:
        tracer.run.is_observing = tracer.run.is_deep = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_inert)
